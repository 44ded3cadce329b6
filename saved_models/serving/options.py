"""The server's settings. Each field is also a flag of `jax2tf serve`."""

import dataclasses
import os
import socket
from typing import Any

from jax2tf._base.errors import Error

ANY_PORT = -1
# How long a server that is told to stop waits for the requests that it has taken.
DRAIN_SECONDS = 30
# Longer than load balancers keep an idle connection, or they would send into a closing one.
KEEP_ALIVE_SECONDS = 650
# Each request that waits for its batch holds a thread.
_THREADS_WITH_BATCHING = 256
_INT32_MAX = 2**31 - 1

_ONE_LOADER = "one thread loads and unloads versions, beside those that answer requests"
_OWN_LITE = 'LiteRT serves what backend="fastest" chose for it, as --enable_litert says'
# TF Serving's other flags, each with its type and why it means nothing here.
IGNORED_FLAGS: dict[str, tuple[type, str]] = {
    "num_load_threads": (int, _ONE_LOADER),
    "num_unload_threads": (int, _ONE_LOADER),
    "flush_filesystem_caches": (bool, "only local files are read, and none is cached"),
    "platform_config_file": (str, "the other flags set up the one platform, 'tensorflow'"),
    "thread_pool_factory_config_file": (str, "each version has threads of its own"),
    "remove_unused_fields_from_bundle_metagraph": (bool, "those fields are never kept"),
    "prefer_tflite_model": (bool, _OWN_LITE),
    "num_tflite_pools": (int, _OWN_LITE),
    "num_tflite_interpreters_per_pool": (int, _OWN_LITE),
    "enable_profiler": (bool, "there is no profiler service"),
    "mixed_precision": (str, "a model runs in the precision that it was saved with"),
    "skip_initialize_tpu": (bool, "no TPU is initialized"),
}


class ConfigError(Error, ValueError):
    """The server's flags or configuration files cannot be used."""


def _setting(default: Any, text: str, least: float | None = None, most: float | None = None) -> Any:
    return dataclasses.field(default=default, metadata={"help": text, "least": least, "most": most})


