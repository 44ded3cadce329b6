"""The threads that take gRPC's calls: a few while calls are short, and more when they are not."""

import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any

type _Job = tuple[Future, Callable[[], Any]]


class Threads(Executor):
    """No call waits for others for more than two calls of `relieve`.

    A thread for every call would give that too, but switching between them slows short calls.
    """

    def __init__(self, usual: int) -> None:
        self._usual = usual
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        # The usual threads, each with the number of the job that it runs, or None if it is idle.
        self._workers: dict[threading.Thread, int | None] = {}
        self._submitted = self._started = self._running = 0
        self._submitted_before = self._started_before = 0

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future:
        future: Future = Future()
        with self._lock:
            self._submitted += 1
            self._jobs.put((future, lambda: fn(*args, **kwargs)))
            self._add_worker_if_needed()
        return future

    def relieve(self) -> None:
        """Gives each call that was already running or waiting last time a thread to itself."""
        with self._lock:
            for thread, number in list(self._workers.items()):
                if number is not None and number <= self._started_before:
                    del self._workers[thread]
                    self._running -= 1
            with contextlib.suppress(queue.Empty):
                while self._started < self._submitted_before and (job := self._jobs.get_nowait()):
                    self._started += 1
                    threading.Thread(target=_run, args=job).start()
            for _ in range(self._usual):
                self._add_worker_if_needed()
            self._submitted_before, self._started_before = self._submitted, self._started

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Never waits, since gRPC has by now ended the calls of any thread that still runs."""
        for _ in range(self._usual):
            self._jobs.put(None)

    def _add_worker_if_needed(self) -> None:
        calls = self._submitted - self._started + self._running
        if len(self._workers) < min(calls, self._usual):
            # An idle one must not keep a process alive that never closed its server.
            thread = threading.Thread(target=self._work, daemon=True)
            thread.start()
            self._workers[thread] = None

    def _work(self) -> None:
        thread = threading.current_thread()
        while job := self._jobs.get():
            with self._lock:
                self._started += 1
                self._running += 1
                self._workers[thread] = self._started
            _run(*job)
            del job
            with self._lock:
                if thread not in self._workers:
                    return
                self._running -= 1
                self._workers[thread] = None


def _run(future: Future, call: Callable[[], Any]) -> None:
    try:
        future.set_result(call())
    except Exception as error:
        future.set_exception(error)
