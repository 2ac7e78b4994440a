"""The manual's commands, code and links work as printed, and so does every example."""

import math
import re
import shlex
import subprocess

import numpy as np
import pytest
from exact import assert_free_energy, compute_bin_free_energies
from harness import RAYSAMPLE_COMMAND, ROOT

import raysample
from raysample.dynamics import DYNAMICS
from raysample.examples import copy_example, list_examples

README = (ROOT / "README.md").read_text()
DESIGN_PAGE = (ROOT / "docs" / "design.md").read_text()
PAGES = (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))


def find_code_blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def test_readme_commands_run_to_convergence(tmp_path):
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    lines = [line for block in find_code_blocks(README, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines]
    argument_lists = [words[3:] for words in commands if words[:3] == ["uv", "run", "raysample"]]
    assert len(argument_lists) == len(commands) - 1  # the other command runs these tests
    for arguments in argument_lists:
        process = subprocess.run([*RAYSAMPLE_COMMAND, *arguments], cwd=tmp_path, capture_output=True, text=True)
        assert process.returncode == 0 and process.stdout, process.stderr
    assert raysample.open_run(tmp_path / "runs" / "duffing").status()["state"] == "converged"


def test_readme_python_runs_readme_config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "well.toml").write_text(find_code_blocks(README, "toml")[0])
    namespace = {}
    exec(find_code_blocks(README, "python")[0], namespace)
    assert namespace["run"].status()["state"] == "converged" and namespace["surface"].free_energy.min() == 0


@pytest.mark.parametrize("name", list_examples())
@pytest.mark.slow
def test_example_runs_in_directory_it_is_copied_to(tmp_path, name):
    config, *_ = copy_example(name, tmp_path)
    run = raysample.run(config, tmp_path / "run", local=True, actors=1, overrides=["stop={steps=5e5}"])
    assert run.status()["state"] in ("budget", "converged") and run.status()["steps"] > 0
    assert math.isfinite(run.minimum().energy)


def sample_with_example_dynamics(sample, monkeypatch, edit_source=lambda source: source):
    """The free energy of a double well with walls and unequal masses, and its exact value."""
    [source] = find_code_blocks(DESIGN_PAGE.partition("## Adding a dynamics")[2], "python")
    namespace = {}
    exec(edit_source(source), namespace)
    monkeypatch.setitem(DYNAMICS, "hmc", namespace["HmcSettings"])
    config = {
        "model": {
            "kind": "expression",
            "energy": "8*(x**2 - 1)**2 + 2*exp(2*x)*y**2",
            "coordinates": {"x": {"min": -1.3, "max": 1.3}, "y": {"start": 0, "mass": 3}},
        },
        "dynamics": {"kind": "hmc", "temperature": 2},
        "cv": {"x": {"expression": "x", "bins": 26}},
        "method": {"kind": "abf"},
        "stop": {"steps": 3e6},
    }
    expected = compute_bin_free_energies(lambda x: 8 * (x**2 - 1) ** 2 + 2 * x, [(-1.3, 1.3)], [26], kT=2.0)
    return sample(config).free_energy(), expected


def test_example_dynamics_matches_quadrature(sample, monkeypatch):
    assert_free_energy(*sample_with_example_dynamics(sample, monkeypatch), 0.015)


def test_example_dynamics_without_work_differs_from_quadrature(sample, monkeypatch):
    actual, expected = sample_with_example_dynamics(
        sample, monkeypatch, lambda source: re.sub(r".*walker\.work.*\n", "", source)
    )
    assert np.std(actual.free_energy.values - expected) > 4 * np.sqrt(np.mean(actual.error.values**2))


def test_design_page_names_existing_paths_and_symbols():
    prose = re.sub(r"```.*?```", "", DESIGN_PAGE, flags=re.DOTALL)
    source_words = {
        word for path in (ROOT / "raysample").rglob("*.py") for word in re.findall(r"\w+", path.read_text())
    }
    for name in set(re.findall(r"`([\w./]+)`", prose)) - {"raysample/dynamics/hmc.py", "HmcSettings"}:
        if "/" in name or name.endswith((".py", ".toml")):
            assert (ROOT / name).exists() or (ROOT / "raysample" / name).exists(), name
        else:
            assert set(name.split(".")) <= source_words, name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    text = page.read_text()
    for path in re.findall(r'<img src="([^"]*)"', text):
        assert (page.parent / path).exists(), path
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        slugs = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        assert not anchor or anchor in slugs, f"{path}#{anchor}"


def test_readme_links_to_every_page():
    assert [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in README] == []
