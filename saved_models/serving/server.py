"""Starts the listeners and the polling for new versions, and drains them at the end."""

import contextlib
import logging
import math
import threading
import time
from collections.abc import Callable

from jax2tf._base.errors import Error

from .config import read_models
from .models import NoVersionError
from .options import ServerOptions
from .rest.listener import RestListener
from .rpc.listener import GrpcListener
from .service import Service

_log = logging.getLogger(__name__)

_WAIT_STEP_SECONDS = 0.02


class Server(contextlib.AbstractContextManager["Server"]):
    """Serves from its creation, when every model has a version loaded, until `close`.

    Args:
      options: the flags.
      gives_up: asked while a base path has no version yet. If it is true, no port opens.

    Attributes:
      port, rest_api_port: the ports in use, or 0 for one that is off.

    Raises:
      ConfigError: a configuration file cannot be used, or a port is taken.
      ModelError: a version cannot be loaded, or fails its warm-up.

    Example:
      with Server(ServerOptions(model_base_path="models/classifier", port=ANY_PORT)) as server:
          channel = grpc.insecure_channel(f"127.0.0.1:{server.port}")
    """

    def __init__(self, options: ServerOptions, gives_up: Callable[[], bool] = bool) -> None:
        self._options = options
        service = Service(options)
        self._models = service.models
        self._stopping = threading.Event()
        self.port = self.rest_api_port = 0
        # These read their files now, so that a mistake in one shows before any model loads.
        rest, rpc = RestListener(service), GrpcListener(service)
        with contextlib.ExitStack() as stack:
            stack.callback(self._models.update, [])
            for error in self._models.update(read_models(options)):
                if not isinstance(error, NoVersionError):
                    raise error
                if options.file_system_poll_wait_seconds <= 0:
                    raise error
            poller = threading.Thread(target=self._poll, daemon=True)
            poller.start()
            stack.callback(poller.join)
            stack.callback(self._stopping.set)
            if self._wait_for_versions(gives_up):
                if options.rest_api_port:
                    self.rest_api_port = stack.enter_context(rest.listening())
                if options.has_grpc:
                    self.port = stack.enter_context(rpc.listening())
                    stack.callback(rest.stop)  # so that REST drains while gRPC does
            self._stack = stack.pop_all()

    def close(self) -> None:
        """Stops taking requests, and returns when those already taken are answered."""
        self._stopping.set()
        self._stack.close()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _wait_for_versions(self, gives_up: Callable[[], bool]) -> bool:
        if missing := self._models.unavailable():
            _log.warning("Waiting for a version of %s", ", ".join(missing))
        while self._models.unavailable():
            if gives_up():
                return False
            time.sleep(_WAIT_STEP_SECONDS)
        return True

    def _poll(self) -> None:
        options = self._options
        disk_wait = _or_never(options.file_system_poll_wait_seconds)
        config_wait = math.inf
        if options.model_config_file:
            config_wait = _or_never(options.model_config_file_poll_wait_seconds)
        wait = min(disk_wait, config_wait, threading.TIMEOUT_MAX)
        next_read = time.monotonic() + config_wait
        config_errors: list[Error] = []
        logged: set[str] = set()
        while not self._stopping.wait(wait):
            errors = []
            if time.monotonic() >= next_read:
                next_read = time.monotonic() + config_wait
                try:
                    config_errors = []
                    if (configs := read_models(options)) != self._models.configs:
                        errors = self._models.update(configs)
                except Error as error:
                    config_errors = [error]
            if disk_wait < math.inf:
                errors += self._models.update()
            messages = set(map(str, [*config_errors, *errors]))
            for message in messages - logged:
                _log.error("%s", message)
            logged = messages


def _or_never(seconds: float) -> float:
    return seconds if seconds > 0 else math.inf
