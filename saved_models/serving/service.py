"""What REST and gRPC share: the limits on load, the metrics, and the calls that describe models."""

import contextlib
import functools
import threading
import time

import prometheus_client as prometheus
from grpc import StatusCode
from tensorflow_serving.apis.get_model_metadata_pb2 import (
    GetModelMetadataResponse,
    SignatureDefMap,
)
from tensorflow_serving.apis.get_model_status_pb2 import GetModelStatusResponse

from .models import Models, ModelSpec
from .options import ServerOptions
from .status import RequestError, TooLargeError

METADATA_FIELD = "signature_def"
# All requests together may hold this many times the largest one's bytes.
_LARGEST_REQUESTS_AT_ONCE = 4
_LATENCY_BUCKETS_US = [10 * 1.8**power for power in range(33)]


class Service:
    """The state behind both protocols."""

    def __init__(self, options: ServerOptions) -> None:
        self.options = options
        self.models = Models(options)
        self._lock = threading.Lock()
        self._free_places = options.max_queued_requests
        self._free_bytes = _LARGEST_REQUESTS_AT_ONCE * options.max_request_bytes
        self.metrics = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.metrics)
        # A Counter would add "_total" to TF Serving's name.
        count = prometheus.Gauge(
            ":tensorflow:serving:request_count",
            "Predictions so far.",
            ["model_name", "status"],
            registry=self.metrics,
        )
        latency = prometheus.Histogram(
            ":tensorflow:serving:request_latency",
            "Microseconds taken by successful predictions.",
            ["model_name", "API", "entrypoint"],
            buckets=_LATENCY_BUCKETS_US,
            registry=self.metrics,
        )
        self._count, self._latency = functools.cache(count.labels), functools.cache(latency.labels)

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

    def reserve(self, places: int, size: int) -> None:
        """Takes places in the queue and bytes of memory, or gives them back if negative."""
        with self._lock:
            if places > self._free_places or size > self._free_bytes:
                raise RequestError(
                    StatusCode.RESOURCE_EXHAUSTED, "the server's queue is full. Try again later."
                )
            self._free_places -= places
            self._free_bytes -= size

    def record(self, name: str, protocol: str, code: StatusCode, seconds: float) -> None:
        # Otherwise each made-up name would add a series for good.
        name = name if name in self.models else ""
        self._count(name, code.name).inc()
        if code is StatusCode.OK:
            self._latency(name, "predict", protocol).observe(seconds * 1e6)


class Ticket(contextlib.AbstractContextManager["Ticket"]):
    """One prediction's share of the queue and of memory, and its deadline."""

    def __init__(self, service: Service, name: str, protocol: str, timeout: float) -> None:
        self._service, self._name, self._protocol = service, name, protocol
        self._start = time.monotonic()
        self._deadline = self._start + timeout
        self._places = self._size = 0

    def check_size(self, size: int) -> None:
        limit = self._service.options.max_request_bytes
        if size > limit:
            raise TooLargeError(f"the request needs more than the limit of {limit} bytes")

    def hold(self, size: int) -> None:
        """Accounts for `size` more bytes, until the request ends."""
        self.check_size(self._size + size)
        self._service.reserve(0, size)
        self._size += size

    def enqueue(self) -> None:
        self._service.reserve(1, 0)
        self._places = 1

    def time_left(self) -> float:
        seconds = self._deadline - time.monotonic()
        if seconds <= 0:
            raise RequestError(StatusCode.DEADLINE_EXCEEDED, "the request timed out in the queue.")
        return seconds

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._service.reserve(-self._places, -self._size)
        code = StatusCode.OK
        if error is not None:
            code = error.code if isinstance(error, RequestError) else StatusCode.UNKNOWN
        self._service.record(self._name, self._protocol, code, time.monotonic() - self._start)
