"""Models and CVs that users write as Python functions."""

from itertools import permutations

import numpy as np
import pytest
from exact import assert_free_energy
from scipy.stats import chi

import raysample
from raysample import Config, InputError
from raysample.config.run_spec import RunSpec

SPRINGS_SOURCE = """
import numpy as np

def energy(x, stiffness):
    total = 0.0
    for row in x:
        for value in row:
            total += 0.5 * stiffness * value**2
    return total

def radius(x):
    return np.sqrt(np.sum(x * x))
"""
CONTINUOUS = {
    "model": {
        "kind": "python",
        "file": "m.py",
        "coordinates": {"x": {"shape": [5, 3]}},
        "parameters": {"stiffness": 4},
    },
    "dynamics": {"kind": "langevin", "temperature": 1},
    "cv": {"r": {"expression": "radius", "min": 0.8, "max": 3.5, "bins": 27}},
    "method": {"kind": "abf"},
    "stop": {"error": 0.01},
}
TOUR_SOURCE = """
import numpy as np
from raysample.maths import lookup

LENGTHS = np.abs(np.subtract.outer(np.arange(6), np.arange(6)))

def start(random, sites):
    return random.permutation(sites)

def energy(s):
    return sum(lookup(LENGTHS, s[i - 1], s[i]) for i in range(len(s)))

def move(s, pick):
    i = pick(len(s))
    a, b, c, d = (s[(i + k) % len(s)] for k in range(4))
    change = lookup(LENGTHS, a, c) + lookup(LENGTHS, b, d) - lookup(LENGTHS, a, b) - lookup(LENGTHS, c, d)
    return [((i + 1) % len(s), c), ((i + 2) % len(s), b)], change
"""
DISCRETE = {
    "model": {"kind": "python", "file": "m.py", "sites": 6},
    "dynamics": {"kind": "metropolis"},
    "cv": {"E": {"expression": "energy", "min": 9, "max": 19, "bins": 5}},
    "method": {"kind": "entropic"},
    "stop": {"error": 0.005},
}


def test_model_and_cv_with_loops_give_exact_free_energy(tmp_path):
    marker = tmp_path / "ran"
    config = Config.from_dict(CONTINUOUS, {"m.py": f"{SPRINGS_SOURCE}\nopen({str(marker)!r}, 'w').close()"})
    raysample.run(config, tmp_path / "run", local=True, overrides=["seed=1", "run.deterministic=true", "run.actors=1"])
    marker.unlink()
    surface = raysample.open_run(tmp_path / "run").free_energy()
    assert_free_energy(surface, -np.log(np.diff(chi(15, scale=0.5).cdf(np.linspace(0.8, 3.5, 28)))), 0.01)
    assert not marker.exists(), "reading a run must not execute its code"


def test_discrete_model_with_lookup_table_gives_exact_entropy(sample, tmp_path):
    (tmp_path / "m.py").write_text(TOUR_SOURCE)
    entropy = sample(DISCRETE, f"model.file='{tmp_path / 'm.py'}'").entropy()
    tours = np.array(list(permutations(range(6))))
    fractions = np.bincount(abs(tours - np.roll(tours, 1, 1)).sum(1))[10::2] / 720
    assert (abs(entropy.entropy - np.log(fractions)) < 0.02).all() and entropy.error.max() < 0.01


@pytest.mark.parametrize(
    ("table", "source", "message"),
    [
        (CONTINUOUS, "def energy(x:", "m.py: SyntaxError"),
        (CONTINUOUS, "import sys\nsys.exit(2)", "m.py, line 2: SystemExit"),
        (
            CONTINUOUS,
            "def energy(x):\n    while True:\n        x = x * x",
            "energy takes more than .* 200,000 operations",
        ),
        (CONTINUOUS, "def enrgy(x): return 0", "needs a function named 'energy'"),
        (CONTINUOUS, "def energy(x, stifness): return 0", "Did you mean 'stiffness'?"),
        (CONTINUOUS, "def energy(x):\n    return 1 if x[0, 0] > 0 else 2", "m.py, line 2: .*where"),
        (CONTINUOUS, "import math\ndef energy(x):\n    return math.exp(x[0, 0])", "m.py, line 3: .*numpy"),
        (CONTINUOUS, "def energy(x): return x[0]", "m.py"),
        (
            CONTINUOUS,
            "from raysample.maths import lookup\ndef energy(x): return lookup([1, 2], x[0, 0])",
            "only a discrete",
        ),
        (CONTINUOUS, "import random\ndef energy(x): return random.random() * (x * x).sum()", "finite differences"),
        (DISCRETE, TOUR_SOURCE.replace("- lookup(LENGTHS, c, d)", ""), "but energy changes by"),
        (DISCRETE, TOUR_SOURCE.replace("permutation(sites)", "random(sites)"), "must return 6 integers"),
    ],
)
def test_invalid_model_file_error_names_the_cause(table, source, message):
    with pytest.raises(InputError, match=message):
        RunSpec(Config.from_dict(table, {"m.py": source}))


