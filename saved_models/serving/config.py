"""Reads TF Serving's configuration files."""

import dataclasses
import functools
import logging
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import tensorflow as tf
from google.protobuf import descriptor_pool, message_factory, text_format, wrappers_pb2
from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.message import Message
from tensorflow_serving.config.model_server_config_pb2 import TENSORFLOW, ModelServerConfig

from jax2tf._base.types import StrPath

from ..runtime.batching import Batching
from ..store.folder import local_path
from .options import ConfigError, ServerOptions

_log = logging.getLogger(__name__)

_METRICS_PATH = "/monitoring/prometheus/metrics"
_BYTE_ORDER_MARK = "\ufeff"
_MAX_FILE_BYTES = 1 << 20
_MAX_BATCH_SETTING = 1 << 20
_MAX_BATCH_THREADS = 1024

# tensorflow-serving-api does not ship these messages. Text files need only names and types.
_INT = {"type_name": ".google.protobuf.Int64Value"}
_SCHEMA: dict[str, dict[str, dict[str, Any]]] = {
    "BatchingParameters": {
        "max_batch_size": _INT,
        "batch_timeout_micros": _INT,
        "max_enqueued_batches": _INT,
        "num_batch_threads": _INT,
        "max_execution_batch_size": _INT,
        "thread_pool_name": {"type_name": ".google.protobuf.StringValue"},
        "enable_large_batch_splitting": {"type_name": ".google.protobuf.BoolValue"},
        "allowed_batch_sizes": {"type": Field.TYPE_INT64, "label": Field.LABEL_REPEATED},
        "pad_variable_length_inputs": {"type": Field.TYPE_BOOL},
    },
    "PrometheusConfig": {"enable": {"type": Field.TYPE_BOOL}, "path": {"type": Field.TYPE_STRING}},
    "MonitoringConfig": {"prometheus_config": {"type_name": ".PrometheusConfig"}},
    "SSLConfig": {
        "server_key": {"type": Field.TYPE_STRING},
        "server_cert": {"type": Field.TYPE_STRING},
        "custom_ca": {"type": Field.TYPE_STRING},
        "client_verify": {"type": Field.TYPE_BOOL},
    },
}


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """Where a model's versions are, and which of them to serve."""

    name: str
    base_path: Path
    latest: int | None = 1
    specific: frozenset[int] | None = None
    labels: Mapping[str, int] = dataclasses.field(default_factory=dict)

    def select(self, versions: Iterable[int]) -> list[int]:
        """The versions to serve, newest first."""
        allowed = versions if self.specific is None else self.specific.intersection(versions)
        return sorted(allowed, reverse=True)[: self.latest]


def read_models(options: ServerOptions) -> list[ModelConfig]:
    """The models that the flags, or the file that they name, ask for."""
    path = options.model_config_file
    if not path:
        if not options.model_name:
            raise ConfigError("--model_name is empty.")
        return [ModelConfig(options.model_name, _base_path(options.model_base_path))]
    return models_in(_parse(path, ModelServerConfig()), path)


def models_in(config: ModelServerConfig, path: str) -> list[ModelConfig]:
    """The models that a message lists. Errors name `path` as its source."""
    if not config.HasField("model_config_list"):
        raise ConfigError(f"{path} has no model_config_list.")
    models: dict[str, ModelConfig] = {}
    for entry in config.model_config_list.config:
        if not (entry.name and entry.base_path) or "\0" in entry.base_path:
            raise ConfigError(f"{path}: each config needs a name and a valid base_path.")
        if entry.name in models:
            raise ConfigError(f"{path} lists the model {entry.name!r} twice.")
        # The old model_type stands for the platform, but the two don't go together.
        if (entry.model_platform, entry.model_type) not in (("tensorflow", 0), ("", TENSORFLOW)):
            raise ConfigError(
                f"{path}: model_platform is {entry.model_platform!r} for {entry.name!r}, but must "
                "be 'tensorflow', with no model_type."
            )
        if entry.HasField("logging_config"):
            raise ConfigError(
                f"{path}: {entry.name!r} has a logging_config, but neither this server nor a "
                "stock TF Serving can log requests. Remove it."
            )
        policy = entry.model_version_policy
        kind = policy.WhichOneof("policy_choice")
        models[entry.name] = ModelConfig(
            entry.name,
            _base_path(entry.base_path),
            latest=None if kind in ("all", "specific") else policy.latest.num_versions or 1,
            specific=frozenset(policy.specific.versions) if kind == "specific" else None,
            labels=dict(entry.version_labels),
        )
    return list(models.values())


