"""`shard_map` and `pmap` on one device: each mesh axis becomes an axis of `jax.vmap`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._base.rerun import rerun
from .._compat.jax.high_level import expanded
from .._compat.jax.jaxprs import NO_MESH


def on_one_device(
    *operands: jax.Array,
    jaxpr: Any,
    mesh: Any,
    in_specs: Sequence[Any],
    out_specs: Sequence[Any],
    newly_manual_axes: frozenset[Any],
    **_: Any,
) -> list[jax.Array]:
    """What the `shard_map` primitive with these parameters computes."""
    axes = [axis for axis in mesh.axis_names if axis in newly_manual_axes]

    def per_device() -> list[jax.Array]:
        blocks = [_block(x, spec, axes) for x, spec in zip(operands, in_specs, strict=True)]
        results = rerun(expanded(jaxpr), blocks, _REPLACEMENTS, unsharded=True)
        return [_whole(x, spec, axes) for x, spec in zip(results, out_specs, strict=True)]

    def first_device(fn: Callable[[], Any], axis: Any) -> list[jax.Array]:
        mapped = jax.vmap(fn, axis_name=_mapped(axis), axis_size=mesh.shape[axis])
        return [lax.index_in_dim(x, 0, keepdims=False) for x in mapped()]

    run = per_device
    for axis in axes:
        run = functools.partial(first_device, run, axis)
    with jax.sharding.use_abstract_mesh(NO_MESH):
        return run()


def _mapped(axis: Any) -> str:
    return f"devices along {axis}"


def _names(axes: Any) -> list[Any]:
    return list(axes) if isinstance(axes, tuple | list) else [axes]


def _position(axes: Any) -> jax.Array:
    return lax.axis_index(tuple(map(_mapped, _names(axes))))


def _count(axes: Any) -> int:
    return math.prod(lax.axis_size(_mapped(axis)) for axis in _names(axes))


def _splits(spec: Any, manual: Sequence[Any]) -> list[tuple[int, list[Any]]]:
    """Each dimension that `spec` splits, with the mesh axes that it is split over."""
    entries = ([axis for axis in _names(entry) if axis in manual] for entry in spec.partitions)
    return [(dimension, axes) for dimension, axes in enumerate(entries) if axes]


def _block(x: jax.Array, spec: Any, manual: Sequence[Any]) -> jax.Array:
    for dimension, axes in _splits(spec, manual):
        x = _part(x, dimension, _count(axes), _position(axes))
    if spec.unreduced:
        x = jnp.where(_position(list(spec.unreduced)) == 0, x, jnp.zeros_like(x))
    return x


def _whole(x: jax.Array, spec: Any, manual: Sequence[Any]) -> jax.Array:
    if spec.unreduced:
        x = _reduce(lax.reduce_sum, x, axes=list(spec.unreduced))
    for dimension, axes in _splits(spec, manual):
        x = _all_gather(x, axis_name=axes, all_gather_dimension=dimension, tiled=True)
    return x


def _part(x: jax.Array, dimension: int, count: int, index: jax.Array) -> jax.Array:
    size = x.shape[dimension] // count
    parts = x.reshape(*x.shape[:dimension], count, size, *x.shape[dimension + 1 :])
    return lax.dynamic_index_in_dim(parts, index, dimension, keepdims=False)


def _peers(x: jax.Array, axes: Any, groups: Any = None) -> tuple[jax.Array, jax.Array]:
    """The `x` of each device in this one's group, stacked, and this one's place among them."""
    stacked = jnp.asarray(x)[None]
    for axis in reversed(_names(axes)):
        # vmap gathers only what varies along its axis.
        varying = jnp.where(_position(axis) >= 0, stacked, stacked)
        stacked = lax.all_gather(varying, _mapped(axis), tiled=True)
    position = _position(axes)
    if groups is None:
        return stacked, position
    table = np.array(groups, np.int32)
    group, place = np.divmod(np.argsort(table, axis=None).astype(np.int32), table.shape[1])
    return stacked[jnp.asarray(table[group])[position]], jnp.asarray(place)[position]


def _reduce(
    reduce: Callable[..., jax.Array],
    x: jax.Array,
    *,
    axes: Sequence[Any],
    axis_index_groups: Any = None,
    **_: Any,
) -> jax.Array:
    # Under the user's own vmap, some of the named axes have become axes of the array.
    x = reduce(x, [axis for axis in axes if isinstance(axis, int)])
    named = [axis for axis in axes if not isinstance(axis, int)]
    return reduce(_peers(x, named, axis_index_groups)[0], [0]) if named else x


def _all_gather(
    x: jax.Array,
    *,
    axis_name: Any,
    all_gather_dimension: int,
    tiled: bool,
    axis_index_groups: Any = None,
    **_: Any,
) -> jax.Array:
    stacked = jnp.moveaxis(_peers(x, axis_name, axis_index_groups)[0], 0, all_gather_dimension)
    return _joined(stacked, all_gather_dimension) if tiled else stacked


def _joined(x: jax.Array, dimension: int) -> jax.Array:
    return lax.collapse(x, dimension, dimension + 2)


def _reduce_scatter(
    x: jax.Array,
    *,
    axis_name: Any,
    scatter_dimension: int,
    tiled: bool,
    axis_index_groups: Any = None,
    **_: Any,
) -> jax.Array:
    stacked, place = _peers(x, axis_name, axis_index_groups)
    part = _part(lax.reduce_sum(stacked, [0]), scatter_dimension, len(stacked), place)
    return part if tiled else part.squeeze(scatter_dimension)


def _all_to_all(
    x: jax.Array,
    *,
    axis_name: Any,
    split_axis: int,
    concat_axis: int,
    axis_index_groups: Any,
    **_: Any,
) -> jax.Array:
    stacked, place = _peers(x, axis_name, axis_index_groups)
    received = _part(stacked, split_axis + 1, len(stacked), place)
    return _joined(jnp.moveaxis(received, 0, concat_axis), concat_axis)


def _permute(x: jax.Array, *, axis_name: Any, perm: Sequence[tuple[int, int]]) -> jax.Array:
    stacked, place = _peers(x, axis_name)
    senders = {receiver: sender for sender, receiver in perm}
    sender = jnp.array([senders.get(index, -1) for index in range(len(stacked))])[place]
    return jnp.where(sender >= 0, stacked[sender], jnp.zeros_like(x))


_FORMS: dict[str, Callable[..., Any]] = {
    "shard_map": on_one_device,
    "axis_index": lambda *, axis_name: _position(axis_name),
    "psum psum_invariant unreduced_psum": functools.partial(_reduce, lax.reduce_sum),
    "pmax unreduced_pmax": functools.partial(_reduce, lax.reduce_max),
    "pmin unreduced_pmin": functools.partial(_reduce, lax.reduce_min),
    "all_gather all_gather_invariant all_gather_reduced": _all_gather,
    "reduce_scatter unreduced_reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
    "ppermute": _permute,
    "pbroadcast": lambda x, *, axis_name, source: _peers(x, axis_name)[0][source],
    "pvary preduced reduced_vary_cast_p vary_unreduced_cast_p": lambda *xs, **_: xs,
    "device_put reshard sharding_constraint": lambda *xs, **_: xs,
}
_REPLACEMENTS = {name: form for names, form in _FORMS.items() for name in names.split()}
