"""TensorFlow functions of many families, each from one float32 matrix of SHAPE to one array."""

import functools

import jax
import numpy as np
import tensorflow as tf

import jax2tf

SHAPE = (4, 4)


def rand(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def assert_close(got, want, tolerance=1e-4):
    """Compares pytrees, relative to the largest value expected in each array."""
    for found, expected in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        found, expected = np.asarray(found), np.asarray(expected)
        assert found.shape == expected.shape
        margin = tolerance * max(np.abs(expected).max(initial=0), 1)
        np.testing.assert_allclose(found, expected, rtol=0, atol=margin)


def runs_on_host(tf_fn, *args):
    return "callback" in jax.jit(jax2tf.call_tf(tf_fn)).lower(*args).as_text()


KERNEL, MATRIX = rand(2, 2, 1, 2, seed=1), rand(4, 4, seed=2)


def image(x):
    return tf.reshape(x, [1, 4, 4, 1])


def positive_definite(x):
    return tf.matmul(x, x, transpose_b=True) + 4 * tf.eye(4)


@functools.cache
def table():
    with tf.init_scope():
        entries = tf.lookup.KeyValueTensorInitializer(["0", "1"], [2.0, 3.0])
        return tf.lookup.StaticHashTable(entries, 5.0)


@functools.cache
def weights():
    with tf.init_scope():
        return tf.Variable(MATRIX)


def counted_loop(x):
    step = lambda i, v: (i + 1, tf.sin(v) * x)
    return tf.while_loop(lambda i, _: i < 3, step, (0, x), maximum_iterations=3)[1]


def open_loop(x):
    return tf.while_loop(lambda v: tf.reduce_sum(v * v) > 1, lambda v: (tf.sin(v) / 2,), (x,))[0]


def tensor_array(x):
    rows = tf.TensorArray(tf.float32, 4)
    for i in range(4):
        rows = rows.write(i, x[3 - i] * x[i])
    return rows.stack()


def batch_norm(x):
    scale, offset = tf.constant([1.5, 0.5]), tf.constant([0.1, 0.2])
    return tf.compat.v1.nn.fused_batch_norm(tf.reshape(x, [2, 2, 2, 2]), scale, offset)[0]


@tf.custom_gradient
def softplus(x):
    return tf.math.log(1 + tf.exp(x)), lambda dy: dy * tf.sigmoid(x)


def png_round_trip(x):
    pixels = tf.cast(tf.clip_by_value(x * 40 + 128, 0, 255), tf.uint8)[..., None]
    decoded = tf.ensure_shape(tf.io.decode_png(tf.io.encode_png(pixels)), pixels.shape)
    return x * x * tf.cast(decoded, tf.float32)[..., 0] / 255


def checked(x):
    with tf.control_dependencies([tf.debugging.assert_less(x, 100.0)]):
        return tf.exp(x)


def python_code(x):
    return tf.ensure_shape(tf.py_function(lambda v: tf.sin(v) * v, [x], tf.float32), x.shape)


FUNCTIONS = {
    "math/sin": tf.sin,
    "math/erf": lambda x: tf.math.erf(x) * x,
    "math/lgamma": lambda x: tf.math.lgamma(x * x + 1),
    "math/logsumexp": lambda x: tf.reduce_logsumexp(x, 1),
    "math/cumsum": lambda x: tf.cumsum(x * x, 1, reverse=True),
    "math/variance": lambda x: tf.math.reduce_variance(x, 0),
    "math/einsum": lambda x: tf.einsum("ij,kj->ik", x, x),
    "math/segment_sum": lambda x: tf.math.unsorted_segment_sum(x * x, [0, 1, 0, 1], 2),
    "math/complex": lambda x: tf.abs(tf.exp(tf.complex(x, x * x)) + 3j),
    "array/gather": lambda x: tf.gather(x, [2, 0, 2]) ** 2,
    "array/pad": lambda x: tf.pad(x * x, [[1, 0], [0, 2]], "REFLECT"),
    "array/top_k": lambda x: tf.math.top_k(x, 2).values ** 2,
    "array/scatter": lambda x: tf.tensor_scatter_nd_add(x, [[1]], x[:1] ** 2),
    "nn/softmax": tf.nn.softmax,
    "nn/gelu": tf.nn.gelu,
    "nn/conv": lambda x: tf.tanh(tf.nn.conv2d(image(x), KERNEL, 1, "SAME")),
    "nn/depthwise": lambda x: tf.nn.depthwise_conv2d(image(x), KERNEL, [1] * 4, "VALID") ** 2,
    "nn/max_pool": lambda x: tf.nn.max_pool2d(image(x), 2, 2, "VALID") ** 2,
    "nn/avg_pool": lambda x: tf.nn.avg_pool2d(image(x * x), 2, 2, "VALID"),
    "nn/batch_norm": batch_norm,
    "nn/cross_entropy": lambda x: tf.nn.sparse_softmax_cross_entropy_with_logits([0, 1, 2, 3], x),
    "nn/custom_gradient": softplus,
    "image/resize": lambda x: tf.image.resize(image(x), (6, 6)) ** 2,
    "image/flip": lambda x: tf.image.flip_left_right(image(x)) * image(x),
    "image/standardize": lambda x: tf.image.per_image_standardization(image(x)),
    "image/sobel": lambda x: tf.image.sobel_edges(image(x)) ** 2,
    "image/png": png_round_trip,
    "signal/fft": lambda x: tf.abs(tf.signal.fft(tf.complex(x, x * x))),
    "signal/rfft": lambda x: tf.math.real(tf.signal.rfft(x)) ** 2,
    "signal/frame": lambda x: tf.signal.frame(x, 2, 1) ** 2,
    "linalg/cholesky": lambda x: tf.linalg.cholesky(positive_definite(x)),
    "linalg/solve": lambda x: tf.linalg.solve(positive_definite(x), x),
    "linalg/det": lambda x: tf.linalg.det(positive_definite(x) / 8),
    "linalg/eigvalsh": lambda x: tf.linalg.eigvalsh(positive_definite(x)),
    "control/cond": lambda x: tf.cond(x[0, 0] > 0, lambda: x * x, lambda: tf.sin(x)),
    "control/case": lambda x: tf.switch_case(
        tf.argmax(x[0, :2], output_type=tf.int32), [lambda: x**3, lambda: tf.cos(x)]
    ),
    "control/counted_loop": counted_loop,
    "control/open_loop": open_loop,
    "control/assert": checked,
    "tensor_array/write": tensor_array,
    "tensor_array/scan": lambda x: tf.scan(lambda a, row: tf.tanh(a + row), x),
    "strings/length": lambda x: x * x * tf.cast(tf.strings.length(tf.as_string(x)), tf.float32),
    "strings/unique": lambda x: x * x * tf.cast(tf.size(tf.unique(tf.round(x[0])).y), tf.float32),
    "tables/lookup": lambda x: x * x * table().lookup(tf.as_string(tf.cast(x, tf.int32))),
    "variables/dense": lambda x: tf.tanh(x @ weights()),
    "random/uniform": lambda x: x * x * tf.random.stateless_uniform(SHAPE, [1, 2]),
    "random/normal": lambda x: x * x * tf.random.stateless_normal(SHAPE, [1, 2]),
    "random/dropout": lambda x: tf.nn.experimental.stateless_dropout(x * x, 0.5, [3, 4]),
    "python/py_function": python_code,
}
