"""A model as the server runs it: LiteRT for the shapes at which it won, else TensorFlow."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import tensorflow as tf

from jax2tf._base.errors import ModelError
from jax2tf._base.types import NamedArrays

from ..store.engines import LITE_FILE, Choice, lite_digest, shape_key
from ..store.folder import brief
from ..store.metadata import read_metadata
from .engine import Engine, EngineError
from .lite_pool import Pool, load_pools
from .session import QUICK_SECONDS, SessionEngine

_log = logging.getLogger(__name__)


class LiteShapes:
    """The shapes that LiteRT serves. The arguments are those of `load_pools`."""

    def __init__(
        self,
        content: bytes,
        choices: Sequence[Choice],
        outputs: Mapping[str, Sequence[str]],
        threads: int = 0,
    ) -> None:
        pools = load_pools(content, choices, outputs, threads)
        self.routes = {choice.key: (choice, pool) for choice, pool in zip(choices, pools)}

    def run(self, signature: str, inputs: NamedArrays) -> NamedArrays | None:
        """LiteRT's answer, or None if the request is not for it."""
        key = shape_key(signature, inputs)
        return self.routes[key][1].run(key, inputs, None) if key in self.routes else None

    @classmethod
    def read(cls, path: Path, threads: int = 0) -> LiteShapes | None:
        """The TFLite form of a model, or None if it has none.

        Raises:
          ModelError: the file is missing or damaged, or belongs to other weights.
          EngineError: LiteRT cannot run it.
          ImportError: the `tflite` extra is not installed.
        """
        metadata = read_metadata(path)
        if metadata is None or not (choices := [c for c in metadata.choices if c.is_lite]):
            return None
        try:
            content = (path / LITE_FILE).read_bytes()
            is_whole = lite_digest(path, content) == metadata.lite_digest
        except OSError as error:
            raise ModelError(f"cannot read '{error.filename}': {error.strerror}.") from None
        if not is_whole:
            raise ModelError(
                f"'{path / LITE_FILE}' is damaged, or the model has changed since it was written. "
                "Copy or export the model again."
            )
        outputs = {name: facts.outputs for name, facts in metadata.signatures.items()}
        return cls(content, choices, outputs, threads)


class ServedEngine(Engine):
    """Gives TensorFlow each request for which LiteRT cannot promise JAX's answer."""

    def __init__(self, session: SessionEngine, lite: LiteShapes | None) -> None:
        self._session, self._routes = session, lite.routes if lite else {}
        self._has_failed = False

    def __call__(
        self, signature: str, inputs: NamedArrays, timeout: float | None = None
    ) -> NamedArrays:
        key = shape_key(signature, inputs)
        if key in self._routes:
            pool = self._routes[key][1]
            if not self._is_for_a_batch(signature, inputs, pool):
                try:
                    if (outputs := pool.run(key, inputs, timeout)) is not None:
                        return outputs
                except EngineError as error:
                    if error.error_code == tf.errors.DEADLINE_EXCEEDED:
                        raise
                    if not self._has_failed:
                        _log.warning("LiteRT failed, so TensorFlow answers: %s", error)
                    self._has_failed = True
        return self._session(signature, inputs, timeout)

    def is_quick(self, signature: str, inputs: NamedArrays) -> bool:
        if route := self._routes.get(shape_key(signature, inputs)):
            choice, pool = route
            is_short = choice.milliseconds[choice.engine] < 1000 * QUICK_SECONDS
            # A request that may wait for a batch must not hold up the others.
            return is_short and not (pool.is_busy or self._session.signatures[signature].batched)
        return self._session.is_quick(signature, inputs)

    def uses_lite(self, signature: str, inputs: NamedArrays) -> bool:
        return shape_key(signature, inputs) in self._routes

    def _is_for_a_batch(self, signature: str, inputs: NamedArrays, pool: Pool) -> bool:
        """Requests that would wait share a batch instead, and its limit on rows holds for all."""
        batched = self._session.signatures[signature].batched
        if batched is None:
            return False
        return pool.is_busy or any(len(array) > batched.max_rows for array in inputs.values())


def with_lite(session: SessionEngine, path: Path, threads: int = 0) -> ServedEngine:
    """Adds the model's TFLite form if it has one that works here, and else logs why not."""
    try:
        lite = LiteShapes.read(path, threads)
    except Exception as error:  # the SavedModel is whole without it
        _log.warning("Serving '%s' without LiteRT: %s", path, brief(error))
        lite = None
    return ServedEngine(session, lite)
