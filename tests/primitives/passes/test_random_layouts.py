"""Random chains of the operations that rewrites move past each other, against `jax.jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax2tf.primitives.ir import cost
from tests.support.optimized import assert_close, check, run_optimized


def _axis(random, x):
    return int(random.integers(x.ndim))


def _operand(random, x):
    shape = [size if isinstance(size, int) and random.random() < 0.5 else 1 for size in x.shape]
    return random.uniform(0.5, 2, shape).astype(np.float32)


def _regroup(random, x):
    axis = _axis(random, x)
    if x.ndim > 2 and random.random() < 0.5:
        return lax.collapse(x, min(axis, x.ndim - 2), min(axis, x.ndim - 2) + 2)
    parts = 2 if isinstance(x.shape[axis], int) and x.shape[axis] % 2 == 0 else 1
    split = (*x.shape[:axis], parts, x.shape[axis] // parts, *x.shape[axis + 1 :])
    return x.reshape(split) if x.ndim < 5 else x


def _dense(random, x):
    axis = _axis(random, x)
    if not isinstance(x.shape[axis], int):
        return x
    weights = random.normal(0, 0.3, (4, x.shape[axis])).astype(np.float32)
    if random.random() < 0.5:
        return jnp.tensordot(weights, x, ([1], [axis]))
    return jnp.tensordot(x, weights.T, ([axis], [0]))


def _convolve(random, x):
    order = tuple(map(int, random.permutation(x.ndim)))
    if x.ndim not in (3, 4) or not isinstance(x.shape[order[1]], int):
        return x
    kernel = random.normal(0, 0.3, (4, x.shape[order[1]], *[2] * (x.ndim - 2))).astype(np.float32)
    numbers = lax.ConvDimensionNumbers(order, tuple(range(x.ndim)), order)
    ones = [1] * (x.ndim - 2)
    return lax.conv_general_dilated(x, kernel, ones, [(1, 0)] * len(ones), None, None, numbers)


def _attend(random, x):
    if x.ndim < 3:
        return x
    *batch, _, summed = map(int, random.permutation(x.ndim))
    return lax.dot_general(x, jnp.sin(x), (([summed], [summed]), (batch, batch))) / 4


def _normalize(random, x):
    axis = -1 if random.random() < 0.7 else _axis(random, x)
    return jax.nn.standardize(x, axis, epsilon=0.5)


STEPS = [
    *(_regroup, _regroup, _dense, _dense, _convolve, _attend, _normalize),
    *[lambda random, x: x.transpose(random.permutation(x.ndim))] * 3,
    lambda random, x: x + _operand(random, x),
    lambda random, x: _operand(random, x) - x,
    lambda random, x: x * _operand(random, x),
    lambda random, x: x / _operand(random, x),
    lambda random, x: jnp.where(_operand(random, x) > 1, x, jnp.broadcast_to(0.5, x.shape)),
    lambda random, x: x - x.mean((_axis(random, x),), keepdims=True),
    lambda random, x: jnp.tanh(x).sum(_axis(random, x), keepdims=x.ndim < 3),
    lambda random, x: jnp.concatenate([x, jnp.flip(x, _axis(random, x))], _axis(random, x)),
    lambda random, x: jnp.pad(x, [(int(random.integers(2)), 0) for _ in x.shape]),
    lambda random, x: jax.nn.softmax(x, _axis(random, x)),
    lambda random, x: jax.nn.relu6(x),
    lambda random, x: jax.nn.gelu(x, approximate=random.random() < 0.5),
]


def random_program(seed):
    def program(_, x):
        random = np.random.default_rng(seed)
        earlier = [x]
        for index in random.integers(len(STEPS), size=12):
            x = STEPS[index](random, x)
            skips = [y for y in earlier if y.size == x.size]
            if skips and random.random() < 0.3:
                x += skips[random.integers(len(skips))].reshape(x.shape)
            earlier.append(x)
        return x, earlier[6]

    return program


@pytest.mark.parametrize("seed", range(20))
def test_random_chain(seed, monkeypatch):
    if seed % 4 < 3:  # so that the rewrites for large tensors fire
        monkeypatch.setattr(cost, "SMALL", 0)
    x = np.random.default_rng(seed).standard_normal((1 + seed % 3, 4, 4, 6), np.float32)
    program, batched = random_program(seed), seed % 2 == 0
    # The steps depend on which sizes are symbolic, so JAX must trace the same shapes.
    specs = jax.export.symbolic_args_specs([x], "b, ..." if batched else None)
    expected = jax.export.export(jax.jit(program))((), *specs).call((), x)
    assert_close(run_optimized(program, (), x, batched=batched).outputs, expected, 5e-5)


def _piece(random, x):
    axis = _axis(random, x)
    if not isinstance(x.shape[axis], int) or x.shape[axis] % 2:
        return x
    if random.random() < 0.5:
        return jnp.concatenate(jnp.split(x, 2, axis)[::-1], axis)
    start = random.integers(x.shape[axis] // 2 + 1)
    return lax.slice_in_dim(x, start, start + x.shape[axis] // 2, axis=axis)


def random_block(seed):
    """A dense layer, some steps that keep the batch first, and another dense layer."""

    def program(_, x):
        random = np.random.default_rng(seed)
        weights = lambda *shape: random.normal(0, 0.3, shape).astype(np.float32)

        def per_example(y):
            for index in random.integers(len(steps), size=4):
                y = steps[index](random, y)
            return y.reshape(-1)

        steps = [*STEPS, *[_piece] * 4]
        y = (x @ weights(x.shape[-1], 96) + weights(96)).reshape(x.shape[0], 4, 2, 3, 4)
        y = jax.vmap(per_example)(y)
        return y @ weights(y.shape[-1], 5)

    return program


@pytest.mark.parametrize("seed", range(20))
def test_random_block_between_dense_layers(seed):
    x = np.random.default_rng(seed).standard_normal((2, 7), np.float32)
    check(random_block(seed), (), x, tolerance=5e-5, batched=seed % 2 == 0)
