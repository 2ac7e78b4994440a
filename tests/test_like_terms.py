"""Energies with many terms of the same form, which kernels evaluate in loops."""

import numpy as np
import pytest
from exact import assert_free_energy
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chi2, norm

from raysample import Config
from raysample.config.run_spec import RunSpec
from raysample.lanes import Kind, PerWalker, Program, Table, evaluate_values, gradient
from raysample.lanes.cpu.kernel import CpuKernel

PAIRS = "for i in range(len(x)) for j in range(i)"
ENERGIES = {
    "pairs": f"sum(4 * k * (r2(i, j) ** -6 - r2(i, j) ** -3) {PAIRS})",
    "pairs of kinds": f"sum((i % 3 + 1) * (j % 2 - 0.5) * np.exp(-r2(i, j) / (k + j)) {PAIRS}) / k - 7",
    "remainder": f"sum(np.where(r2(i, j) < k, r2(i, j), k) {PAIRS}) + np.sum((x - x.mean(0)) ** 2) ** 1.5 + x[0, 0]",
    "gaussians": "-sum(np.exp(-((x[0, 0] - n / 40) ** 2 + (x[1, 1] - np.sin(n)) ** 2) * k) for n in range(80))",
    "a switch": f"sum(np.where(k > j, r2(i, j), np.cos(x[i, 0] * x[j, 1])) {PAIRS})",
    "shared subexpression": f"sum(np.tanh(sum(r2(i, j) for j in range(3))) * x[j, 2] {PAIRS}) + np.sum(np.sin(x) ** 4)",
}
SOURCE = """
import numpy as np

def energy(x, k):
    r2 = lambda i, j: np.sum((x[i] - x[j]) ** 2) + 1
    return {}
"""


def create_config(energy, atom_count=9, **tables):
    model = {
        "kind": "python",
        "file": "m.py",
        "coordinates": {"x": {"shape": [atom_count, 3]}},
        "parameters": {"k": 2.5},
    }
    defaults = {"seed": 1, "model": model, "dynamics": {"kind": "langevin", "temperature": 1}}
    defaults |= {"method": {"kind": "unbiased"}, "observables": {"e": "energy"}, "stop": {"error": 0.02}}
    return Config.from_dict(defaults | tables, {"m.py": SOURCE.format(energy)})


def trace_energy(model):
    """Return the energy graph as traced from the user's function, without loops."""
    return model._factories["energy"](model.bind_names(model.symbols, model.parameters))


def create_model(energy, atom_count=9):
    """Build the model without a `RunSpec`, which would reject an unbounded energy."""
    config = create_config(energy, atom_count)
    return config.model.build_model(config.files)


@pytest.mark.parametrize("name", ENERGIES)
def test_energy_gradient_and_move_match_formula(name):
    model, points = create_model(ENERGIES[name]), np.random.default_rng(0).normal(size=(16, 27))
    assert not model.has_second_derivatives, "no loop was found"

    def record_kernel():
        x, actual, site = PerWalker("x", 27), PerWalker("actual", 29), Table("site", kind=Kind.INT)[0]
        values = list(x)
        energy = model.compute_quantities(values)["energy"]
        for index, value in enumerate([energy, *gradient(energy, values)]):
            actual[index] = value
        evaluate_move, old_value = model.create_move_evaluator(x), x[site]
        x[site] = old_value + 0.3
        actual[28] = evaluate_move(site, old_value).quantities["energy"]

    kernel, formula = CpuKernel(Program(record_kernel), "double", 16), trace_energy(model)
    expected = evaluate_values(
        [formula, *gradient(formula, model.symbols)], dict(zip(model.symbols, points.T, strict=True))
    )
    for site in 0, 4, 26:
        arrays = {"x": kernel.pack_state("x", points), "actual": kernel.allocate_state("actual", 16)}
        kernel(16, arrays | {"site": kernel.upload_table("site", np.array([site]))})
        moved_energy = model.evaluate_formula(formula, points + 0.3 * (np.arange(27) == site))
        np.testing.assert_allclose(
            kernel.unpack_state(arrays["actual"], 16).T, [*expected, moved_energy], rtol=1e-9, atol=1e-10
        )


