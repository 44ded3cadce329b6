"""The facts that `save` keeps in a JSON file beside the graph, in every format so far."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from jax2tf._base.errors import ModelError
from jax2tf._base.types import StrPath

from .engines import Choice

# Raise it when a reader of the present format would misread the new one.
FORMAT_VERSION = 3
METADATA_FILE = "assets.extra/jax2tf.json"


@dataclasses.dataclass(frozen=True)
class XlaFormMetadata:
    """What a signature's XLA form serves, where XLA runs. Plain ops answer all else."""

    shapes: list[dict[str, int]]  # the value of each dimension variable
    gains: list[float]  # for each shape, an estimate of the plain ops' time over XLA's
    pads: bool  # whether other batches may be padded to these shapes


@dataclasses.dataclass(frozen=True)
class SignatureMetadata:
    inputs: list[str]  # in the order of the function's flattened arguments
    outputs: list[str]
    stateful: bool
    largest_error: float | None  # None if no output was compared
    xla_form: XlaFormMetadata | None
    seen_to_mix_rows: bool = False  # on samples, by a release that had no proof


@dataclasses.dataclass(frozen=True)
class Metadata:
    """What `save` knows about a model that the graph does not tell."""

    backend: str
    reason: str
    precision: str | None
    trainable: bool
    min_tf_version: str
    batch_buckets: list[int]
    versions: dict[str, str]
    signatures: dict[str, SignatureMetadata]
    warnings: list[str]
    choices: list[Choice] = dataclasses.field(default_factory=list)  # of backend="fastest"
    lite_digest: str | None = None  # if the model has a TFLite form
    relative_error: float | None = None  # these two, if it has a lower precision
    changed_labels: float | None = None
    format_version: int = FORMAT_VERSION


def read_metadata(path: StrPath) -> Metadata | None:
    """The metadata that `save` wrote, or None for a model from elsewhere."""
    file = Path(path, METADATA_FILE)
    if not file.exists():
        return None
    try:
        fields = json.loads(file.read_bytes())
        if fields["format_version"] == 1:
            fields = _from_format_1(fields)
        if fields["format_version"] == 2:
            fields = _from_format_2(fields)
        if fields["format_version"] <= FORMAT_VERSION:
            signatures = {name: _signature(entry) for name, entry in fields["signatures"].items()}
            choices = [_from_fields(Choice, entry) for entry in fields.get("choices", ())]
            return _from_fields(Metadata, fields | {"signatures": signatures, "choices": choices})
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ModelError(f"'{file}' is truncated or corrupt ({error!r:.200}).") from None
    raise ModelError(
        f"'{path}' was written by a newer jax2tf: its metadata has format version "
        f"{fields['format_version']}, and this release reads up to {FORMAT_VERSION}. "
        "Upgrade jax2tf."
    )


def _from_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Its `rows_independent` came from samples, so it counts only where it is False."""
    warnings = []
    for name, facts in fields["signatures"].items():
        facts["seen_to_mix_rows"] = not facts["rows_independent"]
        warnings += [sensitive_warning(name, output) for output in facts["sensitive_outputs"]]
        if facts["largest_error"] is None:
            warnings.append(
                f"signature '{name}' draws random numbers in TensorFlow, so only the shapes and "
                "dtypes of its outputs were compared with JAX."
            )
    return fields | {"warnings": warnings, "format_version": 2}


def _from_format_2(fields: dict[str, Any]) -> dict[str, Any]:
    """Its signatures have one form each."""
    signatures = {name: facts | {"xla_form": None} for name, facts in fields["signatures"].items()}
    return fields | {"signatures": signatures, "format_version": 3}


def _signature(fields: dict[str, Any]) -> SignatureMetadata:
    xla_form = fields["xla_form"] and _from_fields(XlaFormMetadata, fields["xla_form"])
    return _from_fields(SignatureMetadata, fields | {"xla_form": xla_form})


def sensitive_warning(signature: str, output: str) -> str:
    return (
        f"output '{output}' of signature '{signature}' differs from JAX, but only where JAX's own "
        "value turns on rounding, or on the sign or order of eigenvectors."
    )


def write_metadata(path: Path, metadata: Metadata) -> None:
    file = path / METADATA_FILE
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(dataclasses.asdict(metadata), indent=2) + "\n")


def _from_fields[T: (Metadata, SignatureMetadata, XlaFormMetadata, Choice)](
    cls: type[T], fields: dict[str, Any]
) -> T:
    """Ignores unknown fields, so that later releases can add some within one format version."""
    known = {field.name for field in dataclasses.fields(cls)}
    return cls(**{name: value for name, value in fields.items() if name in known})
