"""Tensor ABF on chains of rotors: time to convergence, and message sizes against the number of CVs.

Arguments select cases. The environment variable SEEDS sets the number of runs per case.
"""

import os
import re
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Thread

import numpy as np
import psutil
from measure import compute_residuals, report_metric
from rotors import Rotors

import raysample
from raysample.service.server.bias_server import BiasServer

# The model, its method settings, the maximum CPU seconds, and the maximum error of the full surface.
CASES = {
    "4": (Rotors.create_chain(4), {}, 20, 0.3),
    "8": (Rotors.create_chain(8), {}, 20, 0.3),
    "16": (Rotors.create_chain(16), {}, 60, 0.3),
    "32": (Rotors.create_chain(32), {}, 240, 0.5),
    "cold": (Rotors.create_chain(16, kT=0.5), {}, 120, 0.5),
    "ridges": (Rotors.create_high_rank_chain(8), {}, 60, 0.3),
    "capped": (Rotors.create_chain(16), {"max_rank": 3}, 60, None),
    "cold-capped": (Rotors.create_chain(16, kT=0.5), {"max_rank": 3}, 120, None),
}


def count_megabytes(arrays):
    return sum(array.nbytes for array in arrays) / 1e6


def run_seed(case, seed):
    """Run one seed; it patches BiasServer, so it needs its own process. Odd seeds keep the CVs in chain order."""
    (model, method, seconds, _), rng, sizes = CASES[case], np.random.default_rng(seed), {"tally": [], "bias": []}
    order = np.arange(model.angle_count) if seed % 2 else rng.permutation(model.angle_count)
    submit_tally = BiasServer.submit_tally

    def submit_and_record_sizes(server, tally, version):
        reply = submit_tally(server, tally, version)
        sizes["tally"].append(count_megabytes([tally.samples.rows, *tally.samples.accumulators.values()]))
        sizes["bias"].append(count_megabytes((reply.bias or {}).values()))
        return reply

    def stop_before_budget(status):
        if status["cpu_seconds"] > 0.95 * seconds and stop_thread.ident is None:
            stop_thread.start()

    stop_thread = Thread(target=lambda: raysample.open_run(location).stop())  # stop() blocks on the observer's thread

    BiasServer.submit_tally = submit_and_record_sizes
    with tempfile.TemporaryDirectory() as directory:
        config, location = (
            model.create_config([model.names[i] for i in order], **method) | {"seed": seed},
            Path(directory, "run"),
        )
        run = raysample.run(config, location, local=True, actors=1, observer=stop_before_budget)

        def compute_scaled_residuals(*angles):
            actual = run.free_energy([f"t{angle}" for angle in angles])
            return (
                np.array(
                    compute_residuals(
                        actual.free_energy, actual.error, model.compute_free_energy(*angles), 6 * model.kT
                    )
                )
                / model.kT
            )

        points, table = rng.uniform(0, 2 * np.pi, (2000, model.angle_count)), run.cvs().to_dataframe()
        actual_pairs = {frozenset(pair) for pair in table[table.partner != ""][["cv", "partner"]].values}
        expected_pairs = {
            frozenset((f"t{a}", f"t{b}")) for angles in model.terms for a in angles for b in angles if a != b
        }
        return run.status() | {
            "profiles": np.hstack([compute_scaled_residuals(angle) for angle in range(1, model.angle_count + 1)]),
            "pair": compute_scaled_residuals(2, 4),
            "surface": np.std(run.free_energy_at(points[:, order]) - model.evaluate_surface(points)) / model.kT,
            "wrong couplings": len(actual_pairs ^ expected_pairs),
            "rank": float(run.history()["rank"][-1]),
            **{name: max(values) for name, values in sizes.items()},
        }


def report_runs(case, runs):
    _, method, max_seconds, max_surface_error = CASES[case]
    print(f"{case}: {', '.join(run['state'] for run in runs)}. The worst of each:")

    def get_max(name):
        return max(run[name] for run in runs)

    report_metric("  CPU seconds of sampling and fitting", get_max("cpu_seconds"), maximum=max_seconds)
    for name in ("profiles", "pair"):
        errors = [np.sqrt(np.mean(run[name][0] ** 2)) for run in runs]
        residuals, reported_errors = np.hstack([run[name] for run in runs])
        if case == "cold-capped":
            is_wrong = [run["state"] == "converged" and error > 0.1 for run, error in zip(runs, errors, strict=True)]
            report_metric(
                f"  {name}: runs converged and wrong, with errors up to {max(errors):.2f} kT", sum(is_wrong), None, 0.5
            )
        else:
            report_metric(f"  {name}: RMS error, kT", max(errors), maximum=0.1)
            report_metric(
                f"  {name}: fraction within two errors, pooled", np.mean(abs(residuals) <= 2 * reported_errors), 0.88
            )
    if not method:
        report_metric("  surface at random points: RMS error, kT", get_max("surface"), maximum=max_surface_error)
        report_metric("  missing or spurious couplings", get_max("wrong couplings"), maximum=0.5)
    report_metric("  rank", get_max("rank"))
    report_metric("  tally, MB", get_max("tally"))
    report_metric("  bias, MB", get_max("bias"), maximum=1)


def measure_server_memory(seconds=90):
    """Return the peak resident MB of rotors32's server on Ray: the only actor that does not load LLVM."""
    peaks = []

    def record_peak_memory(status):
        for actor in psutil.Process().children(recursive=True) if status["steps"] else ():
            with suppress(psutil.Error, OSError):
                if (
                    actor.name().startswith("ray::ActorWrapper")
                    and "llvmlite" not in Path(f"/proc/{actor.pid}/maps").read_text()
                ):
                    peaks.append(int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{actor.pid}/status").read_text())[0]))

    with tempfile.TemporaryDirectory() as directory:
        config = Rotors.create_chain(32).create_config() | {"stop": {"seconds": seconds}}
        raysample.run(config, Path(directory, "run"), actors=1, observer=record_peak_memory)
    return max(peaks) / 1e3


if __name__ == "__main__":
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as executor:
        for case in sys.argv[1:] or [*CASES, "server"]:
            if case == "server":
                report_metric("peak server memory with 32 CVs, MB", measure_server_memory(), maximum=1000)
            else:
                seeds = range(1, 1 + int(os.environ.get("SEEDS", 2)))
                report_runs(case, [executor.submit(run_seed, case, seed).result() for seed in seeds])
