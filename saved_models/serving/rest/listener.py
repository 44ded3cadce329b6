"""The REST port, and the limits on each of its connections."""

import asyncio
import contextlib
import functools
import logging
import socket
import threading
from collections.abc import Iterator
from typing import Any

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from ..options import DRAIN_SECONDS, KEEP_ALIVE_SECONDS
from ..service import Service
from .api import IS_WHOLE, RestApi

_log = logging.getLogger(__name__)

_MAX_HEADER_BYTES = 1 << 16


class RestListener:
    def __init__(self, service: Service) -> None:
        self._options = service.options
        protocol: Any = functools.partial(_Connection, self._options.client_timeout_in_ms / 1000)
        config = uvicorn.Config(
            RestApi(service),
            http=protocol,
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="warning",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=DRAIN_SECONDS,
        )
        self._server = uvicorn.Server(config)

    @contextlib.contextmanager
    def listening(self) -> Iterator[int]:
        """Gives the port, and drains at the end."""
        options = self._options
        listener = options.listen("rest_api_port")
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # Or a reply would stay in memory for as long as its client does not read it.
            timeout = options.client_timeout_in_ms
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout)
        port = listener.getsockname()[1]
        thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        thread.start()
        _log.info("REST is at http://%s/v1/models/", options.address(port))
        if options.ssl_config_file:
            _log.warning("REST has no TLS and checks no client: --ssl_config_file is for gRPC")
        try:
            yield port
        finally:
            self.stop()
            thread.join()

    def stop(self) -> None:
        """Begins to drain, and returns at once."""
        self._server.should_exit = True


class _Connection(HttpToolsProtocol):
    """uvicorn's fast parser would buffer headers of any length, and wait for them for ever."""

    def __init__(self, patience: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._patience = patience
        self._bytes_since_body = 0
        self._timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._bytes_since_body += len(data)
        super().data_received(data)
        if self._bytes_since_body > _MAX_HEADER_BYTES:
            self.send_400_response(f"The URL and headers are over {_MAX_HEADER_BYTES} bytes.")
        elif self.cycle is None or self.cycle.response_complete:
            # These bytes began no request, or are the body of one that was refused.
            self._await_headers()

    def on_headers_complete(self) -> None:
        self._stop_timer()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._bytes_since_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._bytes_since_body = 0
        self.scope[IS_WHOLE] = True  # type: ignore[literal-required]
        super().on_message_complete()

    def _await_headers(self) -> None:
        if self._timer is None:
            self._timer = self.loop.call_later(self._patience, self.transport.abort)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
