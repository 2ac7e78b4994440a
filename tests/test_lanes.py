"""Maths functions, derivatives, random streams and the kernel cache of `raysample.lanes`."""

import numpy as np
import pytest
import sympy
from scipy import stats

from raysample import lanes
from raysample.lanes import FUNCTIONS, Kind, PerWalker, Program, RandomStreams, Sums, Table
from raysample.lanes.cpu.kernel import CpuKernel
from raysample.lanes.streams import hash_counter

DTYPES = {"single": np.float32, "double": np.float64}


def run_lane_function(function, inputs, output_count, precision="single"):
    """Run `function` on the columns of `inputs`, with one row per walker."""

    def record_kernel():
        result = PerWalker("out", output_count)
        for index, value in enumerate(function(*PerWalker("in", inputs.shape[1]))):
            result[index] = value

    kernel = CpuKernel(Program(record_kernel), precision, len(inputs))
    arrays = {
        "in": kernel.pack_state("in", inputs),
        "out": kernel.pack_state("out", np.zeros((len(inputs), output_count))),
    }
    kernel(len(inputs), arrays)
    return kernel.unpack_state(arrays["out"], len(inputs))


def draw_signed_log_uniform(rng, count, low, high):
    return np.exp(rng.uniform(np.log(low), np.log(high), count)) * rng.choice([-1, 1], count)


CASES = {
    "exp": (np.exp, 1e-6, 85),
    "log": (np.log, 1e-30, 1e30),
    "sqrt": (np.sqrt, 1e-30, 1e30),
    "sin": (np.sin, 1e-6, 1e4),
    "cos": (np.cos, 1e-6, 1e4),
    "tan": (np.tan, 1e-6, 1e4),
    "sinh": (np.sinh, 1e-6, 80),
    "cosh": (np.cosh, 1e-6, 80),
    "tanh": (np.tanh, 1e-6, 1e3),
    "atan": (np.arctan, 1e-6, 1e6),
    "asin": (np.arcsin, 1e-6, 1),
    "acos": (np.arccos, 1e-6, 1),
}


@pytest.mark.parametrize("precision", DTYPES)
def test_functions_are_within_five_ulp_of_numpy(precision):
    rng = np.random.default_rng(0)
    inputs = np.stack([draw_signed_log_uniform(rng, 100_000, low, high) for _, low, high in CASES.values()], 1).astype(
        DTYPES[precision]
    )
    actual = run_lane_function(
        lambda *xs: [FUNCTIONS[name](x) for name, x in zip(CASES, xs, strict=True)], inputs, len(CASES), precision
    )
    for column, (name, (reference, _, _)) in enumerate(CASES.items()):
        with np.errstate(invalid="ignore"):
            expected = reference(inputs[:, column].astype(np.longdouble))
        assert np.array_equal(np.isnan(actual[:, column]), np.isnan(expected)), name
        ulps = np.abs(actual[:, column] - expected) / np.spacing(np.abs(expected).astype(DTYPES[precision]))
        assert np.nanmax(ulps) <= 5, name


@pytest.mark.parametrize("precision", DTYPES)
def test_special_values_and_quadrants_match_numpy(precision):
    special_values = [0.0, 1.0, -1.0, 2.5, -3.0, 1e4, -1e4, np.nan]
    x, y = (grid.ravel() for grid in np.meshgrid(special_values, [0.0, 2.0, -3.0, 0.5]))
    actual = run_lane_function(
        lambda x, y: [lanes.exp(x), lanes.log(x), FUNCTIONS["atan2"](y, x), x**y, x**-2.5, x % 3.0],
        np.stack([x, y], 1),
        6,
        precision,
    )
    with np.errstate(all="ignore"):
        expected = np.stack([np.exp(x), np.log(x), np.arctan2(y, x), x**y, x**-2.5, x % 3.0], 1)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_gradient_agrees_with_sympy():
    def build_formula(f, x, y):
        smooth = f["exp"](-x * y) / (2 + f["cos"](x)) + f["atan2"](y, x) * f["tanh"](x) - f["log"](x) ** 3
        return smooth + f["sqrt"](x + y**2) ** y + f["sinh"](x) * f["tan"](y) + f["acos"](x / 3) + 1 / y

    names = ["exp", "cos", "atan2", "tanh", "log", "sqrt", "sinh", "tan", "acos"]
    symbols = sympy.symbols("x y")
    symbolic = build_formula({name: getattr(sympy, name) for name in names}, *symbols)
    points = np.random.default_rng(1).uniform(0.2, 1.4, (50, 2))
    expected = np.stack([sympy.lambdify(symbols, symbolic.diff(symbol))(*points.T) for symbol in symbols], 1)
    actual = run_lane_function(lambda x, y: lanes.gradient(build_formula(FUNCTIONS, x, y), [x, y]), points, 2, "double")
    np.testing.assert_allclose(actual, expected, rtol=1e-11)


