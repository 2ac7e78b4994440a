"""One GPU compared with other programs and one core, in complete runs. Targets are for an H100 with 8 or more cores.

usage: gpu.py [rates] [speedups] [seeds]

All three take under eight minutes. The peers need nvcc, and OpenMM's CUDA platform (`pip install 'openmm[cuda13]'`).
"""

import multiprocessing
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import openmm
from measure import ROOT, compute_residuals, load_reference, measure_step_rate, report_metric, run_case, score_run
from peptides import create_context, create_system
from walkers import CASES

CUDA = "run.device=cuda"
DECA_ALANINE = "../benchmarks/cases/deca_alanine"
SOLVATED_FORCE_FIELD = ["amber99sbildn.xml", "amber99_obc.xml"]  # OpenMM is fastest with its built-in OBC force
CUDAMUCA_RATE = 1.3e11  # moves per second on an H100; it is not part of this benchmark
CPU_TIMEOUT_SECONDS, GPU_TIMEOUT_SECONDS, SEEDS_TIMEOUT_SECONDS = 330, 40, 60  # the last for all seeds of one case
SPEEDUP_CASES = {
    "deca-alanine": (DECA_ALANINE,),
    "Ising 128 x 128": ("ising32", "model.shape=[128,128]"),
    "tensor ABF of 8 rotors": ("rotors8", "stop.error=0.02"),
}
STOP_ERRORS = {"ising32": 0.003, "mueller": 0.003, "ala2": 0.015}  # too small to reach during equilibration
SEED_COUNT, CONCURRENT_RUN_COUNT, MAX_ERROR_RATIO = 20, 7, 4


class Outcome(NamedTuple):
    is_converged: bool
    seconds: float  # wall time of the call, including compilation
    status: dict
    result: object


def measure_cuda_c_rate():
    """Return the step rate of plain CUDA C on the Mueller-Brown surface, tallying every 16 steps as raysample does."""
    if not shutil.which("nvcc"):
        return np.nan
    with tempfile.TemporaryDirectory() as directory:
        executable, source = Path(directory, "mueller"), ROOT / "benchmarks/peers/mueller.cu"
        subprocess.run(["nvcc", "-O3", "-arch=native", "--use_fast_math", source, "-o", executable], check=True)
        return float(subprocess.check_output(executable, text=True).split()[4])


def measure_openmm_rate(step_count=20_000):
    """Return the step rate of one unbiased trajectory of deca-alanine in implicit solvent."""
    if "CUDA" not in {
        openmm.Platform.getPlatform(index).getName() for index in range(openmm.Platform.getNumPlatforms())
    }:
        return np.nan
    system, positions = create_system((ROOT / "configs" / f"{DECA_ALANINE}.pdb").read_text(), *SOLVATED_FORCE_FIELD)
    context = create_context(system, positions, "CUDA")
    context.getIntegrator().step(1000)
    start_time = time.perf_counter()
    context.getIntegrator().step(step_count)
    context.getState(getPositions=True)
    return step_count / (time.perf_counter() - start_time)


def report_rates():
    report_metric("ising32, moves/s", ising_rate := measure_step_rate("ising32", CUDA, seconds=30), minimum=3.8e11)
    report_metric("  over cudamuca's recorded rate", ising_rate / CUDAMUCA_RATE, minimum=3)
    report_metric("mueller, steps/s", mueller_rate := measure_step_rate("mueller", CUDA, seconds=15))
    report_metric("  over hand-written CUDA's", mueller_rate / measure_cuda_c_rate(), minimum=1)
    report_metric("ala2, steps/s", measure_step_rate("ala2", CUDA, seconds=30), minimum=1e9)
    with run_case(DECA_ALANINE, CUDA, f"model.forcefield={SOLVATED_FORCE_FIELD}", "stop={seconds=10}") as run:
        status, peer_rate = run.status(), measure_openmm_rate()
    total_rate = status["steps"] / status["sampling_seconds"]
    report_metric("deca-alanine in implicit solvent, steps/s", total_rate)
    report_metric("  over OpenMM's one trajectory", total_rate / peer_rate, minimum=100)
    report_metric(
        f"  the same for each of {status['walkers']} walkers", total_rate / status["walkers"] / peer_rate, minimum=1
    )


