"""Servers in processes of their own, on free local ports."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence


@contextlib.contextmanager
def server(command: Sequence[str], environment: Mapping[str, str] | None = None) -> Iterator[int]:
    """Runs a Python module with a free port as its last argument, until the block ends."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [sys.executable, "-m", *command, str(port)]
    with subprocess.Popen(arguments, env={**os.environ, **(environment or {})}) as process:
        try:
            while not _listens(port):
                if process.poll() is not None:
                    raise RuntimeError(f"{command[0]} did not start")
                time.sleep(0.1)
            yield port
        finally:
            process.terminate()


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
