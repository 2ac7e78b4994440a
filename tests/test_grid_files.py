"""Grid files for Colvars and PLUMED, and runs with an initial bias. tests/system tests the real programs."""

import shutil

import numpy as np
import pytest
from surfaces import PERIODICITY_CASES, compute_numerical_gradient, create_surface

import raysample
from raysample.analysis.dataset_grid import extract_grid
from raysample.analysis.grid_export import format_grid_files
from raysample.errors import InputError
from raysample.formats.colvars import read_colvars
from raysample.storage.runs import RunStore


def write_grid(dataset, program, path):
    for file_path, text in format_grid_files(dataset, program, path).items():
        file_path.write_text(text)
    return path


def read_headers(path):
    return [line.split()[1:] for line in path.read_text().splitlines() if line.startswith("#")]


@pytest.mark.parametrize("periodic", PERIODICITY_CASES)
def test_colvars_grid_has_values_at_edges_and_gradients_at_centres(tmp_path, periodic):
    dataset, compute_expected = create_surface(periodic)
    write_grid(dataset, "colvars", tmp_path / "a.b.pmf")
    pmf, grad, count = (np.loadtxt(tmp_path / f"a.b.{suffix}") for suffix in ("pmf", "grad", "count"))
    cv_count = len(periodic)
    for rows, suffix in (pmf, "pmf"), (grad, "grad"):  # each header defines the points; the last CV varies fastest
        axes = np.array(read_headers(tmp_path / f"a.b.{suffix}")[1:], float)
        axis_points = [low + (np.arange(points) + 0.5) * width for low, width, points, _ in axes]
        expected = np.stack(np.meshgrid(*axis_points, indexing="ij"), -1).reshape(-1, cv_count)
        np.testing.assert_allclose(rows[:, :cv_count], expected, atol=1e-10)
        assert tuple(axes[:, 3] == 1) == periodic
    assert len(pmf) == np.prod(
        [bins + (not is_periodic) for bins, is_periodic in zip(dataset.error.shape, periodic, strict=True)]
    )
    values = compute_expected(pmf[:, :cv_count])
    np.testing.assert_allclose(pmf[:, -1], values - values.min(), atol=0.02)
    np.testing.assert_allclose(
        grad[:, cv_count:], compute_numerical_gradient(compute_expected, grad[:, :cv_count]), atol=0.1
    )
    np.testing.assert_array_equal(count[:, -1], dataset["count"].values.ravel())


@pytest.mark.parametrize("periodic", PERIODICITY_CASES)
def test_plumed_grid_has_values_and_gradients_in_radians(tmp_path, periodic):
    dataset, compute_expected = create_surface(periodic)
    rows, cv_count = np.loadtxt(write_grid(dataset, "plumed", tmp_path / "fes.dat")), len(periodic)
    to_degrees = np.where(periodic, 180 / np.pi, 1)
    points = rows[:, :cv_count] * to_degrees
    assert rows[1, 0] > rows[0, 0]
    assert (["SET", "min_a", "-pi"] in read_headers(tmp_path / "fes.dat")) == periodic[0]
    np.testing.assert_allclose(rows[:, cv_count], compute_expected(points) - compute_expected(points).min(), atol=0.02)
    np.testing.assert_allclose(
        rows[:, cv_count + 1 :], compute_numerical_gradient(compute_expected, points) * to_degrees, atol=0.15
    )


def test_colvars_grid_marks_bins_without_data(tmp_path, caplog):
    dataset, _ = create_surface((False,))
    dataset["free_energy"][:16] = np.nan
    write_grid(dataset, "colvars", tmp_path / "m")
    pmf, grad, count = (np.loadtxt(tmp_path / f"m.{suffix}")[:, 1] for suffix in ("pmf", "grad", "count"))
    assert np.isnan(pmf[:16]).all() and np.isfinite(pmf[16:]).all()
    assert not grad[:16].any() and not count[:16].any() and count[16:].all()
    assert "16 bins have no data" in caplog.text


@pytest.mark.parametrize("stop", [18, 30])
def test_plumed_grid_covers_only_range_with_data(tmp_path, stop):
    dataset, _ = create_surface((False,))
    dataset["free_energy"][:16] = dataset["free_energy"][stop:] = np.nan
    path = write_grid(dataset, "plumed", tmp_path / "fes.dat")
    expected_edges = np.linspace(-1.5, 1.2, 37)[16 : stop + 1]
    np.testing.assert_allclose(np.loadtxt(path)[:, 0], expected_edges, atol=1e-12)
    settings = {key: value for _, key, value in read_headers(path)[1:]}
    assert [float(settings[key]) for key in ("min_a", "max_a")] == pytest.approx(expected_edges[[0, -1]])
    assert int(settings["nbins_a"]) == len(expected_edges)
    assert "no data" not in path.read_text()


def test_plumed_grid_marks_points_in_gap(tmp_path):
    dataset, _ = create_surface((True,))
    dataset["free_energy"][10:16] = np.nan
    path = write_grid(dataset, "plumed", tmp_path / "fes.dat")
    rows, values = [line for line in path.read_text().splitlines() if line[0] != "#"], np.loadtxt(path)[:, 1]
    assert [index for index, row in enumerate(rows) if row.endswith("# no data")] == list(range(11, 16))
    assert (values[11:16] == values.max()).all()


def test_plumed_grid_replaces_invalid_cv_names(tmp_path):
    dataset = create_surface((False, False))[0].rename(a='=<b> "#a"')
    fields = read_headers(write_grid(dataset, "plumed", tmp_path / "fes.dat"))[0]
    assert fields == ["FIELDS", "cv1", "cv2", "fes.bias", "der_cv1", "der_cv2"]


