"""Invalid input gives one message that names the cause. Common file format variations give the same run."""

from pathlib import Path

import numpy as np
import pytest

from raysample import Config, InputError, RunError
from raysample.config.run_spec import RunSpec
from raysample.formats.bonds import read_bonds

CONFIG_DIRECTORY = Path(__file__).parent.parent / "configs"


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        ("rotors8", "method.kind=abf", "at most 3 CVs, not 8; use fewer, or method.kind = 'tensor-abf'"),
        ("mueller", "cv.x.bins=5000", "at most 300,000; use fewer, or method.kind = 'tensor-abf'"),
        ("mueller", "dynamics.temprature=3", "dynamics.temprature: unknown key. Did you mean 'temperature'?"),
        ("mueller", "model.coordinates.x.strat=3", "model.coordinates.x.strat: unknown key. Did you mean 'start'?"),
        ("mueller", "cv.x.bin=3", "cv.x.bin: unknown key. Did you mean 'bins'?"),
        ("mueller", "stopp.error=3", "stopp: unknown key. Did you mean 'stop'?"),
        ("mueller", "stop.eror=", "no such key to remove. Did you mean 'error'?"),
        ("mueller", "cv.x.bins=2.5", "cv.x.bins: should be a valid integer, not 2.5"),
        ("mueller", "cv.x.bins=true", "cv.x.bins: should be a valid integer, not True"),
        ("mueller", "cv.x=3", "cv.x: should be a valid table"),
        ("mueller", "dynamics.temperature=hot", "dynamics.temperature: unknown name 'hot'"),
        ("mueller", "dynamics.temperature=-1", "dynamics.temperature: should be greater than 0"),
        ("mueller", "dynamics.temperature=nan", "dynamics.temperature: should be"),
        ("mueller", "dynamics.temperature=", "dynamics.temperature: the method 'abf' needs it"),
        ("mueller", "dynamics.kind=Langevin", "Did you mean 'langevin'?"),
        ("mueller", "method=", "method is missing"),
        ("mueller", "method.kind=", "method.kind is missing"),
        ("mueller", "model.energy='x + yy'", "model.energy: unknown name 'yy'. Did you mean 'y'?"),
        ("mueller", "model.energy='x^2'", "write powers with **"),
        ("mueller", "model.energy='2x'", "model.energy: cannot read the expression"),
        ("mueller", "model.energy='ln(x)'", "unknown function 'ln'"),
        ("mueller", "model.energy='log(x)'", "the energy is not finite at the start"),
        ("mueller", "observables.a=z", "observables.a: unknown name 'z'"),
        ("mueller", "cv.x.min=1.2", "cv.x: the range is empty"),
        ("mueller", "model.coordinates.x.max=-2", "model.coordinates.x: the range is empty"),
        ("mueller", "model.coordinates.x.start=5", "outside the walls"),
        ("mueller", "model.coordinates.x.periodic=true", "it is periodic, but the energy differs"),
        ("mueller", "model.parameters.pi=3", "the name 'pi' is taken"),
        ("mueller", "cv.x={expression='2*pi', min=0, max=9}", "it is constant"),
        ("mueller", "cv.x={expression='x - x', min=-1, max=1}", "it is constant, at 0"),
        ("mueller", "cv.x={expression='sin(x)**2 + cos(x)**2', min=0, max=2}", "it is constant, at 1"),
        ("mueller", "cv.z={expression='x*y/y/x', min=0, max=2, biased=false}", "it is constant, at 1"),
        ("mueller", "cv.x={expression='sqrt(-1 - x**2)', min=0, max=2}", "not finite at any trial point"),
        ("mueller", "cv.x.bins=1e6", "at most 300,000 bins; use fewer. For many CVs, method.kind = 'tensor-abf'"),
        ("mueller", "model.coordinates.z.shape=[1023]", "at most 1,024, not 1,025"),
        ("mueller", "model.coordinates.z.shape=[2,2,2]", "at most 2 entries, not 3"),
        pytest.param("mueller", "seed=" + "9" * 5000, "seed: cannot read", id="a seed of 5,000 digits"),
        ("spin_glass", r'model.couplings="data\new.txt"', "write paths with /"),
        ("mueller", "cv.x.expression=y", "two CVs have the same expression"),
        ("mueller", "cv.x.expression='x + y'", "cv.x: give min and max"),
        ("mueller", "cv.x.bins=10000", "may have at most 300,000"),
        ("mueller", "cv.error={expression='x'}", "that name is taken"),
        ("mueller", "run={device='cuda', deterministic=true}", "no fixed order"),
        ("mueller", "seed", "--set takes KEY=VALUE"),
        ("torus", "cv.x1={expression='x1', max=3, periodic=true}", "whole period"),
        ("polymer", "method.extended=false", "cannot be had directly"),
        ("ising32", "dynamics.kind=zigzag", "needs continuous coordinates"),
        ("ising32", "method.kind=abf", "needs continuous coordinates"),
        ("ising32", "method.rule=diffusion", "needs a continuous model"),
        ("ising32", "model.shape=[1000,1000]", "at most 262,144 sites"),
        ("ising32", "cv.E.min=3000", "the range is empty"),
        ("ising32", "observables.m=magnetisation", "Did you mean 'magnetization'?"),
        ("spin_glass", "model.couplings=absent.txt", "cannot read"),
    ],
)
def test_invalid_input_reports_cause_in_one_line(name, override, message):
    with pytest.raises(InputError) as error_info:
        RunSpec(Config.load(CONFIG_DIRECTORY / f"{name}.toml", [override]))
    assert message in str(error_info.value)
    assert "\n" not in str(error_info.value)


