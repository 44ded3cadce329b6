"""Starts the listeners and the polling for new versions, and drains them at the end."""

import contextlib
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import grpc
import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from jax2tf._base.errors import Error

from . import rpc
from .config import ModelConfig, read_models
from .options import ANY_PORT, ConfigError, ServerOptions
from .rest import RestApi
from .service import Service

_log = logging.getLogger(__name__)

_DRAIN_SECONDS = 30
_MAX_HEADER_BYTES = 1 << 16
# Longer than load balancers keep an idle connection, or they would send into a closing one.
_KEEP_ALIVE_SECONDS = 650
# Each request that waits for its batch holds a thread.
_THREADS_WITH_BATCHING = 256


class Server:
    """Serves from its creation, when every model has loaded, until `close`.

    Attributes:
      port, rest_api_port: the ports in use, or 0 for one that is off.
    """

    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._service = Service(options)
        self._threads = (
            _THREADS_WITH_BATCHING if options.enable_batching else 4 * (os.cpu_count() or 1)
        )
        self._stopping = threading.Event()
        self._http: uvicorn.Server | None = None
        configs = read_models(options)
        with contextlib.ExitStack() as stack:
            stack.callback(self._service.models.update, [])
            if errors := self._service.models.update(configs):
                raise errors[0]
            stack.enter_context(self._polling(configs))
            self.rest_api_port = options.rest_api_port and stack.enter_context(self._rest())
            self.port = options.port and stack.enter_context(self._grpc())
            self._stack = stack.pop_all()

    def close(self) -> None:
        """Stops taking requests, and returns when those already taken are answered."""
        self._stopping.set()
        if self._http:
            self._http.should_exit = True
        self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _rest(self) -> Iterator[int]:
        with ThreadPoolExecutor(self._threads) as workers:
            config = uvicorn.Config(
                RestApi(self._service, workers),
                http=_HttpWithBoundedHeaders,
                interface="asgi3",
                ws="none",
                lifespan="off",
                log_config=None,
                log_level="warning",
                access_log=False,
                proxy_headers=False,
                server_header=False,
                timeout_keep_alive=_KEEP_ALIVE_SECONDS,
                timeout_graceful_shutdown=_DRAIN_SECONDS,
            )
            listener = self._listen("rest_api_port", self._options.rest_api_port)
            port = listener.getsockname()[1]
            self._http = http = uvicorn.Server(config)
            thread = threading.Thread(target=http.run, args=([listener],), daemon=True)
            thread.start()
            _log.info("REST is at http://%s/v1/models/", self._address(port))
            try:
                yield port
            finally:
                http.should_exit = True
                thread.join()

    @contextlib.contextmanager
    def _grpc(self) -> Iterator[int]:
        # gRPC does not say why it cannot listen, so a plain socket tries first.
        with self._listen("port", self._options.port):
            pass
        with ThreadPoolExecutor(self._threads) as workers:
            server = grpc.server(
                workers,
                rpc.handlers(self._service),
                options=[
                    ("grpc.max_receive_message_length", self._options.max_request_bytes),
                    ("grpc.so_reuseport", 0),
                    # Otherwise gRPC widens its window, and buffers megabytes for each queued call.
                    ("grpc.http2.bdp_probe", 0),
                ],
                maximum_concurrent_rpcs=self._options.max_queued_requests,
            )
            port = server.add_insecure_port(self._address(max(self._options.port, 0)))
            server.start()
            _log.info("gRPC is at %s", self._address(port))
            try:
                yield port
            finally:
                server.stop(_DRAIN_SECONDS).wait()

    def _listen(self, flag: str, port: int) -> socket.socket:
        host = self._options.host
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            return socket.create_server((host, 0 if port == ANY_PORT else port), family=family)
        except OSError as error:
            raise ConfigError(
                f"cannot listen on --host={host} --{flag}={port}: {error.strerror}."
            ) from None

    def _address(self, port: int) -> str:
        host = self._options.host
        return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"

    @contextlib.contextmanager
    def _polling(self, configs: list[ModelConfig]) -> Iterator[None]:
        thread = threading.Thread(target=self._poll, args=(configs,), daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopping.set()
            thread.join()

    def _poll(self, configs: list[ModelConfig]) -> None:
        disk_wait = self._options.file_system_poll_wait_seconds or math.inf
        config_wait = self._options.model_config_file_poll_wait_seconds or math.inf
        wait = min(disk_wait, config_wait, threading.TIMEOUT_MAX)
        next_read = time.monotonic() + config_wait
        config_errors: list[Error] = []
        logged: set[str] = set()
        while not self._stopping.wait(wait):
            previous = configs
            if time.monotonic() >= next_read:
                next_read = time.monotonic() + config_wait
                try:
                    configs, config_errors = read_models(self._options), []
                except Error as error:
                    config_errors = [error]
            errors = list(config_errors)
            if disk_wait < math.inf or configs != previous:
                errors += self._service.models.update(configs)
            messages = set(map(str, errors))
            for message in messages - logged:
                _log.error("%s", message)
            logged = messages


class _HttpWithBoundedHeaders(HttpToolsProtocol):
    """uvicorn's fast parser would buffer a URL or headers of any length."""

    _bytes_since_body = 0

    def data_received(self, data: bytes | memoryview) -> None:
        self._bytes_since_body += len(data)
        super().data_received(data)
        if self._bytes_since_body > _MAX_HEADER_BYTES:
            self.send_400_response(f"The URL and headers are over {_MAX_HEADER_BYTES} bytes.")

    def on_body(self, body: bytes) -> None:
        self._bytes_since_body = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._bytes_since_body = 0
        super().on_message_complete()