def run_to_stop_error(timeout_seconds, case, *overrides):
    start_time = time.perf_counter()
    with run_case(case, f"stop.seconds={timeout_seconds}", *overrides) as run:
        seconds, status = time.perf_counter() - start_time, run.status()
        result = run.result().load() if status["error"] else None
        return Outcome(status["state"] == "converged", seconds, status, result)


def report_outcome(name, outcome):
    status = outcome.status
    print(
        f"{name}: {status['state']} after {outcome.seconds:.1f} s and {status['steps']:.3g} steps of "
        f"{status['walkers']} walkers; {status['round_trips']} round trips, coverage {status['coverage']:.2f}, "
        f"error {status['error'] or np.nan:.3g}. {'; '.join(status['doubts'])}",
        flush=True,
    )


def report_speedup(name, gpu_outcome, cpu_outcome):
    report_outcome(f"{name} on one core", cpu_outcome)
    speedup = cpu_outcome.seconds / gpu_outcome.seconds if gpu_outcome.is_converged else np.nan
    report_metric(f"  speedup of the GPU{', as a lower bound' * (not cpu_outcome.is_converged)}", speedup, minimum=20)
    gpu_result, cpu_result = gpu_outcome.result, cpu_outcome.result
    if gpu_outcome.is_converged and cpu_result is not None:
        column = "entropy" if "entropy" in gpu_result else "free_energy"
        differences, variances = gpu_result[column] - cpu_result[column], gpu_result.error**2 + cpu_result.error**2
        report_metric(
            "  RMS difference, in standard errors", float(np.sqrt(differences.var() / variances.mean())), maximum=3
        )


def measure_error_ratio(run, case):
    """Return the ratio of the true RMS error to the reported error. For ala2, the reference's error is added."""
    result, reported_error = run.result(), run.status()["error"]
    if case != "ala2":
        return score_run(run, case).rms_error * result.attrs.get("temperature", 1) / reported_error
    differences, _ = compute_residuals(result.free_energy, result.error, load_reference(case).free_energy, 20)
    return np.sqrt(np.mean(differences**2)) / np.hypot(reported_error, CASES[case][1])


def run_seed(case, seed, deadline):
    """Return the final walker count and the error ratio, which is NaN unless the run converged."""
    if (remaining_seconds := deadline - time.time()) <= 0:
        return 0, np.nan
    with run_case(
        case, CUDA, f"seed={seed}", f"stop.error={STOP_ERRORS[case]}", f"stop.seconds={remaining_seconds}"
    ) as run:
        status = run.status()
        return status["walkers"], measure_error_ratio(run, case) if status["state"] == "converged" else np.nan


def report_seeds(executor):
    for case, stop_error in STOP_ERRORS.items():
        deadline = time.time() + SEEDS_TIMEOUT_SECONDS
        runs = [executor.submit(run_seed, case, seed, deadline) for seed in range(1, SEED_COUNT + 1)]
        walker_counts, ratios = np.array([run.result() for run in runs]).T
        report_metric(f"{case} to {stop_error}: converged seeds", np.isfinite(ratios).sum(), minimum=SEED_COUNT)
        report_metric(
            "  that ended with production walkers on the GPU", np.sum(walker_counts > 1000), minimum=SEED_COUNT
        )
        report_metric("  true over reported error, RMS", np.sqrt(np.nanmean(ratios**2)))
        report_metric("  the largest", np.nanmax(ratios), maximum=MAX_ERROR_RATIO)


def create_executor(process_count):
    return ProcessPoolExecutor(process_count, multiprocessing.get_context("spawn"))


def main(parts):
    with create_executor(len(SPEEDUP_CASES)) as cpu_executor:
        cases, gpu_outcomes = SPEEDUP_CASES if "speedups" in parts else {}, {}
        cpu_runs = {name: cpu_executor.submit(run_to_stop_error, CPU_TIMEOUT_SECONDS, *cases[name]) for name in cases}
        if "rates" in parts:
            report_rates()
        for name, case in cases.items():
            gpu_outcomes[name] = run_to_stop_error(GPU_TIMEOUT_SECONDS, *case, CUDA)
            report_outcome(f"{name} on the GPU", gpu_outcomes[name])
        if "seeds" in parts:
            with create_executor(CONCURRENT_RUN_COUNT) as executor:
                report_seeds(executor)
        for name in cases:
            report_speedup(name, gpu_outcomes[name], cpu_runs[name].result())


if __name__ == "__main__":
    main(sys.argv[1:] or ["rates", "speedups", "seeds"])
