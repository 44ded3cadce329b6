"""What REST and gRPC share: the limits on load, the metrics, and the calls that describe models."""

import collections
import contextlib
import functools
import itertools
import logging
import math
import threading
import time

import numpy as np
import prometheus_client as prometheus
from grpc import StatusCode
from tensorflow_serving.apis.get_model_metadata_pb2 import (
    GetModelMetadataResponse,
    SignatureDefMap,
)
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusResponse

from jax2tf._base.types import NamedArrays

from .config import ModelConfig
from .endpoint import Endpoint
from .models import Models, ModelSpec
from .options import ServerOptions
from .status import MEMORY_ADVICE, RequestError, TooLargeError

_log = logging.getLogger(__name__)

METADATA_FIELD = "signature_def"
# All requests together may hold this many times the largest one's bytes.
_LARGEST_REQUESTS_AT_ONCE = 4
# A small request may stand for this many times its size, or for a part of the largest request.
_MAX_EXPANSION = 100
_FREE_TO_DECODE = 1 / 8
_BYTES_PER_EMPTY_LIST = 64
_COUNT = ":tensorflow:serving:request_count"
_LATENCY_BUCKETS_US = [10 * 1.8**power for power in range(33)]


class Service:
    """The state behind both protocols."""

    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self.models = Models(options)
        self._lock = threading.Lock()
        self.max_bytes = _LARGEST_REQUESTS_AT_ONCE * options.max_request_bytes
        # What each model's requests hold. None has the sum.
        self._places = collections.defaultdict[str | None, int](int)
        self._bytes = collections.defaultdict[str | None, int](int)
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        count = prometheus.Gauge(
            _COUNT, "Predictions so far.", ["model_name", "status"], registry=self._registry
        )
        latency = prometheus.Histogram(
            ":tensorflow:serving:request_latency",
            "Microseconds taken by successful predictions.",
            ["model_name", "API", "entrypoint"],
            buckets=_LATENCY_BUCKETS_US,
            registry=self._registry,
        )
        self._count, self._latency = functools.cache(count.labels), functools.cache(latency.labels)

    def metrics(self) -> bytes:
        # The library's Counter would add "_total" to TF Serving's name.
        gauge, counter = (f"# TYPE {_COUNT} {kind}".encode() for kind in ("gauge", "counter"))
        return prometheus.generate_latest(self._registry).replace(gauge, counter, 1)

    def reload(self, configs: list[ModelConfig]) -> None:
        """Returns when each of these models has a version, or raises why one has none."""
        errors = self.models.update(configs)
        for error in errors:
            _log.error("%s", error)
        if missing := self.models.unavailable():
            causes = " ".join(map(str, errors)) or "Its status says why."
            raise RequestError(StatusCode.UNKNOWN, f"{missing[0]} is not available: {causes}")

    def status(self, target: ModelSpec) -> GetModelStatusResponse:
        return GetModelStatusResponse(model_version_status=self.models.statuses(target))

    def metadata(self, target: ModelSpec) -> GetModelMetadataResponse:
        version, servable = self.models.find(target)
        response = GetModelMetadataResponse(
            model_spec={"name": target.name, "version": {"value": version}}
        )
        signatures = SignatureDefMap(signature_def=servable.definitions)
        response.metadata[METADATA_FIELD].Pack(signatures)
        return response

    def reserve(self, name: str, places: int, size: int) -> None:
        """Takes places in the queue and bytes of memory, or gives them back if negative.

        One model among several gets half at most, so that it cannot crowd out the others.
        """
        most_places, most_bytes = self.options.max_queued_requests, self.max_bytes
        with self._lock:
            all_places, all_bytes = self._places[None] + places, self._bytes[None] + size
            own_places, own_bytes = self._places[name] + places, self._bytes[name] + size
            is_full = all_places > most_places or all_bytes > most_bytes
            if len(self.models.configs) > 1:
                is_full |= 2 * own_places > most_places + 1 or 2 * own_bytes > most_bytes
            if is_full and (places > 0 or size > 0):
                raise RequestError(
                    StatusCode.RESOURCE_EXHAUSTED, "the server's queue is full. Try again later."
                )
            self._places[None], self._bytes[None] = all_places, all_bytes
            self._places[name], self._bytes[name] = own_places, own_bytes

    def record(self, labels: tuple[str, str, str], code: StatusCode, seconds: float) -> None:
        self._count(labels[0], code.name).inc()
        if code is StatusCode.OK:
            self._latency(*labels).observe(seconds * 1e6)


