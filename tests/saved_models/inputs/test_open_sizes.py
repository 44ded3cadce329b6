"""Which open sizes are one, which are separate, and what a function that needs them fixed gets."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax._src.numpy.hijax import searchsorted  # as it is without our replacement

import jax2tf
from jax2tf.saved_models.capture.traced_signature import TracedSignature
from tests.support.saving import assert_same, floats, reloaded

VECTOR, MATRIX = tf.TensorSpec([None]), tf.TensorSpec([None, None])


def shapes(fn, inputs, **options):
    function = TracedSignature("f", jax2tf.Signature(fn, inputs, **options))
    return [", ".join(map(str, aval.shape)) for aval in function.avals]


def test_nodes_and_edges_are_separate_sizes(tmp_path):
    def gather(nodes, senders, receivers):
        return jax.ops.segment_sum(nodes[senders], receivers, nodes.shape[0])

    def graph(nodes, edges):
        return floats(nodes, 2), *np.random.default_rng(0).integers(0, nodes, (2, edges), np.int32)

    inputs = [tf.TensorSpec([None, 2]), *[tf.TensorSpec([None], tf.int32)] * 2]
    examples = [graph(3, 3), graph(4, 7)]
    model = reloaded(tmp_path, gather, inputs, examples=iter(examples))
    assert_same(model(*graph(6, 2)), jax.jit(gather)(*graph(6, 2)))
    with pytest.raises(tf.errors.InvalidArgumentError, match="input `receivers` has shape"):
        model(*graph(6, 2)[:2], np.int32([0]))
    assert shapes(gather, inputs, examples=examples[:1]) == ["batch, 2", "batch", "batch"]
    with pytest.raises(jax2tf.ModelError, match="different leading sizes"):
        jax2tf.save(tmp_path, gather, inputs, examples=examples, independent_rows=True)


def test_another_axis_is_a_leading_size_only_if_the_examples_agree():
    fn, example = lambda links, nodes: links @ nodes, (floats(2, 3), floats(3))
    assert shapes(fn, [MATRIX, VECTOR], examples=[example]) == ["batch, nodes_0", "nodes_0"]
    with pytest.raises(jax2tf.ShapeError, match="sizes left open"):
        shapes(fn, [MATRIX, VECTOR])


@pytest.mark.parametrize("cut", [jax.lax.slice_in_dim, jax.lax.dynamic_slice_in_dim])
def test_a_length_is_limited_to_the_table_that_lax_slices(cut):
    def fn(x):
        return x.sum(1) + cut(np.ones(16, np.float32), 0, x.shape[1] + 2).sum()

    function = TracedSignature("f", jax2tf.Signature(fn, [MATRIX]))
    function.operands([tf.ones([1, 14])])
    with pytest.raises(tf.errors.InvalidArgumentError, match="<= 16"):
        function.operands([tf.ones([1, 15])])


def prefixed(x):
    return jnp.pad(x, ((0, 0), (16, 0)))


@pytest.mark.parametrize(
    "fn, specs, lengths",
    [
        (lambda ids, mask: prefixed(ids) * prefixed(mask), None, ["ids_1", "ids_1"]),
        (lambda ids, mask: prefixed(ids) * mask, None, ["ids_1", "ids_1 + 16"]),
        (lambda ids, mask: ids * prefixed(mask), None, ["mask_1 + 16", "mask_1"]),
        (lambda ids, mask: ids * mask, ["batch, n + 16", None], ["n + 16", "n + 16"]),
        (lambda ids, mask: ids.ravel() * mask.ravel(), None, ["ids_1", "ids_1"]),
        (
            lambda ids, mask: (prefixed(ids) + jnp.ones(64)[: ids.shape[1] + 16]) * prefixed(mask),
            None,
            ["ids_1", "ids_1"],
        ),
    ],
)
def test_ids_and_their_mask_unify_beside_a_prefix(fn, specs, lengths):
    found = shapes(fn, [MATRIX] * 2, polymorphic_shapes=specs)
    assert found == [f"batch, {length}" for length in lengths]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "xla"])
def test_a_table_of_any_length_is_searched(tmp_path, backend):
    def search(table, x):
        return jnp.searchsorted(table, x), jax.vmap(jnp.interp, (0, None, None))(x, table, -table)

    model = reloaded(
        tmp_path, search, [VECTOR] * 2, examples=[(floats(2), floats(3))], backend=backend
    )
    for length in 1, 64:
        table, x = np.sort(floats(length)), 2 * floats(50, seed=1)
        want = np.searchsorted(table, x).astype(np.int32), np.float32(np.interp(x, table, -table))
        assert_same(model(table, x), want)


def test_a_search_in_64_bits_has_the_type_and_the_gradient_of_jax():
    def total(table, x):
        return jnp.searchsorted(table, x), jnp.interp(x, table, table**2).sum()

    table, x = tf.constant([0, 1, 3], tf.float64), tf.constant([0.5, 2], tf.float64)
    with jax.enable_x64(), tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(x)
        found, y = jax2tf.convert(total, polymorphic_shapes=["n", "m"], backend="tf")(table, x)
        assert found.dtype == jax.jit(total)(table.numpy(), x.numpy())[0].dtype
        assert tape.gradient(y, x).numpy().tolist() == [1, 4]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x / len(x),
        lambda x: x * np.sqrt(x.shape[1]),
        lambda x: [x[:, i] for i in range(x.shape[1])],
        lambda x: x @ np.ones((11, 3)),
        lambda x: x.reshape(-1, 7),
        lambda x: x.squeeze(1),
        lambda x: x * int(f"{x.shape[1]:d}"),
    ],
)
def test_a_function_that_needs_a_fixed_size_is_refused_at_its_line(fn):
    message = rf"test_open_sizes.py:{fn.__code__.co_firstlineno} cannot be traced .* 'x' \(batch"
    with pytest.raises(jax2tf.ShapeError, match=message):
        shapes(fn, [MATRIX])
    with pytest.raises(jax2tf.ShapeError, match=message):
        tf.function(jax2tf.convert(fn), autograph=False).get_concrete_function(MATRIX)


def test_a_failure_within_jax_after_tracing_has_its_line_too():
    fn = jax.jit(lambda x: searchsorted(x, x))
    line = fn.__wrapped__.__code__.co_firstlineno
    with pytest.raises(jax2tf.ShapeError, match=rf"test_open_sizes.py:{line} cannot be traced"):
        shapes(fn, [VECTOR])


def test_a_function_that_fails_at_any_size_keeps_its_error():
    with pytest.raises(jax.errors.TracerBoolConversionError):
        shapes(lambda x: x if x.sum() else -x, [MATRIX])
