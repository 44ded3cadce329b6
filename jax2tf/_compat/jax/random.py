"""JAX's own definitions of its random primitives, as functions of the keys' uint32 words."""

import functools
import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax._src.random import core, prng

type Definition = Callable[..., Any]

DEFINED = (
    *("random_seed", "random_split", "random_fold_in", "random_bits", "raw_bits"),
    *("random_gamma", "random_poisson", "philox2x32", "philox4x32", "threefry4x32"),
)


def definition(name: str, in_avals: Sequence[Any], params: Mapping[str, Any]) -> Definition:
    """A JAX function that computes the primitive, with no typed key among its operands."""
    params = {key: value for key, value in params.items() if key != "out_sharding"}
    keys = in_avals[0]
    match name:
        case "random_seed":
            return functools.partial(prng.random_seed_impl_base, **params)
        case "random_fold_in":
            return lambda words, data: prng.random_fold_in_impl_base(
                keys.dtype._impl, words, data, keys.shape
            )
        case "random_split" | "random_bits" | "raw_bits":
            base = getattr(prng, f"{name}_impl_base")
            return lambda words: base(keys.dtype._impl, words, keys.ndim, **params)
        case "random_gamma":
            return lambda words, alpha: core._gamma_impl_local(
                prng.random_wrap(words, impl=keys.dtype._impl), alpha, use_vmap=True, **params
            )
        case "random_poisson":
            return lambda words, rate: core._poisson_impl_local(
                prng.random_wrap(words, impl=keys.dtype._impl), rate, **params
            )
    return block_cipher(name)


def block_cipher(name: str) -> Definition:
    """The function of key words, then counter words, behind a generator such as "philox4x32"."""
    module = importlib.import_module(f"jax._src.random.{name}")
    if name == "threefry2x32":
        return module.threefry2x32_p.bind
    return getattr(module, f"_{name}_lowering")