@pytest.mark.parametrize(
    ("modify", "message"),
    [
        (lambda text: "\ufeff" + text.replace("\n", "\r\n"), None),
        (lambda text: text.replace("\n\n", "\n").replace(" ", "\t"), None),
        (lambda text: text.replace("e+00\n", "e+03\n") + text, None),  # a history file: the last grid is used
        (lambda text: text[: text.rindex("\n", 0, -1)], "needs 1,152 rows of 4"),
        (lambda text: text.replace("\n\n", "\nx y\n", 1), "cannot read the numbers"),
        (lambda text: text.partition("\n\n")[2], "does not start like a Colvars grid"),
        (lambda text: "", "does not start like a Colvars grid"),
        (lambda text: text.replace("  1\n", "  0\n", 1), "another grid"),
        (lambda text: text.rstrip().rpartition(" ")[0] + " nan", "row 1152 has a value that is not finite"),
        (lambda text: "\n".join(text.split("\n")[:3] + text.split("\n")[:2:-1]), "row 1 is not at the centre"),
    ],
)
def test_modified_colvars_grid_is_read_unchanged_or_rejected(tmp_path, modify, message):
    dataset, _ = create_surface((True, False))
    grid, file = extract_grid(dataset), write_grid(dataset, "colvars", tmp_path / "m.grad")
    expected = read_colvars(tmp_path / "m", grid)
    file.write_bytes(modify(file.read_text()).encode())
    if message:
        with pytest.raises(InputError, match=message):
            read_colvars(file, grid)
    else:
        np.testing.assert_equal(read_colvars(file, grid), expected)


def test_czar_gradient_is_read_with_zcount_file(tmp_path):
    dataset, _ = create_surface((True,))
    write_grid(dataset, "colvars", tmp_path / "md.czar")
    (tmp_path / "md.czar.count").rename(tmp_path / "md.zcount")
    np.testing.assert_array_equal(read_colvars(tmp_path / "md.czar.grad", extract_grid(dataset))[1], dataset["count"])


DOUBLE_WELL = {
    "model": {"kind": "expression", "energy": "60*(x**2 - 1)**2", "coordinates": {"x": {"min": -1.4, "max": 1.4}}},
    "dynamics": {"kind": "overdamped", "temperature": 2, "step": 2e-4},
    "cv": {"x": {"expression": "x", "bins": 100}},
    "method": {"kind": "abf"},
}
DOUBLE_WELL["model"]["coordinates"]["x"]["start"] = -1
ONE_ROUND = "stop={steps=1}"


def test_abf_starts_from_run_or_colvars_and_resumes_without_them(sample, tmp_path):
    previous_run = sample(DOUBLE_WELL, "stop.error=0.05")
    previous_run.save_grid(tmp_path / "m", "colvars")
    expected = previous_run.free_energy().free_energy.values / 2

    def compute_bias_error(run):
        return float(np.std(run.bias().bias.values + expected))

    assert compute_bias_error(sample(DOUBLE_WELL, ONE_ROUND)) > 5
    runs = [
        sample(DOUBLE_WELL, ONE_ROUND, f"run.start_from={source}")
        for source in (previous_run.location, tmp_path / "m.grad")
    ]
    shutil.rmtree(previous_run.location)
    (tmp_path / "m.grad").unlink()
    for run in runs:
        assert compute_bias_error(run) < 0.5
        assert run.free_energy()["count"].sum() < run.status()["steps"] < 1e5
        resumed = raysample.resume(run.location, local=True, overrides=["stop={error=0.1}"])
        assert resumed.status()["state"] == "converged"


def test_incorrect_initial_bias_does_not_change_result(sample):
    tilted_run = sample(DOUBLE_WELL, "stop.error=0.1", "model.energy=60*(x**2 - 1)**2 + 30*x")
    actual = sample(DOUBLE_WELL, "stop.error=0.05", f"run.start_from={tilted_run.location}").difference({"x": (-2, 0)})
    assert abs(actual.difference) < 4 * actual.error < 0.6


def test_entropic_run_starts_from_previous_entropy(sample):
    size_override = "model.shape=[16,16]"
    previous_run = sample("ising32.toml", size_override, "stop.error=0.1")
    run = sample("ising32.toml", size_override, ONE_ROUND, f"run.start_from={previous_run.location}")
    assert run.status()["coverage"] < 0.9
    assert np.nanstd(run.bias().bias.values - previous_run.entropy().entropy.values) < 3
    with pytest.raises(InputError, match="has the CVs E, and this run has x"):
        sample(DOUBLE_WELL, f"run.start_from={previous_run.location}")


def test_incompatible_initial_bias_is_rejected_before_writing(sample, tmp_path):
    previous_run = sample(DOUBLE_WELL, ONE_ROUND)
    start_override = f"run.start_from={previous_run.location}"
    for overrides, message in (
        ([start_override, "cv.x.bins=50"], "It has x: 100 bins from -1.4 to 1.4. This run has x: 50 bins"),
        ([start_override, "method.kind=unbiased"], "can start from an earlier bias"),
        ([start_override, "method.kind=entropic"], "this is a free energy"),
        ([f"run.start_from={tmp_path / 'absent'}"], "neither a run nor"),
        ([f"run.start_from={tmp_path / 'absent.grad'}"], "cannot read"),
    ):
        with pytest.raises(InputError, match=f"^run.start_from: .*{message}"):
            sample(DOUBLE_WELL, *overrides)
    assert [RunStore(path).location for path in tmp_path.iterdir()] == [previous_run.location]
