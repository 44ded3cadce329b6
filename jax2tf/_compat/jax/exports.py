"""Tracing, caching and exporting with JAX."""

import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import tensorflow as tf
from jax._src import core, sharding_impls, source_info_util, tree_util
from jax._src.export import shape_poly
from jax._src.export.shape_poly import PolyShape
from jax._src.interpreters import mlir
from jax._src.util import weakref_lru_cache

__all__ = ["PolyShape", "weakref_lru_cache"]

type LoweringRule = Callable[..., Any]

# The source lines in JAX's errors are then the user's.
for _folder in (Path(__file__).parents[2] / "_convert", Path(tf.__file__).parent):
    source_info_util.register_exclusion(f"{_folder}{os.sep}")


def other_config() -> Hashable:
    """The settings that change an exported module, but are not in the key of JAX's caches."""
    config: Any = jax.config
    return config.jax_export_calling_convention_version, config.jax_default_prng_impl


def uses_shardy() -> bool:
    config: Any = jax.config
    return config.jax_use_shardy_partitioner


def outside_transformations() -> bool:
    """Also true while `call_tf` traces its function, which it does in JAX's `eval_context`."""
    return core.trace_ctx.trace is core.eval_trace


def prefix_error(prefix: Any, tree: Any, is_leaf: Callable[[Any], bool], name: str) -> Exception:
    """JAX's account of why `prefix` is no prefix of `tree`."""
    return tree_util.prefix_errors(prefix, tree, is_leaf)[0](name)


def explicit_constraints(scope: Any) -> Iterator[tuple[str, Any, bool]]:
    """Each constraint's text, its left side less its right side, and whether it is an equality."""
    for constraint in scope._explicit_constraints:
        yield constraint.debug_str, constraint.diff, constraint.cmp == shape_poly.Comparator.EQ


def export(
    jitted: Any,
    specs: Sequence[Any],
    platforms: Sequence[str],
    disabled_checks: Sequence[jax.export.DisabledSafetyCheck],
    rules: Mapping[Any, LoweringRule],
) -> jax.export.Exported:
    """`jax.export.export`, with `rules` in place of JAX's own lowerings of those primitives."""
    return jax.export.export(
        jitted,
        platforms=platforms,
        disabled_checks=disabled_checks,
        _override_lowering_rules=tuple(rules.items()),
    )(*specs)


def primitives_by_name() -> dict[str, Any]:
    """Every primitive that JAX can lower."""
    tables = [mlir._lowerings, *mlir._platform_specific_lowerings.values()]
    return {primitive.name: primitive for table in tables for primitive in table}


def stock_lowering(primitive: Any, platform: str | None = None) -> Any:
    """JAX's own rule for `platform`, or else the one that it uses on any platform."""
    entry = mlir._platform_specific_lowerings.get(platform or "", {}).get(primitive)
    entry = entry or mlir._lowerings.get(primitive)
    return entry and entry.rule


def except_on_tpu(primitive: Any, rule: LoweringRule) -> LoweringRule:
    """A lowering that uses `rule`, but leaves TPUs to JAX where it has a rule for them."""
    on_tpu = stock_lowering(primitive, "tpu")

    def lowering(ctx: Any, *args: Any, **params: Any) -> Any:
        own = {"tpu": on_tpu} if on_tpu else {}
        return mlir.lower_per_platform(ctx, primitive.name, own, rule, frozenset(), *args, **params)

    return lowering


def specified(sharding: Any) -> Any:
    """A sharding from the parameters of a `jit`, or None where that gives none."""
    return None if isinstance(sharding, sharding_impls.UnspecifiedValue) else sharding


def boundary_shardings(exported: jax.export.Exported) -> tuple[list[Any], list[Any]]:
    """The named sharding, or None, of each argument and each result."""
    return list(exported._in_named_shardings), list(exported._out_named_shardings)


def serialized_sharding(sharding: Any, rank: int) -> tuple[bytes, bytes]:
    """A sharding as XLA's OpSharding message: with its devices listed, and in the compact form."""
    hlo = sharding._to_xla_hlo_sharding(rank)
    listed = hlo.to_proto()
    if listed.iota_reshape_dims:
        listed.tile_assignment_devices = list(hlo.tile_assignment_devices())
        listed.iota_reshape_dims = listed.iota_transpose_perm = []
    return listed.SerializeToString(), hlo.to_proto().SerializeToString()
