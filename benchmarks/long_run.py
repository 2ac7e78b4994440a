"""Memory, storage size and step rate over an hour on Ray. Optional arguments: an example's name, and the seconds."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
from measure import ROOT, report_metric

import raysample


def main(case="rotors8", seconds="3600"):
    rows, driver = [], psutil.Process()

    def record_status(status):
        if status["state"] == "running" and status["sampling_seconds"] > float(seconds) / 360 * (len(rows) + 1):
            actors = [child for child in driver.children(recursive=True) if child.name().startswith("ray::")]
            memory_bytes = sum(process.memory_full_info().uss for process in (driver, *actors))
            stored_bytes = sum(path.stat().st_size for path in Path(directory).rglob("*.zip"))
            rows.append((status["steps"], status["cpu_seconds"], memory_bytes / 1e6, stored_bytes / 1e6))

    with tempfile.TemporaryDirectory() as directory:
        config, overrides = ROOT / "configs" / f"{case}.toml", [f"stop={{seconds={seconds}}}"]
        raysample.run(config, Path(directory, "run"), actors=1, overrides=overrides, observer=record_status)
    intervals = np.array_split(np.array(rows), 6)
    for name, compute_metric, limits in (
        ("steps per CPU second", lambda interval: np.divide(*(interval[-1] - interval[0])[:2]), {"minimum": 0.9}),
        ("driver and actors, MB", lambda interval: np.median(interval[:, 2]), {"maximum": 1.1}),
        ("checkpoints, MB", lambda interval: np.median(interval[:, 3]), {"maximum": 1.1}),
    ):
        report_metric(f"{name}, in the second sixth", compute_metric(intervals[1]))
        report_metric(
            "  in the last, as a multiple of that",
            compute_metric(intervals[-1]) / compute_metric(intervals[1]),
            **limits,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