class Ticket(contextlib.AbstractContextManager["Ticket"]):
    """One prediction's share of the queue and of memory, and its deadline, if it has one."""

    def __init__(
        self, service: Service, name: str, call: str, protocol: str, timeout: float
    ) -> None:
        self._service, self._limit = service, service.options.max_request_bytes
        # Otherwise each made-up name would be remembered for good.
        self._name = name if name in service.models else ""
        self._labels = self._name, call, protocol
        self._start = time.monotonic()
        self._deadline = self._start + timeout
        self._places = self._size = 0

    def check_size(self, size: int) -> None:
        if size > self._limit:
            raise TooLargeError(f"the request needs more than the limit of {self._limit} bytes")

    def hold(self, size: int) -> None:
        """Accounts for `size` more bytes, until the request ends."""
        if size:
            self.check_size(self._size + size)
            self._service.reserve(self._name, 0, size)
            self._size += size

    def most_from(self, sent: int, free_part: float) -> int:
        """How many bytes a client can make the server allocate by sending `sent`."""
        return min(max(sent * _MAX_EXPANSION, int(self._limit * free_part)), self._limit)

    def hold_decoded(self, sent: int, size: int) -> None:
        """Accounts for the whole request, whose `sent` bytes become tensors of `size`."""
        self.check_size(size)
        if size > sent and size > (most := self.most_from(sent, _FREE_TO_DECODE)):
            raise TooLargeError(f"a request of {sent} bytes may stand for {most}, and not {size}")
        self.hold(max(sent - self._size, size - self._size, 0))

    def enqueue(self) -> None:
        self._service.reserve(self._name, 1, 0)
        self._places = 1

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def timeout(self) -> float | None:
        """The seconds that are left, or None for no limit. Raises if they have run out."""
        if (seconds := self.seconds_left) <= 0:
            raise RequestError(StatusCode.DEADLINE_EXCEEDED, "the request timed out in the queue.")
        return None if seconds == math.inf else seconds

    def run(self, endpoint: Endpoint, inputs: NamedArrays) -> NamedArrays:
        """Outputs that are small enough to encode, which takes several times their size."""
        outputs = endpoint(inputs, self.timeout())
        size, most = sum(map(_bytes_to_encode, outputs.values())), self._service.max_bytes
        if size > most:
            raise TooLargeError(f"the outputs have {size} bytes, over the limit of {most}")
        return outputs

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._service.reserve(self._name, -self._places, -self._size)
        if isinstance(error, MemoryError):
            error = RequestError(StatusCode.RESOURCE_EXHAUSTED, f"Out of memory. {MEMORY_ADVICE}")
        code = StatusCode.OK
        if error is not None:
            code = error.code if isinstance(error, RequestError) else StatusCode.UNKNOWN
        self._service.record(self._labels, code, time.monotonic() - self._start)
        if error and kind is MemoryError:
            raise error


def _bytes_to_encode(array: np.ndarray) -> int:
    """`nbytes` leaves out the text of strings, and the lists in JSON for shape (n, 0)."""
    if not array.size:
        return math.prod(itertools.takewhile(bool, array.shape)) * _BYTES_PER_EMPTY_LIST
    if array.dtype == object:
        return array.nbytes + sum(map(len, array.flat))
    return array.nbytes
