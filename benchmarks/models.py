"""Steady-state speed of each model family, through a loaded SavedModel."""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterator
from functools import partial

import cpuinfo
import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax.experimental import jax2tf as upstream

import jax2tf
from benchmarks._contest import WITHOUT_XLA, Contest, export_ahead, jitted
from benchmarks._model import Model
from benchmarks.families import FAMILIES, HELD_OUT, select
from benchmarks.harness import Row, compare

MATMUL_SIZE = 2048
BFLOAT16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}


def run(*names: str) -> Iterator[Row]:
    """Times the families or models that are named, or else all."""
    export_ahead(name for _, name in select(names))
    product = large_matmul()
    peak = 2 * MATMUL_SIZE**3 / product.costs["best"]
    yield dataclasses.replace(product, note=f"the machine's peak: {peak / 1e9:.0f} GFLOP/s")

    declared: dict[str, list[Row]] = defaultdict(list)
    for family, name in select(names):
        model = FAMILIES[family][name]()
        contest = Contest(name, model)
        ours = contest.save()
        for batch in model.batches:
            row = contest.race(ours, batch, both_forms=True, target=0.95)
            declared[family].append(row)
            yield with_share_of_peak(row, model.flops(batch) / peak) if model.dense else row
        yield contest.race(ours, round(0.6 * model.batches[-1]), "not declared", target=0.8)
        if family == "depthwise":
            yield from through_xla_alone(contest)
        if model.dense and not BFLOAT16_FLAGS.isdisjoint(cpuinfo.get_cpu_info()["flags"]):
            yield in_bfloat16(contest)
    if not names:
        tuned = [rows for family, rows in declared.items() if family not in HELD_OUT]
        yield geometric_mean("the families", tuned, target=1.6)
        yield geometric_mean("the held-out models", [declared[name] for name in HELD_OUT], target=2)


def with_share_of_peak(row: Row, least_seconds: float) -> Row:
    share = f"{least_seconds / row.costs['jax2tf']:.0%} of the matmul peak"
    return dataclasses.replace(row, note="; ".join(filter(None, [share, row.note])))


def geometric_mean(name: str, families: Collection[list[Row]], target: float) -> Row:
    def relative_cost(side: str) -> float:
        return statistics.geometric_mean(
            statistics.geometric_mean(row.costs[side] / row.costs["jax2tf"] for row in rows)
            for rows in families
        )

    costs = {side: relative_cost(side) for side in ("jax2tf", "upstream", WITHOUT_XLA)}
    return Row(f"declared shapes, geometric mean over {name}", costs, "relative", target)


def through_xla_alone(contest: Contest) -> Iterator[Row]:
    model, batch = contest.model, contest.model.batches[0]
    ours = contest.save(backend="xla")
    for size in model.batches:
        yield contest.race(ours, size, 'backend="xla"', target=4)

    weights = jax.tree.map(tf.Variable, model.params)
    inputs = [tf.constant(array) for array in model.example(batch)]
    sides = {}
    for side, bridge in (("jax2tf", jax2tf), ("upstream", upstream)):
        function = tf.function(
            partial(bridge.convert(model.fn), weights), autograph=False, jit_compile=True
        )
        sides[side] = partial(function, *inputs)
    work = f"{contest.name}, batch {batch}, convert in a tf.function"
    yield compare(work, sides, contest.expected(batch), target=4)


def in_bfloat16(contest: Contest) -> Row:
    """Upstream has no such option, so it also gets the whole model cast to bfloat16."""
    model = contest.model

    def narrow(x: jax.Array) -> jax.Array:
        return x.astype(jnp.bfloat16) if x.dtype == jnp.float32 else x

    def narrowed(params: object, *inputs: jax.Array) -> object:
        outputs = model.fn(params, *map(narrow, inputs))
        return jax.tree.map(lambda y: y.astype(jnp.float32), outputs)

    cast: Model = dataclasses.replace(model, fn=narrowed, params=jax.tree.map(narrow, model.params))
    both = Contest(contest.name, model)
    both.upstream += Contest(f"{contest.name}-bfloat16", cast).upstream
    ours = contest.save(precision="bfloat16")
    return both.race(ours, model.batches[-1], 'precision="bfloat16"', tolerance=0.05, target=2)


def large_matmul() -> Row:
    """The quicker of TensorFlow and JAX at the one thing that both do best."""
    a, b = np.random.default_rng(0).standard_normal((2, MATMUL_SIZE, MATMUL_SIZE), np.float32)
    calls = [partial(tf.matmul, tf.constant(a), tf.constant(b)), *jitted(jax.numpy.matmul, a, [b])]
    return compare(f"float32 matmul, {MATMUL_SIZE} square", {"best": calls}, a @ b)
