"""Times a model's signatures as the server runs them."""

import dataclasses
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from grpc import StatusCode

from jax2tf._base.errors import ShapeError
from jax2tf._base.types import StrPath

from ..store.folder import DRY_RUN_PREFIX, local_path
from ..store.records import EXAMPLES_FILE, example_inputs
from .servable import Endpoint, Servable


@dataclasses.dataclass(frozen=True)
class Timing:
    """The first call is kept apart, since it optimises or compiles the graph."""

    signature: str
    shapes: dict[str, tuple[int, ...]]
    first_call_ms: float
    p50_ms: float
    p99_ms: float
    calls_per_second: float
    calls: int

    def __str__(self) -> str:
        shapes = ", ".join(f"{name}={list(shape)}" for name, shape in self.shapes.items())
        return (
            f"{self.signature}({shapes}): {self.calls_per_second:,.1f} calls/s, "
            f"p50 {self.p50_ms:.3f} ms, p99 {self.p99_ms:.3f} ms, "
            f"first call {self.first_call_ms:.1f} ms"
        )


def time_model(
    path: StrPath, signature: str | None, batch_sizes: Sequence[int | None], seconds: float
) -> Iterator[Timing]:
    """Times `signature`, or each one, at each batch size. A size of None is the example's own."""
    servable = Servable(local_path(path))
    examples = example_inputs(servable.path) if (servable.path / EXAMPLES_FILE).exists() else {}
    names = [name for name in sorted(servable.endpoints) if not name.startswith(DRY_RUN_PREFIX)]
    for name in [signature] if signature else names:
        endpoint = servable.endpoint(name, StatusCode.NOT_FOUND)
        inputs = examples[name][0] if name in examples else _ones(endpoint)
        for size in batch_sizes:
            yield _time(endpoint, _with_rows(endpoint, inputs, size) if size else inputs, seconds)


def _ones(endpoint: Endpoint) -> dict[str, np.ndarray]:
    inputs = {}
    for name, dtype in endpoint.numpy_dtypes.items():
        shape = [1 if size is None else size for size in endpoint.shapes[name] or ()]
        inputs[name] = np.full(shape, b"1" if dtype.hasobject else 1, dtype)
    return inputs


def _with_rows(
    endpoint: Endpoint, inputs: Mapping[str, np.ndarray], rows: int
) -> dict[str, np.ndarray]:
    batched = [name for name, shape in endpoint.shapes.items() if shape and shape[0] is None]
    if not batched:
        raise ShapeError(f"{endpoint.name} has no batch size to set: it takes {endpoint.shapes}.")
    resized = {name: np.resize(inputs[name], (rows, *inputs[name].shape[1:])) for name in batched}
    return {**inputs, **resized}


def _time(endpoint: Endpoint, inputs: Mapping[str, np.ndarray], seconds: float) -> Timing:
    marks = [time.perf_counter()]
    while len(marks) < 3 or marks[-1] - marks[1] < seconds:
        endpoint(inputs)
        marks.append(time.perf_counter())
    first, *rest = (np.diff(marks) * 1000).tolist()
    p50, p99 = np.percentile(rest, [50, 99]).tolist()
    shapes = {name: array.shape for name, array in inputs.items()}
    return Timing(endpoint.name, shapes, first, p50, p99, 1000 * len(rest) / sum(rest), len(rest))
