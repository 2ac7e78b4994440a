"""The live page and the report in headless Chromium."""

from contextlib import closing

import pytest
import tomli_w
from browser import launch_chromium, wait_for_page_url
from harness import NO_ERROR_STOP, ProcessManager

import raysample

pytestmark = pytest.mark.system
UNSAFE_NAME = "=<img src=x onerror=\"alert('a')\">$^$"


def assert_page_renders(tab, origin, min_plot_count):
    fractions = tab.measure_coloured_fractions()
    assert len(fractions) >= min_plot_count and min(fractions) > 0.001
    assert tab.error_messages == []
    assert [url for url in tab.requested_urls if not url.startswith((origin, "data:"))] == []
    assert tab.page.inner_text("h1").endswith(UNSAFE_NAME) and UNSAFE_NAME in tab.page.title()


def test_live_page_updates_until_run_stops_and_report_renders(tmp_path, example):
    config = example("mueller")
    config["cv"][UNSAFE_NAME] = config["cv"].pop("y")
    (tmp_path / "config.toml").write_text(tomli_w.dumps(config | {"observables": {UNSAFE_NAME: "x"}}))
    with closing(ProcessManager(tmp_path)) as processes, launch_chromium() as open_tab:
        options = "--out", tmp_path / UNSAFE_NAME, "--local", "--actors=1", "--metrics-port=0", "--set", NO_ERROR_STOP
        driver = processes.start_raysample("run", tmp_path / "config.toml", *options)
        url = wait_for_page_url(driver)
        tab = open_tab(url)
        tab.page.wait_for_selector("img", timeout=90_000)
        steps, plot = tab.page.inner_text("dd"), tab.page.get_attribute("img", "src")
        tab.page.wait_for_function("steps => document.querySelector('dd').innerText != steps", arg=steps)
        assert tab.page.inner_text(".verdict h2") == "Still running"
        assert tab.page.locator("#actors tr").count() == 2
        run = raysample.open_run(tmp_path / UNSAFE_NAME)
        run.stop()
        tab.page.wait_for_selector("text=stopped on request")
        driver.assert_exit_status(0)
        tab.page.wait_for_timeout(2500)  # further polling would log a connection error to the console
        assert tab.page.get_attribute("img", "src") != plot
        assert_page_renders(tab, url, 4)

        run.report(tmp_path / "report.html")
        report = open_tab((tmp_path / "report.html").as_uri())
        assert_page_renders(report, (tmp_path / "report.html").as_uri(), 8)
        assert report.page.inner_text("td") == UNSAFE_NAME
