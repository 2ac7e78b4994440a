"""Expressions, bins and the Poisson solve."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_lanes import run_lane_function

from raysample import InputError
from raysample.lanes import Kind, evaluate_values, variable
from raysample.methods.abf.surface import Surface
from raysample.space.expressions import Expression
from raysample.space.grid import Axis, Grid
from raysample.statistics import poisson


def evaluate_expression(text, **values):
    symbols = {name: variable() for name in values}
    return evaluate_values([Expression(text)(symbols)], {symbols[name]: values[name] for name in values})[0]


formulae = st.recursive(
    st.sampled_from(["x", "y", "pi", "2", "0.5", "1", "0"]),
    lambda inner: (
        st.tuples(inner, st.sampled_from(["+", "-", "*", " +\n"]), inner).map(lambda t: f"({t[0]}{t[1]}{t[2]})")
        | st.tuples(st.sampled_from(["sin", "tanh", "abs", "-"]), inner).map(lambda t: f"{t[0]}({t[1]})")
        | st.tuples(st.sampled_from(["min", "max"]), inner, inner).map(lambda t: f"{t[0]}({t[1]}, {t[2]})")
        | st.tuples(inner, st.integers(0, 3)).map(lambda t: f"({t[0]})**{t[1]}")
    ),
    max_leaves=12,
)


@given(formulae)
def test_expression_value_matches_python_eval(text):
    expected = eval(text, {"sin": math.sin, "tanh": math.tanh, "pi": math.pi, "x": 0.7, "y": -1.3})
    assert evaluate_expression(text, x=0.7, y=-1.3) == pytest.approx(expected, rel=1e-9, abs=1e-9)


@given(st.text("x y1.e+-*/(),[]'_:=\n\\#{}", max_size=14))
def test_arbitrary_text_gives_scalar_or_input_error(text):
    try:
        assert evaluate_expression(text, x=1.0, y=2.0).shape == ()
    except InputError as error:
        assert str(error)


@pytest.mark.parametrize(
    "text",
    [
        "__import__('pathlib').Path('ran').touch()",
        "open('ran', 'w')",
        "x.__class__",
        "(lambda: 1)()",
        "[x for x in (1,)]",
        "x if x else 1",
        "f'{x}'",
        "(z := 1)",
        "exp(x=1)",
        "True",
        "1j",
        "-" * 150 + "x",
        "(" * 5000 + "x" + ")" * 5000,
        "x+" * 60_000 + "x",
        "9" * 400,
    ],
    ids=lambda text: text[:20],
)
def test_expression_rejects_python_code(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError):
        evaluate_expression(text, x=1.0)
    assert not list(tmp_path.iterdir())


def test_expression_supports_long_sums_comments_and_overflow():
    assert evaluate_expression(" + ".join(["x"] * 2000), x=0.5) == 1000
    assert evaluate_expression("x  # the first\n + 2  # and the second", x=1.0) == 3
    assert evaluate_expression("9**9**9**9") == math.inf


@given(st.integers(2, 1000), st.floats(-100, 100), st.floats(0.01, 100))
def test_locate_bin_handles_range_bounds(bin_count, low, span):
    axis, x = Axis("x", low, low + span, bin_count), variable()
    position = axis.locate_bin(x)
    edges = [low, np.nextafter(low, np.inf), np.nextafter(axis.high, -np.inf), axis.high]
    points = np.array([*edges, np.nextafter(low, -np.inf), np.nextafter(axis.high, np.inf), np.nan, *axis.centres])
    index, inside = evaluate_values([position.bin_index, position.is_inside], {x: points})
    assert index.tolist() == [0, 0, bin_count - 1, bin_count - 1, 0, bin_count - 1, 0, *range(bin_count)]
    assert inside.tolist() == [True] * 4 + [False] * 3 + [True] * bin_count


@pytest.mark.parametrize("bin_count", [2, 3, 49, 360, 1000])
def test_compiled_bin_index_stays_in_range(bin_count):
    period = np.float32(2 * np.pi)
    points = np.array([0, -1e-17, 1e-17, np.nextafter(period, 0), period, -period, 1e30, -np.inf, np.nan], np.float32)
    axes = [Axis("x", 0, 2 * np.pi, bin_count, periodic) for periodic in (True, False)]
    periodic_bins, bounded_bins = run_lane_function(
        lambda x: [axis.locate_bin(x).bin_index.cast_to(Kind.REAL) for axis in axes], points[:, None], 2
    ).T
    assert (
        set(periodic_bins[:6]) <= {0, bin_count - 1}
        and periodic_bins[0] == periodic_bins[2] == 0
        and periodic_bins[1] == bin_count - 1
    )
    assert ((periodic_bins >= 0) & (periodic_bins < bin_count)).all()
    assert bounded_bins.tolist() == [0, 0, 0, bin_count - 1, bin_count - 1, 0, bin_count - 1, 0, 0]


def test_value_on_bin_edge_belongs_to_upper_bin():
    levels = np.arange(-511, 512, 7.0)
    actual = run_lane_function(
        lambda e: [Axis("E", -511, 518, 147).locate_bin(e).bin_index.cast_to(Kind.REAL)], levels[:, None], 1
    )
    assert actual[:, 0].tolist() == list(range(147))


def compute_integration_error(bin_count, masked_fraction=0.0):
    """Return the RMS error of sin x cos y, integrated from its exact gradient on bins with an aspect ratio of 10."""
    grid = Grid((Axis("x", 0, 2 * np.pi, bin_count, is_periodic=True), Axis("y", 0, 0.2 * np.pi, bin_count)))
    x, y = (values.ravel() for values in np.meshgrid(*(axis.centres for axis in grid.axes), indexing="ij"))
    gradients = np.c_[np.cos(x) * np.cos(y), -np.sin(x) * np.sin(y)] * [axis.bin_width for axis in grid.axes]
    is_sampled = np.random.default_rng(0).random(grid.size) >= masked_fraction
    surface = Surface(grid)
    corner_values = surface.fit_forces(
        gradients * is_sampled[:, None], is_sampled.astype(float), np.zeros(grid.corner_grid.size)
    )
    return np.std((surface.compute_centre_values(corner_values) - np.sin(x) * np.cos(y))[is_sampled])


def test_integration_is_second_order_and_tolerates_missing_bins():
    assert compute_integration_error(32) < compute_integration_error(16) / 3.9 < 0.005
    assert compute_integration_error(32, masked_fraction=0.3) < 0.02


def test_poisson_fit_is_exact_and_disconnected_components_keep_prior_offset():
    rng = np.random.default_rng(1)
    expected, prior = rng.normal(size=(2, 41)), np.zeros((2, 41))
    prior[:, 20:] = expected[:, 20:]
    lower = np.r_[0:19, 20:39, rng.integers(0, 10, 30)]
    upper = lower + np.r_[np.ones(38, int), rng.integers(1, 10, 30)]
    edges = poisson.Edges(lower, upper, rng.uniform(0.1, 10, 68), expected[:, upper] - expected[:, lower])
    fitted = poisson.fit_surface([edges], prior, [41])
    np.testing.assert_allclose(np.diff(fitted[:, :20]), np.diff(expected[:, :20]), atol=1e-9)
    np.testing.assert_allclose(fitted[:, 20:], expected[:, 20:], atol=1e-9)


@pytest.mark.parametrize("shape", [(150, 130), (21, 18, 25), (2, 90, 90)])
def test_iterative_poisson_fit_matches_direct_solver(monkeypatch, shape):
    """The edges are noisy, with weights over five orders of magnitude. One axis is periodic, and some bins are NaN."""
    rng, grid = np.random.default_rng(2), Grid(tuple(Axis("x", 0, 1, n, index == 0) for index, n in enumerate(shape)))
    wave = np.sin(np.indices(shape).sum(0).ravel() / 9)
    prior = np.where(wave + rng.random(grid.size) < -0.85, np.nan, 0.0)[None]
    edges = []
    for lower, upper in map(grid.get_neighbour_pairs, range(len(shape))):
        errors = 0.05 * np.exp(-3 * wave[lower])
        delta = 3 * (wave[upper] - wave[lower]) + errors * rng.normal(size=(1, len(lower)))
        edges.append(poisson.Edges(lower, upper, errors**-2 * np.isfinite(prior[0, lower] + prior[0, upper]), delta))
    fits = []
    for direct_work in 0, 1e12:
        monkeypatch.setattr(poisson, "_MAX_DIRECT_COST", direct_work)
        fits.append(poisson.fit_surface(edges, prior, shape)[0])
    np.testing.assert_array_equal(np.isnan(fits[0]), np.isnan(prior[0]))
    solver_difference, noise = (values[wave > -0.8].std() for values in (fits[0] - fits[1], fits[1] - 3 * wave))
    assert solver_difference < 0.2 * noise < 0.05
