"""Servers in processes of their own, on free local ports."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence


class Servers(contextlib.ExitStack):
    """Processes that start side by side, and run until the block ends."""

    def __init__(self) -> None:
        super().__init__()
        self._given: set[int] = set()
        self._processes: dict[int, subprocess.Popen] = {}

    def free_port(self) -> int:
        """A port that no other of these servers is about to take."""
        while True:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
            if port not in self._given:
                self._given.add(port)
                return port

    def start(self, command: Sequence[str], environment: Mapping[str, str] | None = None) -> int:
        """Runs a Python module with a free port as its last argument, and returns that port."""
        port = self.free_port()
        arguments = [sys.executable, "-m", *command, str(port)]
        process = subprocess.Popen(arguments, env={**os.environ, **(environment or {})})
        self._processes[port] = self.enter_context(process)
        self.callback(process.terminate)
        return port

    def wait_until_ready(self) -> None:
        for port, process in self._processes.items():
            while not _listens(port):
                if process.poll() is not None:
                    raise RuntimeError(f"{process.args} did not start")
                time.sleep(0.1)


@contextlib.contextmanager
def server(command: Sequence[str]) -> Iterator[int]:
    """The port of one server, once it is ready."""
    with Servers() as servers:
        port = servers.start(command)
        servers.wait_until_ready()
        yield port


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
