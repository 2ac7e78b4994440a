"""The overhead of monitoring a run: a scrape every 5 s, and the live page in Chromium on the same cores.

It needs chromium and an idle machine. The runs are on Ray, or with --local on threads.
"""

import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from urllib.request import urlopen

import numpy as np
import psutil
from measure import ROOT, report_metric

import raysample
from raysample.service.hosts.base import count_local_cpus

sys.path.append(str(ROOT / "tests"))
from browser import launch_chromium
from harness import wait_until

LOCAL = "--local" in sys.argv
SAMPLING_SECONDS, SCRAPE_SECONDS = 17, 5


def measure_browser_cpu_seconds():
    seconds = 0.0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            seconds += sum(child.cpu_times()[:2]) if "chrom" in child.name() else 0
    return seconds


def fetch_url(url):
    with suppress(OSError), urlopen(url) as reply:
        return reply.read()


def measure_run(open_tab, is_monitored):
    """Return the steps per second, and the fractions of all cores that the driver and the browser used."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    readings, url = [], f"http://127.0.0.1:{port}/"

    def record_cpu_time(status):
        seconds = status["sampling_seconds"]
        if status["steps"] and (not readings or (len(readings) == 1 and seconds > SAMPLING_SECONDS - 1)):
            readings.append(
                [seconds, time.process_time() - LOCAL * status["cpu_seconds"], measure_browser_cpu_seconds()]
            )

    options = {
        "overrides": [f"stop={{seconds={SAMPLING_SECONDS}}}"],
        "local": LOCAL,
        "metrics_port": port if is_monitored else None,
    }
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor() as executor:
        future = executor.submit(
            raysample.run, ROOT / "configs/mueller.toml", Path(directory, "r"), observer=record_cpu_time, **options
        )
        if is_monitored:
            wait_until(lambda: fetch_url(f"{url}metrics"))
            tab = open_tab(url)
            while not wait([future], SCRAPE_SECONDS).done:
                fetch_url(f"{url}metrics")
            assert len(tab.measure_coloured_fractions()) == 4 and len(tab.requested_urls) > SAMPLING_SECONDS / 3, (
                "the live page did not update during the run"
            )
            tab.page.close()
        status = future.result().status()
    seconds, *cpu_seconds = np.subtract(readings[1], readings[0])
    return status["steps"] / status["sampling_seconds"], *(np.array(cpu_seconds) / seconds / count_local_cpus())


def main():
    with launch_chromium() as open_tab:  # in this order, a linear drift in CPU speed cancels
        baseline, monitored, monitored_repeat, baseline_repeat = (
            measure_run(open_tab, flag) for flag in (False, True, True, False)
        )
    baseline_mean, monitored_mean = np.mean([baseline, baseline_repeat], 0), np.mean([monitored, monitored_repeat], 0)
    report_metric(f"mueller {'on threads' if LOCAL else 'on Ray'}, unmonitored, steps/s", baseline_mean[0])
    report_metric(
        "  the difference between two such runs, %", 100 * abs(baseline[0] - baseline_repeat[0]) / baseline_mean[0]
    )
    report_metric("  slower when monitored, %", 100 * (1 - monitored_mean[0] / baseline_mean[0]), maximum=2)
    report_metric("  more CPU time in the driver, % of all cores", 100 * (monitored_mean[1] - baseline_mean[1]))
    report_metric("  more CPU time in the browser, % of all cores", 100 * (monitored_mean[2] - baseline_mean[2]))


if __name__ == "__main__":
    main()