def test_config_with_bom_and_crlf_loads(tmp_path):
    path = tmp_path / "Müller Brown.toml"
    path.write_text((CONFIG_DIRECTORY / "mueller.toml").read_text(), "utf-8-sig", newline="\r\n")
    assert Config.load(path) == Config.load(CONFIG_DIRECTORY / "mueller.toml")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("kind = “abf”", "kind = “abf”. Retype the left double quotation mark"),
        ("min = −1.5", "Retype the minus sign"),
        ("min =\xa01.5", "Retype the no-break space"),
        ("min = 1,5  # Å", "min = 1,5  # Å$"),
        (r'file = "C:\Users\me.py"', "Write paths with /"),
    ],
)
def test_toml_syntax_error_shows_line_and_remedy(tmp_path, line, message):
    (tmp_path / "a.toml").write_text(f"[model]\n{line}\n", "utf-8")
    with pytest.raises(InputError, match=f"line 2.*{message}"):
        Config.load(tmp_path / "a.toml")


def test_expression_accepts_unicode_minus_and_spaces():
    assert Config.load(CONFIG_DIRECTORY / "mueller.toml", ["cv.x.min=−2\xa0+\u20091"]).cv["x"].min == -1


@pytest.mark.parametrize("expression", ["max(0, 1 - 1e4*(x**2 + y**2))", "tanh(100*(x - 1))", "log(x - 0.5)"])
def test_cv_that_varies_only_far_from_start_is_accepted(expression):
    RunSpec(Config.load(CONFIG_DIRECTORY / "mueller.toml", [f"cv.x={{expression='{expression}', min=-1, max=1}}"]))


def test_velocity_jumps_that_always_reverse_report_large_step(sample):
    with pytest.raises(RunError, match=r"dynamics\.step is too large"):
        sample("mueller.toml", "dynamics={kind='zigzag', temperature=15, step=0.5}", "stop.steps=2e7")


def test_overrides_apply_and_generated_seed_persists():
    config = Config.load(
        CONFIG_DIRECTORY / "mueller.toml", ["seed=", "stop.steps=1e9", "stop.error=0", "cv.x.max='pi/4'"]
    )
    assert (config.stop.steps, config.target_error, config.cv["x"].max) == (10**9, 0, np.pi / 4)
    assert (
        config.apply_overrides([]).seed == config.seed != Config.load(CONFIG_DIRECTORY / "mueller.toml", ["seed="]).seed
    )


@pytest.mark.parametrize(
    "text",
    ["i,j,J\n0,1,-1.5\n1,2,2\n", '"0";"1";"-1.5"\n\n1;2;2e0;\n;;\n', "My glass\n0\t1\t−1.5 # a\n1.0  2.0  +2"],
)
def test_bonds_parse_in_common_formats(text):
    bonds = read_bonds(text, "bonds", None)
    assert (bonds.site_count, bonds.pairs.tolist(), bonds.strengths.tolist()) == (3, [[0, 1], [1, 2]], [-1.5, 2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0 1 1,5", "line 1: expected two sites"),
        ("0 1 1\n1 0 1", "line 2: sites 0 and 1 are already joined"),
        ("1 2 1\n2 3 1", "Sites count from 0"),
        ("0 0 1", "two different sites"),
        ("0 1 nan", "not finite"),
        ("# nothing", "no bonds"),
        pytest.param("0 1 1 " * 20_000, "at most 100,000 characters", id="one long line"),
    ],
)
def test_ambiguous_bonds_are_rejected(text, message):
    with pytest.raises(InputError, match=message):
        read_bonds(text, "bonds", None)


def test_unbounded_energy_is_rejected_unless_cv_confines_walkers():
    overrides = ["model.energy='x**2 + 0.01*y'", "model.coordinates.y={}"]
    RunSpec(Config.load(CONFIG_DIRECTORY / "mueller.toml", [*overrides, "cv.y={expression='y', min=0, max=1}"]))
    with pytest.raises(InputError, match="unbounded below, as y goes to -inf"):
        RunSpec(Config.load(CONFIG_DIRECTORY / "mueller.toml", [*overrides, "cv.y="]))
