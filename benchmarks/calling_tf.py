"""TensorFlow inside JAX: the overhead of one call, and training a loaded model."""

import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np
import tensorflow as tf
from jax.experimental import jax2tf as upstream

import jax2tf
from benchmarks import harness

BRIDGES = {"jax2tf": jax2tf, "upstream": upstream}
_CLASSES = 10


def run() -> Iterator[harness.Row]:
    yield from tiny_calls()
    yield live_weights()
    yield training_step("convnet", convnet, (16, 32, 32, 3))
    yield training_step("attention", attention, (16, 64, 64))
    yield training_step("LSTM", keras.layers.LSTM(64), (16, 32, 64))


def normal(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def finished(fn: Callable[..., Any], *args: Any) -> harness.Call:
    return lambda: jax.block_until_ready(fn(*args))


def tiny_calls() -> Iterator[harness.Row]:
    x = jnp.arange(8.0)
    tiny = lambda v: tf.reduce_sum(tf.sin(v))
    sides = {
        "jax2tf": finished(jax.jit(jax2tf.call_tf(tiny)), x),
        "upstream": finished(jax.jit(upstream.call_tf(tiny, has_side_effects=False)), x),
        "upstream by default": finished(jax.jit(upstream.call_tf(tiny)), x),
    }
    note = "upstream has has_side_effects=False"
    yield harness.compare("call_tf, tiny, jitted", sides, np.sin(x).sum(), target=2, note=note)
    for work, fn, transform, expected, target in [
        ("eager", tiny, lambda fn: fn, np.sin(x).sum(), 3),
        ("eager gradient", tiny, jax.grad, np.cos(x), 2),
        ("eager gradient of a tf.function", tf.function(tiny), jax.grad, np.cos(x), 2),
    ]:
        sides = {name: finished(transform(b.call_tf(fn)), x) for name, b in BRIDGES.items()}
        yield harness.compare(f"call_tf, tiny, {work}", sides, expected, target=target)


def live_weights() -> harness.Row:
    """A copy of the weights on each call would take several times as long as the product."""
    weights, x = tf.Variable(normal(5000, 5000)), jnp.ones((1, 5000))
    product = tf.function(lambda v: v @ weights, autograph=False)
    tensor = tf.constant(np.asarray(x))
    sides = {
        "jax2tf": finished(jax.jit(jax2tf.call_tf(product)), x),
        "tf.function": lambda: product(tensor),
    }
    return harness.compare("call_tf, 100 MB of live weights, jitted", sides, product(tensor))


def convnet(x: Any) -> Any:
    for width in (16, 32, 64):
        x = keras.layers.Conv2D(width, 3, strides=2, padding="same")(x)
        x = keras.layers.ReLU()(keras.layers.BatchNormalization()(x))
    return keras.layers.GlobalAveragePooling2D()(x)


def attention(x: Any) -> Any:
    x = keras.layers.LayerNormalization()(x + keras.layers.MultiHeadAttention(4, 16)(x, x))
    return keras.layers.GlobalAveragePooling1D()(keras.layers.Dense(128, "gelu")(x))


def training_step(name: str, body: Callable[..., Any], shape: tuple[int, ...]) -> harness.Row:
    """One jitted step of gradient descent on a Keras model's SavedModel."""
    keras.utils.set_random_seed(0)
    inputs, x = keras.Input(shape[1:]), jnp.asarray(normal(*shape))
    with tempfile.TemporaryDirectory() as folder:
        keras.Model(inputs, keras.layers.Dense(_CLASSES)(body(inputs))).export(
            folder, verbose=False
        )
        model, loaded = jax2tf.load(folder), tf.saved_model.load(folder)

    def step_of(apply: Callable[..., Any], params: Any) -> harness.Call:
        @jax.jit
        def step(params: Any, x: jax.Array) -> Any:
            loss, grads = jax.value_and_grad(lambda p: jnp.mean(apply(p, x) ** 2))(params)
            norm = sum(jnp.vdot(grad, grad) for grad in jax.tree.leaves(grads))
            return (loss, norm), jax.tree.map(lambda p, g: p - 0.01 * g, params, grads)

        return lambda: jax.block_until_ready(step(params, x))[0]

    ours = lambda params, x: model.apply(params, model.state, x)[0]
    sides = {"jax2tf": step_of(ours, model.params)}
    with harness.surviving(f"{name}, tf2jax"):
        sides["tf2jax"] = step_of(*through_tf2jax(loaded, x))
    with harness.surviving(f"{name}, upstream"):
        sides["upstream"] = step_of(*through_upstream(loaded))
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(loaded.serve(np.asarray(x)) ** 2)
    norm = tf.linalg.global_norm(tape.gradient(loss, list(loaded.trainable_variables))) ** 2
    work = f"training step, loaded {name}"
    return harness.compare(work, sides, (loss, norm), tolerance=1e-3, target=1)


def through_tf2jax(loaded: Any, x: jax.Array) -> tuple[Callable[..., Any], Any]:
    import tf2jax

    fn, values = tf2jax.convert(loaded.serve, np.asarray(x))
    params = {name: jnp.asarray(v) for name, v in values.items() if v.trainable}
    return lambda params, x: fn({**values, **params}, x)[0], params


def through_upstream(loaded: Any) -> tuple[Callable[..., Any], Any]:
    """Upstream has no gradients for captured variables, so they are frozen and fed as tensors."""
    from tensorflow.python.framework import convert_to_constants

    (concrete,) = loaded.serve.concrete_functions
    graph = convert_to_constants.convert_variables_to_constants_v2(concrete, False).graph
    by_handle = {id(v.handle): v for v in loaded.trainable_variables}
    params = {
        tensor.name: jnp.asarray(by_handle[id(handle)].numpy())
        for handle, tensor in zip(concrete.captured_inputs, concrete.inputs[1:])
        if id(handle) in by_handle
    }

    @tf.function(autograph=False)
    def fed(params: Any, x: tf.Tensor) -> tf.Tensor:
        feeds = {**params, graph.inputs[0].name: x}
        return tf.import_graph_def(graph.as_graph_def(), feeds, [graph.outputs[0].name])[0]

    declared = lambda x: jax.ShapeDtypeStruct((len(x), _CLASSES), x.dtype)

    def apply(params: Any, x: jax.Array) -> jax.Array:
        call = upstream.call_tf(fed, output_shape_dtype=declared(x), has_side_effects=False)
        return call(params, x)

    return apply, params
