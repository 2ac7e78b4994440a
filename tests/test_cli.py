"""End-to-end tests of the command line."""

import io
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from exact import assert_within_errors, load_reference
from harness import format_overrides

import raysample
from raysample.formats.csv import format_csv
from raysample.progress import ProgressDisplay, estimate_remaining_seconds


def run_cli(directory, *arguments, status=0):
    """Run the CLI with the import of Ray blocked, since none of these commands may depend on it."""
    script = "import sys; sys.modules['ray'] = None; from raysample.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", script, *arguments], cwd=directory, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result.stderr if status else result.stdout


def export_table(directory, *arguments):
    return pd.read_csv(io.StringIO(run_cli(directory, "export", *arguments)))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("a földer")
    for name in ("mueller", "duffing"):
        run_cli(directory, "init", name)
    assert "converged" in run_cli(directory, "run", "mueller.toml", "--local", "--set", "observables.X=x")
    overrides = format_overrides("stop.error=0", "stop.steps=1e8", "run.deterministic=true", "run.actors=2")
    run_cli(directory, "run", "duffing.toml", "--local", "--out", "d", *overrides)
    return directory


def test_init_lists_and_copies_examples_without_overwriting(tmp_path):
    assert "mueller" in run_cli(tmp_path, "init")
    assert run_cli(tmp_path, "init", "lj13").split() == ["lj13.toml", "lj13.py"]
    assert "39 coordinates" in run_cli(tmp_path, "check", "lj13.toml")
    (tmp_path / "lj13.py").write_text("mine")
    assert "already exists" in run_cli(tmp_path, "init", "lj13", status=2)
    assert (tmp_path / "lj13.py").read_text() == "mine"


def test_status_reports_exhausted_step_budget(directory):
    status = json.loads(run_cli(directory, "status", "d", "--json"))
    assert status["state"] == "budget"
    assert 1e8 <= status["steps"] < 1.1e8
    assert status["walkers"] == 64 * status["actors"] > 0
    assert min(status["error"], status["sampling_seconds"], status["round_trips"]) > 0


def test_run_stops_at_time_budget(directory):
    run_cli(directory, "run", "duffing.toml", "--local", "--out", "s", "--set", "stop={seconds=0.5}")
    status = json.loads(run_cli(directory, "status", "s", "--json"))
    assert status["state"] == "budget" and status["sampling_seconds"] >= 0.5


def test_csv_and_zarr_free_energies_are_equal(directory):
    surface, expected = export_table(directory, "runs/mueller", "free-energy"), load_reference("mueller")
    assert list(surface) == ["x", "y", "free_energy", "error", "count"]
    np.testing.assert_allclose(surface[["x", "y"]], expected[["x", "y"]], atol=1e-5)
    assert_within_errors(surface.free_energy, surface.error, expected.free_energy, 0.3, 150)
    stored = xr.open_zarr(directory / "runs/mueller/result.zarr")
    np.testing.assert_allclose(stored.free_energy.values.ravel(), surface.free_energy, rtol=1e-8)


@pytest.mark.parametrize(
    ("arguments", "columns", "row_count"),
    [
        ("runs/mueller free-energy --cv y", "y free_energy error count", 64),
        ("runs/mueller observables", "name mean error", 1),
        ("runs/mueller difference --region x=-1.5:0,y=1:2 --reference x=0.3:1.2", "difference error", 1),
        ("d entropy", "E entropy error count diffusion diffusion_error", 296),
        ("d free-energy --temperature 2", "E free_energy error count", 296),
        ("d thermo --temperature 1:2:0.1 --temperature 5", "temperature energy energy_error heat_capacity", 12),
        ("d bias", "E bias", 296),
        ("d transition", "criterion temperature error", 2),
    ],
)
def test_exports_have_expected_columns(directory, arguments, columns, row_count):
    table = export_table(directory, *arguments.split())
    assert list(table)[: len(columns.split())] == columns.split()
    assert len(table) == row_count and not table.isna().any(axis=None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run mueller.toml --out d", "already exists"),
        ("run mueller.toml --out new --set cv.x.bns=3", "Did you mean 'bins'?"),
        ("run mueller.toml --out new --actors 0", "run.actors"),
        ("run absent.toml", "cannot read absent.toml"),
        ("status nowhere", "no run at nowhere"),
        ("export d free-energy", "--temperature"),
        ("export d entropy --cv Q", "unknown CV 'Q'"),
        ("export d entropy --temperature 2", "does not take --temperature"),
        ("export d thermo --temperature 1,2", "FROM:TO:STEP"),
        ("export d entropy --output absent/s.csv", "absent"),
        ("export runs/mueller thermo", "entropic run"),
        ("export d entropy --format plumed", "is for free-energy"),
        ("plot d --output s.doc", "ends in .png"),
        ("run mueller.toml --out new --set run.start_from=d", "has the CVs E, and this run has x, y"),
    ],
)
def test_invalid_input_exits_with_status_2_and_one_line(directory, arguments, message):
    lines = run_cli(directory, *arguments.split(), status=2).splitlines()
    assert message in lines[-1]
    assert all(line.startswith("not converged") for line in lines[:-1])
    assert not (directory / "new").exists()


def test_report_plots_and_grids_are_written(directory):
    assert run_cli(directory, "report", "d", "--plots", "plots") == "d-report.html\n"
    run_cli(directory, "plot", "runs/mueller", "free-energy", "--cv", "x", "--output", "plots/x.pdf")
    run_cli(directory, "export", "runs/mueller", "free-energy", "--format", "colvars", "--output", "plots/m")
    assert {"entropy.png", "thermo.svg", "x.pdf", "m.pmf"} <= {path.name for path in (directory / "plots").iterdir()}
    assert "64 bins" in run_cli(directory, "check", "mueller.toml", "--set", "run.start_from=plots/m.count")


def test_csv_escapes_names_that_resemble_formulas(tmp_path, example):
    config = example("shell") | {"observables": {"@SUM(A1)": "x"}}
    config["cv"] = {'=cmd|"a,b"': config["cv"]["r"]}
    run = raysample.run(config, tmp_path / "run", local=True)
    assert pd.read_csv(io.StringIO(format_csv(run.free_energy()))).columns[0] == '\'=cmd|"a,b"'
    assert pd.read_csv(io.StringIO(format_csv(run.observables())))["name"][0] == "'@SUM(A1)"


def test_progress_line_shows_rate_and_remaining_time():
    status = {"actors": 1, "coverage": 0.5, "error": 0.2, "doubts": [], "assessed_steps": 100}
    status |= {"stop": {"error": 0.1, "seconds": None, "steps": None}}
    progress = ProgressDisplay()
    progress.format_line(status | {"steps": 50, "sampling_seconds": 1.0})
    line = progress.format_line(status | {"steps": 100, "sampling_seconds": 2.0})
    assert line == "100 steps | 50 steps/s | coverage 50% | error 0.2 | time left 6.0 s"
    assert (
        estimate_remaining_seconds(
            status | {"steps": 100, "sampling_seconds": 2.0, "stop": status["stop"] | {"seconds": 3}}, 50
        )
        == 1
    )
