"""Shared benchmark helpers: running a case, scoring it, and the C baseline that calibrates a CPU core."""

import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

import raysample

ROOT = Path(__file__).parent.parent
sys.path.append(str(ROOT / "tests"))
from exact import compute_residuals, load_reference  # noqa: E402

DEFAULT_DYNAMICS_OVERRIDES = ("dynamics.step=", "dynamics.friction=")
DYNAMICS = ("langevin", "overdamped", "zigzag", "bouncy", "metropolis")


class Score(NamedTuple):
    """Errors are in kT, over the bins within 10 kT of the minimum for a free energy."""

    rms_error: float
    mean_error: float
    two_sigma_coverage: float
    cpu_seconds: float  # of the walkers and the server together
    sampling_seconds: float
    step_count: float


@contextmanager
def run_case(case, *overrides, actors=1, local=True):
    with tempfile.TemporaryDirectory() as directory:
        yield raysample.run(
            ROOT / "configs" / f"{case}.toml", Path(directory, "run"), local=local, actors=actors, overrides=overrides
        )


def score_run(run, reference_name):
    expected, status = load_reference(reference_name), run.status()
    if "entropy" in expected:
        actual = run.entropy().sel(E=expected.E.values)
        residuals, errors = compute_residuals(actual.entropy, actual.error, expected.entropy)
    else:
        actual = run.free_energy()
        kT = actual.attrs["temperature"]
        residuals, errors = compute_residuals(actual.free_energy / kT, actual.error / kT, expected.free_energy / kT, 10)
    metrics = np.sqrt(np.mean(residuals**2)), abs(residuals).mean(), np.mean(abs(residuals) <= 2 * errors)
    return Score(*metrics, status["cpu_seconds"], status["sampling_seconds"], status["steps"])


def score_seeds(case, seed_count, *overrides, reference_name=None, aggregate=np.median, **options):
    scores = []
    for seed in range(1, seed_count + 1):
        with run_case(case, f"seed={seed}", *overrides, **options) as run:
            scores.append(score_run(run, reference_name or case))
    return Score(*aggregate(scores, axis=0))


def measure_step_rate(case, *overrides, seconds=5, **options):
    """Return the steps per second of a complete run, including startup, tally submission and refits."""
    with run_case(case, f"stop={{seconds={seconds}}}", *overrides, **options) as run:
        return run.status()["steps"] / run.status()["sampling_seconds"]


def measure_c_step_rate():
    """Return the steps per second of ABF on the Mueller-Brown surface in scalar C, as the best of three runs."""
    with tempfile.TemporaryDirectory() as directory:
        executable = Path(directory, "mueller")
        source = ROOT / "benchmarks/peers/mueller.c"
        subprocess.run(["cc", "-O3", "-march=native", "-ffast-math", source, "-lm", "-o", executable], check=True)
        return max(1e6 * float(subprocess.check_output(executable, text=True).split()[3]) for _ in range(3))


def report_metric(label, value, minimum=None, maximum=None):
    target = f"at least {minimum:g}" if minimum else f"at most {maximum:g}" if maximum else ""
    if minimum and maximum:
        target = f"{minimum:g} to {maximum:g}"
    is_met = (minimum or -np.inf) <= value <= (maximum or np.inf)
    print(f"{label:<68}{value:>10.3g}  {target}{'' if is_met else '  MISSED'}", flush=True)