@pytest.mark.parametrize(
    "formula",
    [
        "np.linalg.norm(x[1:] - x[:-1], axis=1).sum() + np.linalg.norm(x[0])",
        "np.where(x > 0, x, -2 * x).sum() + np.where(x[0, 0] < 0, 1.0, x[0, 1])",
        "np.clip(x, -0.5, 0.5).sum() + np.maximum(x, 0).sum() + np.minimum(x[0, 0], 0.1) + np.min(x) + x.max(0).sum()",
        "(np.sign(x) * x**2).sum() + np.hypot(x[0, 0], x[1, 1]) + np.logaddexp(x[0], x[1]).sum()",
        "np.cross(x[0], x[1]) @ x[2] + np.einsum('ij,ij', x, x) + np.arctan2(x[0, 0], x[0, 1]) + np.mean(np.cos(x))",
        "((x - np.round(x)) ** 2).sum() + np.radians(x[0, 0]) + np.exp(np.array([x[0, 0], x[1, 1]])).sum()",
    ],
)
def test_traced_numpy_functions_match_float_results(formula):
    source = f"import numpy as np\ndef energy(x): return {formula}\ndef radius(x): return x[0, 0]"
    model = RunSpec(Config.from_dict(CONTINUOUS, {"m.py": source})).model
    points = np.random.default_rng(0).normal(size=(10, 15))
    expected = [eval(formula, {"np": np, "x": point.reshape(5, 3)}) for point in points]
    np.testing.assert_allclose(model.evaluate_formula(model.formulae["energy"], points), expected, rtol=1e-12)


THREE_STATE_SITES = """
import numpy as np

def start(random, sites):
    return np.arange(sites) % 3

def energy(s):
    return sum(s)

def move(s, pick):
"""
MOVE_BODIES = {
    "new value": "i, new = pick(4), pick(3); return [(i, new)], new - s[i]",
    "rotation": "i = pick(4); new = (s[i] + pick(3)) % 3; return [(i, new)], new - s[i]",
    "site and value from one pick": "k = pick(12); i, new = k % 4, k % 3; return [(i, new)], new - s[i]",
    "site from the state": "i, new = pick(4) + s[1] - s[1], pick(3); return [(i, new)], new - s[i]",
}


def assert_errors_are_calibrated(z_scores):
    """The RMS of n independent z-scores is 1 within 1 / sqrt(2 n). Each row counts as only one."""
    assert abs(np.sqrt(np.mean(np.square(z_scores))) - 1) < 4 / np.sqrt(2 * len(z_scores))


@pytest.mark.parametrize("name", MOVE_BODIES)
def test_errors_of_discrete_moves_are_calibrated(sample, tmp_path, name):
    (tmp_path / "m.py").write_text(f"{THREE_STATE_SITES}    {MOVE_BODIES[name]}")
    model = {"kind": "python", "file": tmp_path / "m.py", "sites": 4}
    cv = {"E": {"expression": "energy", "min": -0.5, "max": 8.5, "bins": 9}}
    expected, z_scores = np.log([1, 4, 10, 16, 19, 16, 10, 4, 1]), []
    for seed in range(3):
        entropy = sample(DISCRETE | {"model": model, "cv": cv, "seed": seed, "stop": {"steps": 3e6}}).entropy()
        residuals = entropy.entropy.values - expected
        z_scores.append((residuals - residuals.mean()) / entropy.error.values)
        assert entropy.error.max() < 0.02
    assert_errors_are_calibrated(z_scores)


def test_walkers_with_same_initial_state_diverge_when_every_move_is_accepted(sample, tmp_path):
    source = THREE_STATE_SITES.replace("sum(s)", "0") + "    i, j = pick(6), pick(6); return [(i, s[j]), (j, s[i])], 0"
    (tmp_path / "m.py").write_text(source + "\ndef first(s): return s[0]")
    table = DISCRETE | {"cv": {}, "observables": {"first": "first"}, "stop": {"steps": 2e6}}
    overrides = f"model.file='{tmp_path / 'm.py'}'", "method.kind=unbiased", "dynamics.temperature=1"
    result = sample(table, *overrides).observables().sel(name="first")
    assert abs(result["mean"] - 1) < 4 * result.error < 0.02


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (MOVE_BODIES["new value"], {0}),
        (MOVE_BODIES["site and value from one pick"], set()),
        ("i, j = pick(6), pick(6); return [(i, s[j]), (j, s[i])], 0", {0, 1}),
        ("i, j = pick(6), pick(6); return [(i, np.minimum(s[i], s[j])), (j, np.maximum(s[i], s[j]))], 0", set()),
    ],
)
def test_only_site_picks_of_reversible_moves_are_shared(body, expected):
    config = Config.from_dict(DISCRETE, {"m.py": f"{THREE_STATE_SITES}    {body}"})
    assert config.model.build_model(config.files).shared_pick_indices == expected


def test_integer_remainder_of_an_exact_multiple_is_zero(sample, tmp_path):
    source = THREE_STATE_SITES.replace("sum(s)", "0") + "    return [(0, 41 * pick(5))], 0"
    (tmp_path / "m.py").write_text(source + "\ndef remainder(s): return (s[0] + 41) % 41 + (s[0] + 1) % 41")
    table = DISCRETE | {"cv": {}, "observables": {"remainder": "remainder"}, "stop": {"steps": 1e5}}
    overrides = f"model.file='{tmp_path / 'm.py'}'", "method.kind=unbiased", "dynamics.temperature=1"
    assert sample(table, *overrides).observables()["mean"].item() == pytest.approx(1)


@pytest.mark.parametrize(
    ("new_value", "probabilities"),
    [("(s[i] + 1) % 3", "0.167, and reverses that with probability 0\\."), ("pick(4) % 3", "0.0(833|417), and")],
)
def test_asymmetric_move_is_rejected(tmp_path, new_value, probabilities):
    source = f"{THREE_STATE_SITES}    i = pick(6); new = {new_value}; return [(i, new)], new - s[i]"
    with pytest.raises(InputError, match=f"m.py: move changes s.* with probability {probabilities}"):
        raysample.run(Config.from_dict(DISCRETE, {"m.py": source}), tmp_path / "run", local=True)
