"""The HTTP server of the review page, bound to the loopback interface."""

import html
import secrets
import socket
import webbrowser
from pathlib import Path
from threading import Thread
from typing import Self

import uvicorn

from easylens.errors import InputError
from easylens_review.app import create_app
from easylens_review.directory import write_private_text
from easylens_review.exporting import Exporter
from easylens_review.priors import PriorScans
from easylens_review.session import ReviewSession

HOST = "127.0.0.1"


class ReviewServer:
    """Listens from construction, so `url` is valid before `run` is called. Port 0 selects a free port."""

    def __init__(self, port: int = 0) -> None:
        try:
            self._socket = socket.create_server((HOST, port))
        except OSError as error:
            raise InputError(f"Port {port} can't be used: {error.strerror}. Pass another --port.") from None
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._token = secrets.token_urlsafe(24)
        self.url = f"http://{HOST}:{self._socket.getsockname()[1]}/{self._token}/"
        self._server: uvicorn.Server | None = None

    def open_browser(self, directory: Path) -> None:
        """Open `url` through a private redirect file, since other users can read a browser's command line."""
        redirect_path = directory / "open.html"
        redirect_path.touch(0o600)
        redirect_page = f'<!doctype html><meta http-equiv="refresh" content="0; url={html.escape(self.url)}">\n'
        write_private_text(redirect_path, redirect_page)
        Thread(target=webbrowser.open, args=(redirect_path.as_uri(),), daemon=True).start()

    def run(self, session: ReviewSession, exporter: Exporter | None = None, priors: PriorScans | None = None) -> None:
        """Serve until Ctrl-C or `stop`. The access log is disabled, because every path contains the token."""
        app = create_app(session, self._token, exporter, priors)
        config = uvicorn.Config(
            app, lifespan="off", ws="none", log_level="error", access_log=False, proxy_headers=False
        )
        self._server = uvicorn.Server(config)
        self._server.run([self._socket])

    def stop(self) -> None:
        if self._server:
            self._server.should_exit = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._socket.close()
