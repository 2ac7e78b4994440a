"""Each tutorial's commands print what its page shows, within the standard errors, and its exact values are right."""

import csv
import itertools
import math
import re
import shlex
import subprocess

import numpy as np
import pytest
from exact import integrate_bins, load_reference
from harness import ROOT
from scipy.optimize import minimize_scalar
from scipy.special import softmax
from typer.testing import CliRunner

from raysample.cli import app

pytestmark = pytest.mark.slow

TUTORIAL_DIRECTORY = ROOT / "docs" / "tutorials"
OMITTED_LINES = "..."
UNMIXED_MESSAGE = "walkers stay apart in"
MAX_FIGURE_BYTES = 100_000
MAX_STANDARD_ERRORS = 4
# A jackknife error from 32 groups is uncertain by 13%, and another CPU may stop at another convergence check.
MAX_ERROR_RATIO = 2


def read_page(name):
    return (TUTORIAL_DIRECTORY / f"{name}.md").read_text()


def parse_transcript(block):
    """Each command of a console block, with the output lines that the page shows."""
    for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
        command, *lines = entry.splitlines()
        yield command, [line for line in lines if line != OMITTED_LINES]


def run_command(command):
    """Standard output. raysample runs in this process, which saves its import time."""
    program, *arguments = shlex.split(command)
    if program != "raysample":
        return subprocess.run([program, *arguments], capture_output=True, text=True, check=True).stdout
    assert arguments[0] not in ("run", "resume") or "--local" in arguments
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def assert_similar_magnitude(actual, expected):
    assert expected / MAX_ERROR_RATIO <= actual <= expected * MAX_ERROR_RATIO


def assert_table_matches(actual_lines, expected_lines):
    """Compare each column that has an error, in the rows that the page shows. The first column identifies a row."""
    assert actual_lines[0] == expected_lines[0]
    columns, actual_rows = expected_lines[0].split(","), list(csv.DictReader(actual_lines))
    for expected in csv.DictReader(expected_lines):
        [actual] = [row for row in actual_rows if len(actual_rows) == 1 or row[columns[0]] == expected[columns[0]]]
        for value_column, error_column in itertools.pairwise(columns):
            if not error_column.endswith("error"):
                continue
            if expected[value_column] == "nan":
                assert actual[value_column] == "nan"
                continue
            errors = float(actual[error_column]), float(expected[error_column])
            assert_similar_magnitude(*errors)
            tolerance = MAX_STANDARD_ERRORS * math.hypot(*errors)
            assert float(actual[value_column]) == pytest.approx(float(expected[value_column]), abs=tolerance)


def assert_text_matches(actual_lines, expected_lines):
    for line in expected_lines:
        if match := re.fullmatch(r"(error|round trips) +(\S+)", line):
            [actual] = [candidate for candidate in actual_lines if candidate.startswith(match[1])]
            assert_similar_magnitude(float(actual.split()[-1]), float(match[2]))
        elif UNMIXED_MESSAGE in line:  # the quantity that it names depends on the random numbers
            assert any(UNMIXED_MESSAGE in candidate for candidate in actual_lines)
        else:
            assert line in actual_lines


@pytest.mark.parametrize("name", sorted(path.stem for path in TUTORIAL_DIRECTORY.glob("*.md")))
def test_tutorial_commands_print_documented_output(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = read_page(name)
    for language, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if language == "toml":
            (tmp_path / re.search(r"Save this as `(.*?)`", page)[1]).write_text(block)
        elif language == "python":
            exec(block, {})
        else:
            assert language == "console"
            for command, expected_lines in parse_transcript(block):
                is_table = bool(expected_lines) and re.fullmatch(r"\w+(,\w+)+", expected_lines[0])
                assert_matches = assert_table_matches if is_table else assert_text_matches
                assert_matches(run_command(command).splitlines(), expected_lines)
    figures = re.findall(r'<img src="(.*?)"', page)
    assert figures
    for figure in figures:
        assert (tmp_path / figure).exists()
        assert (TUTORIAL_DIRECTORY / figure).stat().st_size < MAX_FIGURE_BYTES


def assert_comparison_table(name, expected_values):
    """Each row quotes a result from the page's output, and an exact value that is right and within its errors."""
    page = read_page(name).replace("−", "-")
    rows = re.findall(r"\| (\S+) ± (\S+) \| (\S+) \|", page)
    printed_pairs = re.findall(r"(?<![\d.])(?=(-?\d+\.\d+),(\d+\.\d+))", page)
    for (value, error, exact), expected in zip(rows, expected_values, strict=True):
        assert f"{expected:.{count_decimals(exact)}f}" == exact
        assert abs(float(value) - expected) < MAX_STANDARD_ERRORS * float(error)
        rounded_pairs = [[f"{float(number):.{count_decimals(value)}f}" for number in pair] for pair in printed_pairs]
        assert [value, error] in rounded_pairs


def count_decimals(number):
    return len(number.partition(".")[2])


def test_formula_tutorial_exact_values_match_quadrature():
    def integrate_halves(observable):
        return integrate_bins(lambda x: observable(x) * np.exp(-8 * (x**2 - 1) ** 2 - x), [(-1.5, 1.5)], [2], order=64)

    left, right = integrate_halves(np.ones_like)
    mean_y_squared = integrate_halves(lambda x: np.exp(-2 * x) / 4).sum() / (left + right)
    assert_comparison_table("formula", [np.log(left / right), mean_y_squared])


def test_lattice_tutorial_exact_values_match_exact_density_of_states():
    energies, entropies = load_reference("ising16").to_numpy().T

    def compute_thermodynamics(temperature):
        probabilities = softmax(entropies - energies / temperature)
        mean_energy = probabilities @ energies
        return mean_energy, probabilities @ (energies - mean_energy) ** 2 / temperature**2

    peak = minimize_scalar(lambda temperature: -compute_thermodynamics(temperature)[1], bounds=(2, 2.6))
    assert_comparison_table("lattice", [*compute_thermodynamics(2.3), peak.x])


@pytest.mark.parametrize("row", ["9.0,0.1", "1.0,0.5"])
def test_table_comparison_rejects_wrong_value_or_error(row):
    with pytest.raises(AssertionError):
        assert_table_matches(["difference,error", "1.0,0.1"], ["difference,error", row])
