"""A quick seeded sample of benchmarks/random_problems.py."""

import numpy as np
import pytest
from exact import enumerate_states
from random_problems import generate_problem, run_problem
from random_problems_lattices import count_strip_states, generate_strip_problem

from raysample import Config


# These seeds cover each generator. Seed 2 has real-valued couplings, and 91 has coordinates beyond 1e9.
# In 1055, the extended variables visit bins that the CV cannot reach. In 1116, three of them leave the grid.
@pytest.mark.parametrize("seed", [0, 2, 7, 23, 91, 1055, 1116])
def test_generated_problem_converges_to_its_exact_answer(seed):
    outcome = run_problem(generate_problem(seed), seed, timeout_seconds=200)
    assert outcome.state == "converged" and not outcome.is_wrong, outcome


def test_negative_control_is_scored_as_wrong():
    problem = generate_problem(2)
    perturbed = problem._replace(log_weight=problem.log_weight + np.linspace(0, 1, len(problem.log_weight)))
    assert run_problem(perturbed, 2).is_wrong


def test_transfer_matrix_agrees_with_enumeration():
    rng = np.random.default_rng(0)
    axial_couplings, ring_couplings = rng.choice([-1, 1], (3, 3)), rng.choice([-1, 1], (4, 3))
    spins = 1 - 2 * enumerate_states(12, 2).reshape(-1, 4, 3)
    products = spins[:, 1:] * spins[:, :-1] * axial_couplings, spins * np.roll(spins, -1, 2) * ring_couplings
    expected = np.bincount(sum((product < 0).sum((1, 2)) for product in products), minlength=22)
    np.testing.assert_array_equal(count_strip_states(axial_couplings, ring_couplings), expected)


def test_spin_glass_is_not_converged_while_few_groups_sampled_ground_state(sample):
    """On this 78 x 5 strip, the error reaches its target at about the time that the ground state is first found."""
    problem = generate_strip_problem(np.random.default_rng(0), max_length=90)
    stop = {"error": 0.2, "steps": 1.5e9}
    status = sample(Config.from_dict(problem.config | {"seed": 2, "stop": stop}, problem.files)).status()
    assert status["state"] == "budget" and status["error"] < stop["error"]
    assert any("there may be states beyond it" in message for message in status["doubts"])
