"""Parses an HTML page without a browser."""

import base64
from html.parser import HTMLParser
from xml.etree import ElementTree

UNSAFE_NAME = '=<img src=x onerror="alert(1)">[red]$x^$'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.text, self.sources = "", []
        self.feed(html)

    def handle_data(self, data):
        self.text += data

    def handle_starttag(self, tag, attributes):
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def extract_plot_labels(self):
        """Return the text strings of the embedded SVG plots."""
        plots = (base64.b64decode(source.partition(",")[2]) for source in self.sources if "svg" in source)
        return {text for plot in plots for text in ElementTree.fromstring(plot).itertext()}