def test_gradient_uses_selected_branch():
    x = lanes.variable()
    (derivative,) = lanes.gradient(abs(x) + 10 * lanes.maximum(x, 1.0) + 100 * lanes.minimum(x, -1.0), [x])
    assert lanes.evaluate_values([derivative], {x: np.array([-2, -0.5, 0.5, 2])})[0].tolist() == [99, -1, 1, 11]


@pytest.mark.parametrize("column_count", [1, 3, 11])
def test_sums_include_all_walkers_with_same_row(column_count):
    def record_kernel():
        row = PerWalker("row", kind=Kind.INT).value
        Sums("sums", column_count).add_terms(row, Table("table", column_count).read_row(row))

    rng = np.random.default_rng(2)
    rows, table = rng.integers(5, size=(128, 1)), rng.integers(100, size=(5, column_count))
    kernel = CpuKernel(Program(record_kernel), "single", 128)
    arrays = {
        "row": kernel.pack_state("row", rows),
        "table": kernel.upload_table("table", table),
        "sums": kernel.allocate_sums("sums", 5),
    }
    kernel(128, arrays)
    assert np.array_equal(arrays["sums"], np.bincount(rows[:, 0])[:, None] * table)


def draw_samples(states):
    def record_kernel():
        random, out = RandomStreams(), PerWalker("out", 6)
        out[0] = (random.draw_word() & 0xFFFF).cast_to(Kind.REAL)
        out[1], out[2], out[3] = random.draw_uniform(), random.draw_exponential(), random.draw_integer(7)
        out[4], out[5] = random.draw_normal_pair()

    kernel = CpuKernel(Program(record_kernel), "single", len(states))
    arrays = {
        "streams": kernel.pack_state("streams", states),
        "out": kernel.pack_state("out", np.zeros((len(states), 6))),
    }
    kernel(len(states), arrays)
    return kernel.unpack_state(arrays["out"], len(states)).astype(float)


def test_streams_match_xoshiro128_plus_plus():
    # From the state (1, 2, 3, 4), the published generator gives 641 and then 1573767.
    first = draw_samples(np.array([[1, 2, 3, 4]] * 64))[0]
    assert first[0] == 641
    assert first[1] == pytest.approx(1573767.5 / 2**32)


def test_counter_hash_matches_threefry_reference_vector():
    def record_kernel():
        words = PerWalker("words", 3, Kind.INT)
        words[0], words[1] = hash_counter((words[0], words[1]), words[2])

    kernel = CpuKernel(Program(record_kernel), "single", 1)
    arrays = {"words": kernel.pack_state("words", np.zeros((1, 3)))}
    kernel(1, arrays)
    # Random123's test vector for a zero key and a zero counter.
    assert kernel.unpack_state(arrays["words"], 1)[0, :2].view(np.uint32).tolist() == [0x6B200159, 0x99BA4EFE]


def test_parallel_normals_are_normal_and_independent():
    def record_kernel():
        RandomStreams().fill_normals_in_parallel(PerWalker("noise", 8))

    kernel, walker_count = CpuKernel(Program(record_kernel), "single", 64), 50_000
    streams = kernel.pack_state("streams", lanes.seed_streams(walker_count, (5, 0)))
    arrays, draws = {"streams": streams, "noise": kernel.allocate_state("noise", walker_count)}, []
    for _ in range(2):
        kernel(walker_count, arrays)
        draws.append(kernel.unpack_state(arrays["noise"], walker_count).astype(float))
    samples = np.hstack(draws)
    assert stats.kstest(samples.ravel(), "norm").pvalue > 1e-5
    assert np.abs(np.corrcoef(np.hstack([samples, samples**2]).T) - np.eye(32)).max() < 5 / np.sqrt(walker_count)


def test_streams_have_expected_distributions_and_are_independent():
    samples = draw_samples(lanes.seed_streams(200_000, (5, 0)))
    for column, distribution in ((1, "uniform"), (2, "expon"), (4, "norm"), (5, "norm")):
        assert stats.kstest(samples[:, column], distribution).pvalue > 1e-5
    assert stats.chisquare(np.bincount(samples[:, 3].astype(int), minlength=7)).pvalue > 1e-5
    other_samples = draw_samples(lanes.seed_streams(200_000, (5, 1)))
    correlations = np.corrcoef(np.hstack([samples, other_samples, np.roll(samples, 1, 0)]).T) - np.eye(18)
    assert np.abs(correlations).max() < 5 / np.sqrt(len(samples))


def test_kernel_cache_ignores_parameter_values_but_not_literals(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYSAMPLE_CACHE", str(tmp_path))
    ones = np.ones((16, 1))
    for factor in (2.0, 3.0):
        assert run_lane_function(lambda x, factor=factor: [x * lanes.parameter(factor)], ones, 1)[0, 0] == factor
    assert len(list(tmp_path.rglob("*.nbc"))) == 1
    for factor in (2.0, 3.0):
        assert run_lane_function(lambda x, factor=factor: [x * factor], ones, 1)[0, 0] == factor
    assert len(list(tmp_path.rglob("*.nbc"))) == 3


def test_branching_on_per_walker_value_raises_type_error():
    with pytest.raises(TypeError, match="where"):
        bool(lanes.variable() > 0)
