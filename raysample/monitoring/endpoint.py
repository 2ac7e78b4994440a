"""The read-only HTTP endpoint that serves a live run's metrics and page."""

import hashlib
import ipaddress
import json
import logging
import os
import socket
import socketserver
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

from prometheus_client import CollectorRegistry, MetricsHandler

from raysample.config.settings import Config
from raysample.errors import InputError
from raysample.monitoring.live import LivePage, MonitoredRun
from raysample.monitoring.metrics import RunMetrics
from raysample.monitoring.pages import sanitize_location
from raysample.versions import get_versions

_TARGETS_VARIABLE = "RAYSAMPLE_TARGETS"
log = logging.getLogger(__name__)


class _Handler(MetricsHandler):
    server: MonitoringServer
    timeout = 10  # otherwise an idle connection would hold its thread indefinitely

    def do_GET(self) -> None:
        url, page = urlsplit(self.path), self.server.page
        if url.path == "/metrics":
            self.registry = self.server.registry
            super().do_GET()
        elif url.path == "/":
            self._send_text("text/html", page.render_page())
        elif url.path == "/update":
            update = page.render_update(parse_qs(url.query).get("shown", [""])[0])
            self._send_text("application/json", json.dumps(update))
            if update["ended"]:
                page.acknowledge_final_update()
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def _send_text(self, content_type: str, text: str) -> None:
        body = text.encode()
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", f"{content_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(body)


class MonitoringServer(socketserver.ThreadingTCPServer):
    """Binds its port on construction, so that a bind error occurs before the run writes any file.

    It does not extend HTTPServer, which resolves its own host name through DNS.
    """

    allow_reuse_address = daemon_threads = True
    request_queue_size = 64
    page: LivePage

    def __init__(self, host: str, port: int) -> None:
        if not 0 <= port < 2**16:
            raise InputError(f"--metrics-port must be from 0 to 65535, not {port}")
        self._targets_dir = os.environ.get(_TARGETS_VARIABLE)
        if self._targets_dir and not (Path(self._targets_dir).is_dir() and os.access(self._targets_dir, os.W_OK)):
            raise InputError(f"{_TARGETS_VARIABLE} is {self._targets_dir}, which is not a writable directory")
        try:
            self.address_family, *_, address = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)[0]
            super().__init__(address, _Handler)  # type: ignore[arg-type]
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", None) or error
            raise InputError(
                f"cannot serve metrics on {host}, port {port}: {reason}. "
                "Check --metrics-host, or choose another --metrics-port; 0 selects a free port"
            ) from None
        ip = ipaddress.ip_address(self.socket.getsockname()[0])
        name = socket.gethostname() if ip.is_unspecified else f"[{ip}]" if ip.version == 6 else ip
        self.address, self.registry = f"{name}:{self.server_address[1]}", CollectorRegistry()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(error := sys.exception(), OSError):  # a client may disconnect at any time
            log.warning("the live page failed, and the run continues: %r", error)

    @contextmanager
    def _register_target(self, location: str) -> Iterator[None]:
        """Write the address to a Prometheus target file. A killed driver's file remains until the run is resumed."""
        with ExitStack() as cleanup:
            if self._targets_dir:
                full_path = location if "://" in location else Path(location).resolve()
                temporary_path = Path(self._targets_dir, hashlib.sha256(os.fsencode(full_path)).hexdigest()[:16])
                temporary_path.write_text(json.dumps([{"targets": [self.address]}]))
                cleanup.callback(temporary_path.replace(temporary_path.with_suffix(".json")).unlink, missing_ok=True)
            yield

    @contextmanager
    def serve_run(self, location: str, config: Config, run: MonitoredRun) -> Iterator[None]:
        name = sanitize_location(location)
        labels = {"method": config.method.kind, "model": config.model.kind, "version": get_versions()["raysample"]}
        self.registry.register(RunMetrics(name, labels, lambda: run.status))
        self.page = LivePage(name, run)
        threading.Thread(target=self.serve_forever, args=[0.2], daemon=True).start()
        log.warning("live page at http://%s/ and metrics at http://%s/metrics", self.address, self.address)
        try:
            with self._register_target(location):
                yield
        finally:
            self.page.wait_for_final_update()
            self.shutdown()
