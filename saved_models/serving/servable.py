"""One version of a model: loaded, warmed up, and ready for requests."""

import dataclasses
import queue
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jax2tf._base.errors import ModelError

from ..runtime.batching import Batching
from ..runtime.served import with_lite
from ..runtime.session import SessionEngine
from ..store.folder import check_folder
from ..store.records import BATCHING_FILE
from ..store.requirements import needs_xla
from .config import read_batching, read_session_config
from .endpoint import Endpoints
from .options import ServerOptions
from .warmup import warm_up


class Loader:
    """Loads versions as the flags, and the files that they name, ask."""

    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._tags = options.saved_model_tags.split(",")
        self._session_config = read_session_config(options)
        self._batching = Batching() if options.enable_batching else None
        if options.batching_parameters_file:
            self._batching = read_batching(options.batching_parameters_file)

    def load(self, path: Path) -> Servable:
        options, batching = self._options, self._batching_of(path)
        if not (options.xla_cpu_compilation_enabled or options.xla_gpu_compilation_enabled):
            self._refuse_xla(path)
        session = SessionEngine(
            path,
            self._session_config,
            batching,
            tags=self._tags,
            trust_unmarked=options.batch_without_proof,
        )
        servable = Servable(path, session, options)
        # TensorFlow answers what LiteRT cannot, so it is warmed up for every shape first.
        if options.enable_model_warmup:
            warm_up(path, servable.endpoints, batching, options.num_request_iterations_for_warmup)
        if options.enable_litert:
            engine = with_lite(session, path, options.op_threads[0])
            for endpoint in servable.endpoints.values():
                endpoint.engine = engine
        return servable

    def _batching_of(self, path: Path) -> Batching | None:
        if not (self._batching and self._options.enable_per_model_batching_parameters):
            return self._batching
        if not (path / BATCHING_FILE).exists():
            return None
        own = read_batching(path / BATCHING_FILE)
        return dataclasses.replace(own, num_batch_threads=self._batching.num_batch_threads)

    def _refuse_xla(self, path: Path) -> None:
        for graph in check_folder(path).meta_graphs:
            if set(graph.meta_info_def.tags) == set(self._tags) and needs_xla(graph.graph_def):
                raise ModelError(f"'{path}' needs XLA, but --xla_cpu_compilation_enabled is false.")


class Servable:
    """A version's signatures and threads. It shares none, so it can stall only its own requests.

    Attributes:
      rest_workers: the threads that run its REST requests.
      grpc_turns: a gRPC request comes with a thread, and holds one of these while it runs.
    """

    def __init__(self, path: Path, session: SessionEngine, options: ServerOptions) -> None:
        self.path, self.definitions = path, session.definitions
        self.endpoints = Endpoints.of(
            {name: self.definitions[name] for name in session.callable_names},
            session,
            options.enable_signature_method_name_check,
        )
        self.rest_workers = ThreadPoolExecutor(
            options.rest_api_num_threads or options.usual_threads
        )
        self.grpc_turns = turns(options.grpc_max_threads or options.usual_threads)


def turns(count: int) -> queue.SimpleQueue[None]:
    """A semaphore, at a tenth of the cost of Python's."""
    tokens: queue.SimpleQueue[None] = queue.SimpleQueue()
    for _ in range(count):
        tokens.put(None)
    return tokens
