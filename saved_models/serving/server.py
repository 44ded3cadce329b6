"""Starts the listeners and the polling for new versions, and drains them at the end."""

import contextlib
import logging
import math
import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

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


class Server(contextlib.AbstractContextManager["Server"]):
    """Serves from its creation, when every model has loaded, until `close`.

    Attributes:
      port, rest_api_port: the ports in use, or 0 for one that is off.

    Raises:
      ConfigError: a configuration file cannot be used, or a port is taken.
      ModelError: a version cannot be loaded, or fails its warm-up.

    Example:
      with Server(ServerOptions(model_base_path="models/classifier", port=ANY_PORT)) as server:
          channel = grpc.insecure_channel(f"127.0.0.1:{server.port}")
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
            self._start_thread(stack, lambda: self._poll(configs))
            self.rest_api_port = self._start_rest(stack) if options.rest_api_port else 0
            self.port = self._start_grpc(stack) if options.port else 0
            stack.callback(self._stop_threads)  # so that REST drains while gRPC does
            self._stack = stack.pop_all()

    def close(self) -> None:
        """Stops taking requests, and returns when those already taken are answered."""
        self._stack.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _start_thread(self, stack: contextlib.ExitStack, run: Callable[[], None]) -> None:
        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(self._stop_threads)

    def _stop_threads(self) -> None:
        self._stopping.set()
        if self._http:
            self._http.should_exit = True

    def _start_rest(self, stack: contextlib.ExitStack) -> int:
        config = uvicorn.Config(
            RestApi(self._service, stack.enter_context(ThreadPoolExecutor(self._threads))),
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
        self._start_thread(stack, lambda: http.run([listener]))
        _log.info("REST is at http://%s/v1/models/", self._address(port))
        return port

    def _start_grpc(self, stack: contextlib.ExitStack) -> int:
        # gRPC does not say why it cannot listen, so a plain socket tries first.
        self._listen("port", self._options.port).close()
        server = grpc.server(
            stack.enter_context(ThreadPoolExecutor(self._threads)),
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
        stack.callback(lambda: server.stop(_DRAIN_SECONDS).wait())
        _log.info("gRPC is at %s", self._address(port))
        return port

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
