"""The choices that a SavedModel is written with."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

from jax2tf._xla import Target

from .xla_shapes import Shape

type Backend = Literal["auto", "tf", "xla"]


@dataclasses.dataclass(frozen=True)
class SaveSettings:
    backend: Backend
    target: Target
    precision: Literal["bfloat16", "int8"] | None = None
    trainable: bool = False
    batch_buckets: Sequence[int] = ()
    has_xla_forms: bool = True
    # By signature, the declared shapes that XLA serves. One that is left out follows the estimate.
    xla_shapes: Mapping[str, Collection[Shape]] = dataclasses.field(default_factory=dict)
