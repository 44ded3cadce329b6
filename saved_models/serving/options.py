"""The server's settings. Each field is also a flag of `jax2tf serve`."""

import dataclasses
from typing import Any

from jax2tf._base.errors import Error

ANY_PORT = -1


class ConfigError(Error, ValueError):
    """The server's flags or configuration files cannot be used."""


def _setting(default: Any, text: str, least: float | None = None, most: float | None = None) -> Any:
    return dataclasses.field(default=default, metadata={"help": text, "least": least, "most": most})


@dataclasses.dataclass(frozen=True)
class ServerOptions:
    """Names and defaults are TF Serving's, but for `host`, two switches and two limits."""

    model_name: str = _setting("default", "The name that clients ask for.")
    model_base_path: str = _setting("", "A folder that holds one numbered folder per version.")
    model_config_file: str = _setting(
        "", "A text ModelServerConfig. It replaces --model_name and --model_base_path."
    )
    host: str = _setting("127.0.0.1", "The address to listen on; 0.0.0.0 is every interface.")
    port: int = _setting(8500, "The gRPC port; 0 is off, -1 is any free port.", ANY_PORT, 65535)
    rest_api_port: int = _setting(
        0, "The REST port, usually 8501; 0 is off, -1 is any free port.", ANY_PORT, 65535
    )
    rest_api_timeout_in_ms: int = _setting(30_000, "How long a REST request may take.", 1)
    max_request_bytes: int = _setting(64 << 20, "The size of the largest request.", 1, 2**31 - 1)
    max_queued_requests: int = _setting(
        1024, "How many predictions may be waiting or running at once.", 1
    )
    enable_batching: bool = _setting(False, "Run concurrent requests as one batch.")
    batching_parameters_file: str = _setting("", "A text BatchingParameters for every model.")
    enable_per_model_batching_parameters: bool = _setting(
        False, "Batch each version as its own batching_params.pbtxt says."
    )
    batch_without_proof: bool = _setting(
        False, "Also batch models that an earlier jax2tf wrote, or that TensorFlow saved again."
    )
    file_system_poll_wait_seconds: float = _setting(
        1.0, "How often to look for new versions; 0 is only at start-up.", 0, 1e6
    )
    model_config_file_poll_wait_seconds: float = _setting(
        0.0, "How often to read --model_config_file; 0 is only at start-up.", 0, 1e6
    )
    max_num_load_retries: int = _setting(5, "How often to retry a version that fails to load.", 0)
    load_retry_interval_micros: int = _setting(60_000_000, "The wait before each retry.", 0)
    allow_version_labels_for_unavailable_models: bool = _setting(
        False, "Let a label point at a version that is not loaded."
    )
    enable_model_warmup: bool = _setting(True, "Replay warm-up requests before serving a version.")
    enable_litert: bool = _setting(
        True, 'Use LiteRT on the CPU for the shapes at which backend="fastest" chose it.'
    )
    enable_serialization_as_tensor_content: bool = _setting(
        False, "Send gRPC replies as packed bytes, which is faster for large outputs."
    )
    monitoring_config_file: str = _setting("", "A text MonitoringConfig, to move the metrics.")
    tensorflow_intra_op_parallelism: int = _setting(0, "Threads within an op; 0 is automatic.", 0)
    tensorflow_inter_op_parallelism: int = _setting(0, "Ops that run at once; 0 is automatic.", 0)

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
        if not (self.port or self.rest_api_port):
            raise ConfigError("--port and --rest_api_port are both 0, so nothing would be served.")
        if self.port == self.rest_api_port != ANY_PORT:
            raise ConfigError(f"--port and --rest_api_port are both {self.port}. Change one.")
        sources = [self.batching_parameters_file, self.enable_per_model_batching_parameters]
        if any(sources) and not self.enable_batching:
            raise ConfigError("batching parameters have no effect without --enable_batching.")
        if all(sources):
            raise ConfigError(
                "give --batching_parameters_file or --enable_per_model_batching_parameters, "
                "not both."
            )
