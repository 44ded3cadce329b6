"""The gRPC port and socket, with TLS, health checks and reflection."""

import contextlib
import logging
import re
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ..config import read_tls
from ..options import DRAIN_SECONDS, KEEP_ALIVE_SECONDS, ConfigError, ServerOptions
from ..service import Service
from . import api
from .reader import Reader
from .threads import Threads

_log = logging.getLogger(__name__)

# So that a full queue of predictions leaves room for status and health checks.
_OTHER_CALLS = 128
_PATROL_SECONDS = 0.1


class GrpcListener:
    def __init__(self, service: Service) -> None:
        self._service, self._options = service, service.options
        self._arguments = _channel_arguments(self._options)
        self._credentials = None
        if self._options.ssl_config_file:
            tls = read_tls(self._options.ssl_config_file)
            self._credentials = grpc.ssl_server_credentials(
                [(tls.server_key.encode(), tls.server_cert.encode())],
                tls.custom_ca.encode() or None,
                require_client_auth=tls.client_verify,
            )

    @contextlib.contextmanager
    def listening(self) -> Iterator[int]:
        """Gives the port, or 0 if there is only a socket, and drains at the end."""
        options = self._options
        reader = Reader(options.client_timeout_in_ms / 1000)
        threads = Threads(options.grpc_max_threads or options.usual_threads)
        with threads, _patrolling(threads.relieve, reader.relieve):
            server = grpc.server(
                threads,
                api.handlers(self._service, reader),
                options=list(self._arguments.items()),
                maximum_concurrent_rpcs=options.max_queued_requests + _OTHER_CALLS,
            )
            checks = self._add_standard_services(server)
            port = self._bind(server)
            server.start()
            try:
                yield port
            finally:
                checks.enter_graceful_shutdown()
                server.stop(DRAIN_SECONDS).wait()

    def _add_standard_services(self, server: grpc.Server) -> health.HealthServicer:
        checks = health.HealthServicer()
        names = [*api.SERVICES, reflection.SERVICE_NAME]
        if self._options.enable_grpc_healthcheck_service:
            # TF Serving knows its services by their short names.
            for name in ("", *api.SERVICES, *(name.rpartition(".")[2] for name in api.SERVICES)):
                checks.set(name, health_pb2.HealthCheckResponse.SERVING)
            health_pb2_grpc.add_HealthServicer_to_server(checks, server)
            names.append(health.SERVICE_NAME)
        reflection.enable_server_reflection(names, server)
        return checks

    def _bind(self, server: grpc.Server) -> int:
        options, port = self._options, 0
        places = []
        if options.port:
            # gRPC does not say why it cannot listen, so a plain socket tries first.
            options.listen("port").close()
            port = self._add(server, options.address(max(options.port, 0)), "--port")
            places.append(options.address(port))
        if path := options.grpc_socket_path:
            # gRPC reads this as a URI.
            self._add(server, "unix:" + Path(path).absolute().as_uri()[5:], "--grpc_socket_path")
            places.append(f"unix:{path}")
        _log.info("gRPC is at %s%s", " and ".join(places), " (TLS)" if self._credentials else "")
        return port

    def _add(self, server: grpc.Server, address: str, flag: str) -> int:
        try:
            if self._credentials:
                return server.add_secure_port(address, self._credentials)
            return server.add_insecure_port(address)
        except RuntimeError:
            advice = f"Check {flag}"
            if self._credentials:
                advice += (
                    f", and that {self._options.ssl_config_file} holds a key and its certificate "
                    "as PEM text"
                )
            raise ConfigError(f"gRPC cannot listen on {address}. {advice}.") from None


@contextlib.contextmanager
def _patrolling(*checks: Callable[[], None]) -> Iterator[None]:
    done = threading.Event()

    def patrol() -> None:
        while not done.wait(_PATROL_SECONDS):
            for check in checks:
                check()

    thread = threading.Thread(target=patrol, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def _channel_arguments(options: ServerOptions) -> dict[str, int | str]:
    arguments: dict[str, int | str] = {
        "grpc.max_receive_message_length": options.max_request_bytes,
        "grpc.so_reuseport": 0,
        # Otherwise gRPC widens its window, and buffers megabytes for each queued call.
        "grpc.http2.bdp_probe": 0,
        "grpc.server_handshake_timeout_ms": options.client_timeout_in_ms,
        "grpc.max_connection_idle_ms": KEEP_ALIVE_SECONDS * 1000,
    }
    for entry in filter(None, options.grpc_channel_arguments.split(",")):
        if not (match := re.fullmatch(r"([^=\s]+)=(.*)", entry)):
            raise ConfigError(f"--grpc_channel_arguments has {entry!r}, which is not NAME=VALUE.")
        name, value = match.groups()
        is_number = re.fullmatch(r"\s*[-+]?[0-9]{1,10}\s*", value) and abs(int(value)) < 2**31
        arguments[name] = int(value) if is_number else value
    return arguments
