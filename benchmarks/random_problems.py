"""Run seeded random problems with exact solutions under default settings, and count the converged wrong results.

`random_problems.py FIRST_SEED COUNT` prints a line for each problem, then the statistics. With a COUNT of 1 it also
prints the config. A seed always gives the same problem and the same samples.
"""

import argparse
import tempfile
from pathlib import Path
from typing import NamedTuple

import measure  # makes the tests' module `exact` importable
import numpy as np
import tomli_w
from random_problems_base import choose_item
from random_problems_continuous import generate_entropy_problem, generate_free_energy_problem
from random_problems_lattices import generate_enumerated_problem, generate_strip_problem
from random_problems_molecules import generate_molecule_problem

import raysample
from raysample.config.settings import DEFAULT_TARGET_ERROR

MAX_CPU_SECONDS, MAX_ERROR_RATIO = 30.0, 4.0
_GENERATORS = [
    *[generate_free_energy_problem] * 12,
    *[generate_entropy_problem] * 3,
    *[generate_enumerated_problem] * 2,
    generate_strip_problem,
    *[generate_molecule_problem] * 2,
]


class Outcome(NamedTuple):
    """Errors are in kT or in ln g, over the bins that `stop.error` covers."""

    state: str
    note: str
    cpu_seconds: float = 0.0
    reported_error: float = np.nan
    true_error: float = np.nan  # infinite if a reachable bin has no value, or an unreachable one has
    bin_count: int = 0
    covered_count: int = 0  # of bins within two errors

    @property
    def is_wrong(self):
        return self.state == "converged" and not self.true_error <= MAX_ERROR_RATIO * self.reported_error


def generate_problem(seed):
    rng = np.random.default_rng(seed)
    return choose_item(rng, _GENERATORS)(rng)


def score_run(run, expected):
    status, window = run.status(), run.status()["stop"]["window"]
    note, result = "; ".join(status["doubts"]), run.result()
    if "entropy" in result:
        actual, errors, window = result.entropy.values, result.error.values, np.inf
    else:
        actual, errors = -result.free_energy.values / result.kT, result.error.values / result.kT
    is_reachable = np.isfinite(expected)
    is_scored = is_reachable & (expected >= expected.max() - window)
    if np.isnan(actual[is_scored]).any() or np.isfinite(actual[~is_reachable]).any():
        return Outcome(status["state"], note, status["cpu_seconds"], true_error=np.inf)
    residuals, errors = (actual - expected)[is_scored], errors[is_scored]
    residuals -= residuals.mean()
    rms_errors = (float(np.sqrt(np.mean(values**2))) for values in (errors, residuals))
    covered_count = int((abs(residuals) <= 2 * errors).sum())
    return Outcome(status["state"], note, status["cpu_seconds"], *rms_errors, len(errors), covered_count)


def create_config(problem, seed, timeout_seconds):
    config = raysample.Config.from_dict(problem.config | {"seed": seed}, problem.files)
    stop = [f"stop.error={DEFAULT_TARGET_ERROR * (config.kT or 1.0)}", f"stop.seconds={timeout_seconds}"]
    return config.apply_overrides([*stop, "run.deterministic=true"])


def run_problem(problem, seed, timeout_seconds=2 * MAX_CPU_SECONDS):
    with tempfile.TemporaryDirectory() as directory:
        try:
            config = create_config(problem, seed, timeout_seconds)
            return score_run(raysample.run(config, Path(directory, "run"), local=True, actors=1), problem.log_weight)
        except raysample.RaysampleError as error:
            return Outcome("failed", str(error))


def report_statistics(outcomes):
    converged = [outcome for outcome in outcomes if outcome.state == "converged"]
    timely_count = sum(outcome.cpu_seconds <= MAX_CPU_SECONDS for outcome in converged)
    covered_fraction = sum(outcome.covered_count for outcome in converged) / max(
        sum(outcome.bin_count for outcome in converged), 1
    )
    measure.report_metric("problems", len(outcomes))
    measure.report_metric(
        "converged with a true error above four reported ones",
        sum(outcome.is_wrong for outcome in outcomes),
        maximum=0.5,
    )
    measure.report_metric(f"converged within {MAX_CPU_SECONDS:g} CPU s", timely_count / len(outcomes), minimum=0.95)
    measure.report_metric("bins within two errors", covered_fraction, minimum=0.93, maximum=0.97)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first_seed", type=int, nargs="?", default=0)
    parser.add_argument("count", type=int, nargs="?", default=300)
    parser.add_argument(
        "--timeout", type=float, default=2 * MAX_CPU_SECONDS, help="maximum sampling seconds per problem"
    )
    arguments, outcomes = parser.parse_args(), []
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.count):
        problem = generate_problem(seed)
        if arguments.count == 1:
            print(tomli_w.dumps(create_config(problem, seed, arguments.timeout).table))
        outcomes.append(outcome := run_problem(problem, seed, arguments.timeout))
        print(
            f"{seed} {'WRONG' if outcome.is_wrong else outcome.state} {outcome.cpu_seconds:.1f} s, "
            f"error {outcome.reported_error:.2g}, true {outcome.true_error:.2g}, "
            f"{outcome.covered_count}/{outcome.bin_count} | {problem.description} | {outcome.note}",
            flush=True,
        )
    report_statistics(outcomes)


if __name__ == "__main__":
    main()
