"""Programs for four devices give, on TensorFlow's one, what JAX gives on four."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from jax.experimental.scheduling_groups import scheduling_group
from jax.experimental.xla_metadata import set_xla_metadata
from tensorflow.compiler.xla import xla_data_pb2

import jax2tf
from tests.jax2tf.helpers import Spec, assert_close, gradient, hlo, jax_gradient, operations, staged

AXES = ("a", "b")
X = np.sin(np.arange(32, dtype=np.float32)).reshape(8, 4)
MESH = jax.make_mesh((2, 2), AXES, (jax.sharding.AxisType.Auto,) * 2)
_ROWS = jax.NamedSharding(MESH, P(AXES))
_BLOCKS = {"mesh": MESH, "in_specs": P("a", "b"), "out_specs": P("a", "b")}
_GROUPS = [[0, 3], [2, 1]]


def _collectives(x):
    return (
        lax.psum(x, "a") + lax.pmean(x * x, AXES),
        lax.all_gather(x, "b", axis=1, tiled=True),
        lax.all_gather(x, "a")[1],
        lax.psum_scatter(x, "a", scatter_dimension=0, tiled=True),
        lax.all_to_all(x, "b", 0, 1, tiled=True),
        lax.ppermute(x, "a", [(0, 1)]),
        x * lax.axis_index(AXES),
    )


def _groups(x):
    top = lax.pmax(lax.stop_gradient(x), AXES, axis_index_groups=_GROUPS)
    return top * lax.all_gather(x, AXES, axis_index_groups=_GROUPS, tiled=True)[1:5]


def _ring(x):
    def step(block, _):
        block = lax.cond(block.sum() > 0, jnp.cos, jnp.tanh, block)
        return lax.ppermute(block, "b", [(0, 1), (1, 0)]), None

    count = lax.while_loop(lambda n: n < 5, lambda n: n + lax.psum(jnp.int32(1), "a"), 0)
    return lax.scan(step, x, length=3)[0] * count


def _matmul(x):
    specs = {"in_specs": (P("a", "b"), P("b")), "out_specs": P("a")}
    return jax.shard_map(lambda u, v: lax.psum(u @ v, "b"), mesh=MESH, **specs)(x, x.T)


def _pmap(x):
    return jax.pmap(lambda x: x / lax.pmean(x * x, "i") + lax.axis_index("i"), "i")(x[:4])


PROGRAMS = {
    "sharded jit": jax.jit(lambda x: x @ x.T, in_shardings=_ROWS, out_shardings=_ROWS),
    "collectives": jax.shard_map(_collectives, **_BLOCKS),
    "groups": jax.shard_map(_groups, **_BLOCKS, check_vma=False),
    "control flow": jax.shard_map(_ring, **_BLOCKS),
    "matmul": _matmul,
    "pmap": _pmap,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_gradients(name):
    program = PROGRAMS[name]
    fn = jax2tf.convert(program)
    want = jax.jit(lambda x: (program(x), jax_gradient(program)(x)))(X)
    assert_close(staged(lambda x: (fn(x), gradient(fn)(x)))(X), want)


def test_explicit_sharding_and_a_gradient_taken_outside_its_mesh(backend):
    def program(x):
        y = jax.sharding.reshard(x, P("a", "b")) * 2
        return jax.shard_map(lambda v: lax.psum(jnp.sin(v), "a"), out_specs=P(None, "b"))(y)

    def under_mesh(x):
        with jax.set_mesh(jax.make_mesh((2, 2), AXES)):
            return jax2tf.convert(program, backend=backend)(x)

    assert_close(under_mesh(X), np.sin(2 * X[:4]) + np.sin(2 * X[4:]))
    assert_close(gradient(under_mesh)(X), 2 * np.cos(2 * X))


def test_closed_over_weights_that_are_explicitly_sharded():
    weights = jax.device_put(X, jax.NamedSharding(jax.make_mesh((2, 2), AXES), P("a")))
    assert_close(jax2tf.convert(lambda x: x * weights)(X), X * X)


def test_a_sharded_jit_runs_eagerly():
    assert_close(jax2tf.convert(PROGRAMS["sharded jit"])(X), X @ X.T)


def test_arguments_results_and_cotangents_are_annotated():
    fn = gradient(jax2tf.convert(PROGRAMS["sharded jit"]))
    annotations = operations(fn, Spec(X.shape), of_type="XlaSharding")
    assert len(annotations) == 5
    for op in annotations:
        listed, compact = (
            xla_data_pb2.OpSharding.FromString(op.get_attr(name))
            for name in ("_XlaSharding", "_XlaShardingV2")
        )
        assert listed.tile_assignment_dimensions == compact.tile_assignment_dimensions == [4, 1]
        assert (listed.tile_assignment_devices, compact.iota_reshape_dims) == ([0, 1, 2, 3], [4])


def test_names_and_metadata_inside_a_shard_map_reach_xla():
    def body(x):
        with jax.named_scope("block"), set_xla_metadata(origin="attention"):
            x = jnp.sin(x)
        return scheduling_group("overlap")(lambda x: jax.lax.psum(x, "a") * 2)(x)

    mesh = jax.sharding.AbstractMesh((2,), ("a",), (jax.sharding.AxisType.Auto,))
    fn = jax2tf.convert(jax.shard_map(body, mesh=mesh, in_specs=jax.P("a"), out_specs=jax.P()))
    assert_close(fn(X), 2 * (np.sin(X[:4]) + np.sin(X[4:])))
    text = hlo(fn, X)
    assert all(part in text for part in ("block", 'origin="attention"', 'group="overlap"'))


def test_a_shard_map_keeps_its_layout_and_on_tpus_its_collectives():
    assert "devices=[2,2]" in hlo(jax2tf.convert(PROGRAMS["matmul"]), X)
    unchecked = [jax2tf.DisabledSafetyCheck.platform()]
    for_tpu = jax2tf.convert(
        PROGRAMS["matmul"],
        native_serialization_platforms=["tpu"],
        native_serialization_disabled_checks=unchecked,
    )
    assert "all-reduce" in hlo(for_tpu, X)


def test_a_setting_within_a_shard_map_holds(backend):
    def noise(x):
        with jax.threefry_partitionable(False):
            return x + jax.random.uniform(jax.random.key(0), x.shape)

    fn = jax.shard_map(noise, **_BLOCKS)
    assert_close(jax2tf.convert(fn, backend=backend)(X), jax.jit(fn)(X))