@pytest.mark.parametrize(
    "energy", ["k * np.sum(1e3 - 1e3 * np.cos(x))", "sum(p for v in x.flat for p in (2.5e3, -2.5e3 * np.cos(v)))"]
)
def test_large_constants_cancel_within_each_term(energy):
    model, points = create_model(energy, atom_count=100), 0.02 * np.random.default_rng(0).normal(size=(16, 300))

    def record_kernel():
        PerWalker("actual").value = model.compute_quantities(list(PerWalker("x", 300)))["energy"]

    kernel = CpuKernel(Program(record_kernel), "single", 16)
    arrays = {"x": kernel.pack_state("x", points), "actual": kernel.allocate_state("actual", 16)}
    kernel(16, arrays)
    residuals = kernel.unpack_state(arrays["actual"], 16)[:, 0] - model.evaluate_formula(trace_energy(model), points)
    assert not model.has_second_derivatives and residuals.std() < 0.01  # separate sums give 0.06 from rounding


FORMS = "r2({0}, {1})", "x[{0}, 0] * x[{1}, 0]", "np.cos({2} * x[{0}, 1] - x[{1}, 2]) * k", "-({2} + r2({0}, 0)) ** 2"


@settings(max_examples=20)
@given(st.lists(st.tuples(st.sampled_from(FORMS), st.integers(30, 60)), min_size=2, max_size=4), st.integers(0, 99))
def test_grouping_neither_drops_nor_duplicates_terms(families, seed):
    rng = np.random.default_rng(seed)
    terms = [form.format(*rng.integers(9, size=3)) for form, count in families for _ in range(count)]
    model = create_model(" + ".join(f"{rng.integers(-2, 3)} * ({term})" for term in terms))
    bindings = dict(zip(model.symbols, rng.normal(size=(27, 4)), strict=True))
    actual, expected = (
        [energy, *gradient(energy, model.symbols)] for energy in (model.formulae["energy"], trace_energy(model))
    )
    np.testing.assert_allclose(evaluate_values(actual, bindings), evaluate_values(expected, bindings), atol=1e-9)


def test_abf_detects_discontinuity_inside_loop():
    cv = {"u": {"expression": "x[0, 0]", "min": -1, "max": 1}}
    run_specs = (
        RunSpec(create_config(ENERGIES[name], cv=cv, method={"kind": "abf"})) for name in ("pairs", "a switch")
    )
    assert [run_spec.method.uses_boundary_densities for run_spec in run_specs] == [True, False]


def test_kernel_size_scales_with_coordinates_not_pairs():
    small, large = (CpuKernel(RunSpec(create_config(ENERGIES["pairs"], n)).program, "single", 16) for n in (10, 30))
    assert len(large._instruction_list.instructions) < 3 * len(small._instruction_list.instructions)


SPRINGS = f"sum(r2(i, j) - 1 {PAIRS}) / 10 + np.sum(x**2) / 2"


@pytest.mark.parametrize("dynamics", ["langevin", "metropolis", "zigzag"])
@pytest.mark.parametrize("extended", [False, True])
def test_spring_network_is_gaussian(sample, dynamics, extended):
    cv = {"u": {"expression": "x[4, 1]", "min": -3, "max": 3, "bins": 24}}
    tables = {"dynamics": {"kind": dynamics, "temperature": 1}, "method": {"kind": "abf", "extended": extended}}
    run = sample(create_config(SPRINGS, cv=cv, **tables))
    width = np.sqrt(np.linalg.inv(np.eye(9) * 2.8 - 0.2)[4, 4])
    assert_free_energy(run.free_energy(), -np.log(np.diff(norm(0, width).cdf(np.linspace(-3, 3, 25)))), 0.02)
    assert abs(run.observables()["mean"] - 27 / 2) < 4 * run.observables().error < 0.4


def test_looped_energy_can_be_cv(sample):
    cv = {"E": {"expression": "energy", "min": 6, "max": 30, "bins": 24}}
    run = sample(create_config(SPRINGS, cv=cv, method={"kind": "abf"}))
    assert_free_energy(run.free_energy(), -np.log(np.diff(chi2(27).cdf(2 * np.linspace(6, 30, 25)))), 0.02)
