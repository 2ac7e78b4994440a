"""The main job's speed, start-up, scaling and memory. It needs a C compiler and two idle cores."""

import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
from measure import ROOT, measure_c_step_rate, measure_step_rate, report_metric, score_seeds

import raysample


@contextmanager
def pin_to_one_core():
    """Threads and processes started in this context inherit the affinity, so the server and walkers use one core."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def time_command(*arguments, cold_cache=False):
    durations = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as directory:
            cache = {"RAYSAMPLE_CACHE": directory} if cold_cache else {}
            start_time = time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "raysample", *arguments],
                cwd=directory,
                env=os.environ | cache,
                capture_output=True,
                check=True,
            )
            durations.append(time.perf_counter() - start_time)
    return np.median(durations)


def measure_actor_memory(seconds=30):
    """Return the resident MB of the actor with the most CPU time, after a third of a run and at its end."""
    sizes = []

    def record_memory(status):
        actors = [child for child in psutil.Process().children(recursive=True) if child.name().startswith("ray::")]
        if status["sampling_seconds"] > seconds / 3 and status["state"] == "running":
            sizes.append(max(actors, key=lambda actor: actor.cpu_times().user).memory_info().rss / 1e6)

    with tempfile.TemporaryDirectory() as directory:
        overrides = [f"stop={{seconds={seconds}}}"]
        raysample.run(
            ROOT / "configs/mueller.toml", Path(directory, "run"), actors=2, overrides=overrides, observer=record_memory
        )
    return sizes[0], sizes[-1]


def main():
    with pin_to_one_core():
        c_rate, rate = measure_c_step_rate(), measure_step_rate("mueller")
        report_metric("mueller in scalar C, steps/s", c_rate)
        report_metric("mueller, server and walkers on one core, steps/s", rate)
        report_metric("  times scalar C", rate / c_rate, minimum=8)
        report_metric(
            "mueller after 2 s on one core, kT", score_seeds("mueller", 3, "stop={seconds=2}").rms_error, maximum=0.01
        )
    rate_pairs = np.array(
        [[measure_step_rate("mueller", seconds=20, actors=n, local=False) for n in (1, 2)] for _ in range(3)]
    )
    report_metric("mueller on Ray, one actor, steps/s", np.median(rate_pairs[:, 0]))
    report_metric(
        "  two actors, times one: the median of three", np.median(rate_pairs[:, 1] / rate_pairs[:, 0]), minimum=1.8
    )
    for case, max_error in (("duffing", 0.01), ("mueller", 0.03)):
        score = score_seeds(case, 3, actors=2, local=False)
        report_metric(f"{case} on Ray with two actors until it stops, RMS error", score.rms_error, maximum=max_error)
        report_metric("  CPU seconds", score.cpu_seconds, maximum=10)
    config_path = ROOT / "configs/mueller.toml"
    report_metric("raysample --help, s", time_command("--help"), maximum=0.3)
    report_metric("raysample check, s", time_command("check", config_path))
    report_metric("raysample run --local, warm cache, s", time_command("run", config_path, "--local"), maximum=3)
    report_metric("raysample run --local, cold cache, s", time_command("run", config_path, "--local", cold_cache=True))
    report_metric("raysample run on Ray, warm cache, s", time_command("run", config_path))
    report_metric("raysample run on Ray, cold cache, s", time_command("run", config_path, cold_cache=True))
    early_memory, late_memory = measure_actor_memory()
    report_metric("an actor after 10 s, MB", early_memory, maximum=350)
    report_metric("an actor after 30 s, MB", late_memory, maximum=350)


if __name__ == "__main__":
    main()
