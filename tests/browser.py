"""Headless Chromium that resolves no host except 127.0.0.1."""

import re
import shutil
from contextlib import contextmanager

from harness import wait_until
from playwright.sync_api import sync_playwright

_ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"


class Tab:
    def __init__(self, page):
        self.page, self.error_messages, self.requested_urls = page, [], []
        page.on("console", lambda message: self.error_messages.append(message.text))
        page.on("pageerror", lambda error: self.error_messages.append(str(error)))
        page.on("dialog", lambda dialog: (self.error_messages.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: self.requested_urls.append(request.url))

    def measure_coloured_fractions(self):
        """For each plot, return the fraction of coloured pixels. Data is coloured, and axes are not."""
        return self.page.evaluate("""() => Promise.all([...document.images].map(async image => {
            await image.decode();
            const context = new OffscreenCanvas(image.naturalWidth, image.naturalHeight).getContext("2d");
            context.drawImage(image, 0, 0);
            const data = context.getImageData(0, 0, image.naturalWidth, image.naturalHeight).data;
            let coloured = 0;
            for (let i = 0; i < data.length; i += 4) coloured += Math.abs(data[i] - data[i + 2]) > 30;
            return 4 * coloured / data.length;
        }))""")


@contextmanager
def launch_chromium():
    """Yield a function that opens a URL in a new tab."""
    executable = shutil.which("chromium")
    assert executable, "chromium is not on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable, args=[_ONLY_LOOPBACK, "--disable-gpu"])

        def open_tab(url):
            tab = Tab(browser.new_page(viewport={"width": 1100, "height": 800}))
            tab.page.goto(url)
            return tab

        yield open_tab


def wait_for_page_url(process):
    """Return the URL of the live page once `process` has logged it."""

    def match_url():
        assert process.popen.poll() is None, process.output
        return re.search(r"live page at (\S+)", process.output)

    return wait_until(match_url)[1]