def read_batching(path: StrPath) -> Batching:
    """The settings in a text BatchingParameters."""
    given = _parse(path, _new_message("BatchingParameters"))

    def number(name: str, default: int, least: int = 1, most: int = _MAX_BATCH_SETTING) -> int:
        value = getattr(given, name).value if given.HasField(name) else default
        if not least <= value <= most:
            raise ConfigError(f"{path}: {name} is {value}, but must be from {least} to {most}.")
        return value

    usual = Batching()
    largest = number("max_batch_size", usual.max_batch_size)
    splits = given.enable_large_batch_splitting.value
    largest_run = number("max_execution_batch_size", largest, most=largest) if splits else largest
    sizes = list(given.allowed_batch_sizes)
    if sizes and (sizes != sorted(set(sizes)) or sizes[0] < 1 or sizes[-1] != largest):
        raise ConfigError(
            f"{path}: allowed_batch_sizes is {sizes}, but must rise and end at {largest}, "
            "which is max_batch_size."
        )
    if largest_run < largest:
        # TensorFlow's op splits at the last of this list. Allowing all sizes pads nothing.
        smaller = [size for size in sizes or range(1, largest_run) if size < largest_run]
        sizes = [*smaller, largest_run]
    return Batching(
        num_batch_threads=number(
            "num_batch_threads", usual.num_batch_threads, most=_MAX_BATCH_THREADS
        ),
        max_batch_size=largest,
        batch_timeout_micros=number("batch_timeout_micros", 0, least=0, most=2**31 - 1),
        max_enqueued_batches=number("max_enqueued_batches", usual.max_enqueued_batches),
        allowed_batch_sizes=tuple(sizes),
        enable_large_batch_splitting=splits,
    )


def read_metrics_path(path: str) -> str | None:
    """The URL path of the metrics, or None if the MonitoringConfig at `path` turns them off."""
    if not path:
        return _METRICS_PATH
    prometheus = _parse(path, _new_message("MonitoringConfig")).prometheus_config
    if not prometheus.enable:
        return None
    return prometheus.path or _METRICS_PATH


def read_session_config(options: ServerOptions) -> tf.compat.v1.ConfigProto:
    """TensorFlow's settings for each version: the file's, and then those of the flags."""
    config = tf.compat.v1.ConfigProto()
    if options.tensorflow_session_config_file:
        _parse(options.tensorflow_session_config_file, config)
    config.allow_soft_placement = True
    # In the pool that sessions share by default, a few long loops would take every thread.
    config.use_per_session_threads = True
    if any(options.op_threads):
        config.intra_op_parallelism_threads, config.inter_op_parallelism_threads = (
            options.op_threads
        )
    if fraction := options.per_process_gpu_memory_fraction:
        config.gpu_options.per_process_gpu_memory_fraction = fraction
    return config


def read_tls(path: str) -> Any:
    """A text SSLConfig that has all that TLS needs."""
    tls = _parse(path, _new_message("SSLConfig"), is_secret=True)
    for name in ("server_key", "server_cert", *(["custom_ca"] if tls.client_verify else [])):
        if "-----BEGIN " not in getattr(tls, name):
            raise ConfigError(
                f"{path}: {name} must be the text of a PEM file, with \\n for each line break."
            )
    return tls


def _base_path(text: str) -> Path:
    path = local_path(text)
    if not os.path.isabs(text):
        _warn_once(
            f"TF Serving refuses the relative base path '{text}'. Give it '{path.absolute()}'"
        )
    return path


@functools.lru_cache
def _warn_once(message: str) -> None:
    """A file that is polled would repeat it."""
    _log.warning("%s", message)


def _parse[M: Message](path: StrPath, message: M, *, is_secret: bool = False) -> M:
    try:
        if os.path.getsize(path) > _MAX_FILE_BYTES:
            raise ConfigError(f"{path} is over 1 MiB, too large for a configuration file.")
        text = Path(path).read_text(encoding="utf-8")
        if text.startswith(_BYTE_ORDER_MARK):
            _warn_once(f"TF Serving refuses {path}. Save it as UTF-8 without a byte-order mark")
        return text_format.Parse(text.removeprefix(_BYTE_ORDER_MARK), message)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except (text_format.ParseError, RecursionError) as error:
        cause = str(error)[:300]
        if is_secret:  # The parser quotes the text.
            line = error.GetLine() if isinstance(error, text_format.ParseError) else None
            cause = f"see line {line or 1}. Write each line break in a PEM text as \\n."
        raise ConfigError(f"{path} is not a text {message.DESCRIPTOR.name}: {cause}") from None


def _new_message(name: str) -> Any:
    file = FileDescriptorProto(name="config.proto", dependency=[wrappers_pb2.DESCRIPTOR.name])
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for number, (field_name, kind) in enumerate(fields.items(), start=1):
            message.field.add(name=field_name, number=number, **kind)
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(wrappers_pb2.DESCRIPTOR.serialized_pb)
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))()