@dataclasses.dataclass(frozen=True)
class ServerOptions:
    """The names are TF Serving's, but for those at the end."""

    model_name: str = _setting("default", "The name that clients ask for.")
    model_base_path: str = _setting("", "A folder that holds one numbered folder per version.")
    model_config_file: str = _setting(
        "", "A text ModelServerConfig. It replaces --model_name and --model_base_path."
    )
    saved_model_tags: str = _setting("serve", "The tags of the graph to load, with commas between.")
    file_system_poll_wait_seconds: float = _setting(
        1.0, "How often to look for new versions; 0 is only at start-up.", -_INT32_MAX, _INT32_MAX
    )
    model_config_file_poll_wait_seconds: float = _setting(
        0.0,
        "How often to read --model_config_file; 0 is only at start-up.",
        -_INT32_MAX,
        _INT32_MAX,
    )
    max_num_load_retries: int = _setting(5, "How often to retry a version that fails to load.")
    load_retry_interval_micros: int = _setting(60_000_000, "The wait before each retry.")
    allow_version_labels_for_unavailable_models: bool = _setting(
        False, "Let a new label point at a version that is not loaded yet."
    )
    enable_model_warmup: bool = _setting(True, "Replay warm-up requests before serving a version.")
    num_request_iterations_for_warmup: int = _setting(1, "How often to replay each of them.")
    enable_signature_method_name_check: bool = _setting(
        False, "Refuse a call that the method_name of its signature does not name."
    )

    port: int = _setting(8500, "The gRPC port; 0 is off, -1 is any free port.", ANY_PORT, 65535)
    grpc_socket_path: str = _setting("", "A Unix socket for gRPC, besides its port.")
    grpc_channel_arguments: str = _setting(
        "", "Arguments for gRPC, such as grpc.max_connection_age_ms=2000, with commas between."
    )
    grpc_max_threads: int = _setting(
        0, "How many gRPC requests each version runs at once; 0 is automatic.", 0, 1 << 16
    )
    ssl_config_file: str = _setting("", "A text SSLConfig, which turns on TLS for gRPC.")
    use_alts_credentials: bool = _setting(False, "Not supported, so it stops the server.")
    enable_grpc_healthcheck_service: bool = _setting(False, "Answer gRPC's health checks.")
    enable_serialization_as_tensor_content: bool = _setting(
        False, "Send gRPC replies as packed bytes, which is faster for large outputs."
    )

    rest_api_port: int = _setting(
        0, "The REST port, usually 8501; 0 is off, -1 is any free port.", ANY_PORT, 65535
    )
    rest_api_num_threads: int = _setting(
        0, "How many REST requests each version runs at once; 0 is automatic.", 0, 1 << 16
    )
    rest_api_timeout_in_ms: int = _setting(
        30_000, "How long a REST request may take; 0 is for ever.", most=_INT32_MAX
    )
    rest_api_enable_cors_support: bool = _setting(False, "Let any web page call the REST API.")
    monitoring_config_file: str = _setting("", "A text MonitoringConfig, to move the metrics.")

    enable_batching: bool = _setting(False, "Run concurrent requests as one batch.")
    batching_parameters_file: str = _setting("", "A text BatchingParameters for every model.")
    enable_per_model_batching_parameters: bool = _setting(
        False, "Batch each version as its own batching_params.pbtxt says."
    )

    tensorflow_intra_op_parallelism: int = _setting(
        0, "Threads within an op; 0 is automatic.", most=1 << 16
    )
    tensorflow_inter_op_parallelism: int = _setting(
        0, "Ops that each version runs at once; 0 is automatic.", most=1 << 16
    )
    tensorflow_session_parallelism: int = _setting(0, "Both of those at once.", most=1 << 16)
    tensorflow_session_config_file: str = _setting("", "A text ConfigProto for every version.")
    per_process_gpu_memory_fraction: float = _setting(
        0.0, "The share of each GPU's memory to take; 0 is automatic.", 0
    )
    xla_cpu_compilation_enabled: bool = _setting(
        True, "If it is false, a model that needs XLA is refused, as by TF Serving."
    )
    xla_gpu_compilation_enabled: bool = _setting(False, "Allow XLA, whatever that flag says.")

    host: str = _setting("127.0.0.1", "The address to listen on; 0.0.0.0 is every interface.")
    allow_reload_config_requests: bool = _setting(
        False, "Answer HandleReloadConfigRequest, with which any client can load any path."
    )
    batch_without_proof: bool = _setting(
        False, "Also batch models that an earlier jax2tf wrote, or that TensorFlow saved again."
    )
    enable_litert: bool = _setting(
        True, 'Use LiteRT on the CPU for the shapes at which backend="fastest" chose it.'
    )
    max_request_bytes: int = _setting(64 << 20, "The size of the largest request.", 1, _INT32_MAX)
    max_queued_requests: int = _setting(
        1024, "How many predictions may be waiting or running at once.", 1
    )
    grpc_timeout_in_ms: int = _setting(
        600_000, "How long a gRPC request may take, whatever its deadline.", 1, _INT32_MAX
    )
    client_timeout_in_ms: int = _setting(
        30_000, "How long to wait for a client that has stalled within a request.", 1, _INT32_MAX
    )

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            least, most = field.metadata["least"], field.metadata["most"]
            if least is not None and not value >= least:
                raise ConfigError(f"--{field.name} is {value}, but must be at least {least}.")
            if most is not None and value > most:
                raise ConfigError(f"--{field.name} is {value}, but must be at most {most}.")
        if not (self.model_base_path or self.model_config_file):
            raise ConfigError("give --model_base_path or --model_config_file.")
        if self.batching_parameters_file and not self.enable_batching:
            raise ConfigError("batching parameters have no effect without --enable_batching.")
        parts = self.tensorflow_intra_op_parallelism, self.tensorflow_inter_op_parallelism
        if min(self.tensorflow_session_parallelism, *parts) > 0:
            raise ConfigError(
                "give --tensorflow_session_parallelism, or the two flags for intra and inter op "
                "parallelism, but not all three."
            )
        self._check_listeners()

    def _check_listeners(self) -> None:
        if not (self.has_grpc or self.rest_api_port):
            raise ConfigError("--port and --rest_api_port are both 0, so nothing would be served.")
        if self.port == self.rest_api_port and self.port > 0:
            raise ConfigError(f"--port and --rest_api_port are both {self.port}. Change one.")
        if self.use_alts_credentials:
            raise ConfigError("--use_alts_credentials is not supported. Use --ssl_config_file.")
        if self.ssl_config_file and not self.has_grpc:
            raise ConfigError(
                "--ssl_config_file protects only gRPC, which is off. For REST, put a proxy with "
                "TLS in front of the server."
            )

    @property
    def has_grpc(self) -> bool:
        return bool(self.port or self.grpc_socket_path)

    @property
    def op_threads(self) -> tuple[int, int]:
        """The threads within an op, and the ops that run at once. 0 is automatic."""
        intra = max(self.tensorflow_intra_op_parallelism, 0)
        inter = max(self.tensorflow_inter_op_parallelism, 0)
        if intra or inter:
            return intra, inter
        both = max(self.tensorflow_session_parallelism, 0)
        return both, both

    @property
    def usual_threads(self) -> int:
        """How many requests a version runs at once for each protocol, unless a flag says."""
        return _THREADS_WITH_BATCHING if self.enable_batching else 4 * (os.cpu_count() or 1)

    def listen(self, flag: str) -> socket.socket:
        """A socket on the port that this flag names."""
        port = getattr(self, flag)
        family = socket.AF_INET6 if ":" in self.host else socket.AF_INET
        try:
            return socket.create_server((self.host, max(port, 0)), family=family)
        except OSError as error:
            raise ConfigError(
                f"cannot listen on --host={self.host} --{flag}={port}: {error.strerror}."
            ) from None

    def address(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"
