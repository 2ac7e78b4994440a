"""Screenshots of the live page and the report of each example, or of those named. It needs chromium.

uv run python docs/figures/screenshots.py DIRECTORY [EXAMPLE]...
"""

import os
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import raysample
from raysample.examples import list_examples

ROOT = Path(__file__).resolve().parent.parent.parent
sys.path.append(str(ROOT / "tests"))
from browser import launch_chromium, wait_for_page_url  # noqa: E402
from harness import RAYSAMPLE_COMMAND, Process, format_overrides  # noqa: E402

SECONDS = 8
SLOWED = {"hebbian": ["method.trials=20000"], "recall": ["method.trials=1e6"]}  # or they end before the page opens


def main(output_directory, names):
    output_directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as undo, launch_chromium() as visit:
        os.chdir(scratch)
        for name in names:
            options = "--local", "--actors=1", "--metrics-port=0", f"--set=stop={{seconds={SECONDS}}}"
            options += tuple(format_overrides(*SLOWED.get(name, ())))
            driver = Process(
                [*RAYSAMPLE_COMMAND, "run", ROOT / "configs" / f"{name}.toml", *options], Path(f"{name}.log")
            )
            undo.callback(driver.kill_processes)
            live = visit(wait_for_page_url(driver))
            live.page.wait_for_selector("img", timeout=120_000)
            live.page.screenshot(path=output_directory / f"{name}-live.png", full_page=True)
            driver.assert_exit_status(0)
            live.page.screenshot(path=output_directory / f"{name}-end.png", full_page=True)
            raysample.open_run(f"runs/{name}").report(output_directory / f"{name}.html")
            report = visit((output_directory / f"{name}.html").as_uri())
            report.page.screenshot(path=output_directory / f"{name}-report.png", full_page=True)
            live.page.close()
            print(name, *live.error_messages, *report.error_messages, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve(), sys.argv[2:] or list(list_examples()))
