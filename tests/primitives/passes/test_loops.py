import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from jax import lax

from tests.support.optimized import check, rand, run_optimized

STEPS = 6


def test_invariant_work_runs_once():
    def iterate(_, x):
        return lax.fori_loop(0, STEPS, lambda _, y: jnp.sin(y) + jnp.cos(x), x)

    kernels = check(iterate, (), rand(3, 4))
    assert (kernels["Cos"], kernels["Sin"]) == (1, STEPS)


def test_work_on_weights_inside_a_branch_is_done_at_export():
    def net(w, x):
        return lax.cond(x.sum() > 0, lambda: x * jnp.exp(w), lambda: x + jnp.exp(-w))

    assert "Exp" not in check(net, rand(100), rand(2, 100))


@pytest.mark.parametrize("reverse", [False, True])
def test_lstm_projects_its_inputs_before_the_loop(reverse):
    layer, x = nn.RNN(nn.OptimizedLSTMCell(8), reverse=reverse), rand(2, STEPS, 5)
    kernels = check(layer.apply, layer.init(jax.random.key(0), x), x)
    assert sum(n for name, n in kernels.items() if name.startswith("MatMul")) == STEPS + 1
    assert kernels["Split"] + kernels["SplitV"] == STEPS
    assert "ConcatV2" not in kernels


def test_gru_keeps_its_values():
    layer, x = nn.RNN(nn.GRUCell(8), return_carry=True), rand(2, STEPS, 5)
    check(layer.apply, layer.init(jax.random.key(0), x), x)


def test_a_large_buffer_is_written_in_place():
    def fill(_, buffer):
        step = lambda i, b: lax.dynamic_update_slice(b, jnp.sin(b[:, :2]), (0, 3 * i - 4, 0))
        return lax.fori_loop(0, STEPS, step, buffer), buffer

    assert check(fill, (), rand(2, 10, 500))["TensorStridedSliceUpdate"] == STEPS
    check(fill, (), rand(0, 10, 500))


def test_weights_that_a_loop_shares_are_stored_once_and_transposed():
    def repeat(w, x):
        step = lambda _, x: jnp.tanh(x @ w.T)[:, :4]
        return lax.fori_loop(0, STEPS, step, step(0, x))

    check(repeat, rand(6, 4), rand(2, 4))
    (weight,) = run_optimized(repeat, rand(6, 4), rand(2, 4)).program.weights
    assert weight.value.shape == (4, 6)


def test_unread_results_are_not_stacked():
    last = lambda _, x: lax.scan(lambda c, row: (c + row, jnp.exp(c)), x[0], x)[0]
    (scan,) = [n for n in run_optimized(last, (), rand(4, 3)).program.graph.nodes if n.bodies]
    assert len(scan.outputs) == 1


UPDATES = {
    "slice": lambda cache, new, i: lax.dynamic_update_slice_in_dim(cache, new[:, None], i, 1),
    "index": lambda cache, new, i: cache.at[:, i].set(new),
    "per row": lambda cache, new, i: jax.vmap(lambda c, n, j: c.at[j].set(n))(
        cache, new, i + jnp.arange(cache.shape[0])
    ),
}


@pytest.mark.parametrize("update", UPDATES)
@pytest.mark.parametrize("loop", ["scan", "while"])
def test_cache_is_not_transposed_on_every_step(update, loop):
    def step(i, state):
        cache, query = state
        cache = UPDATES[update](cache, query, i)
        weights = jax.nn.softmax(jnp.einsum("bhk,bshk->bhs", query, cache))
        return cache, jnp.einsum("bhs,bshk->bhk", weights, cache)

    def decode(steps, cache):
        return lax.fori_loop(0, steps if loop == "while" else STEPS, step, (cache, cache[:, 0]))

    assert check(decode, np.int32(STEPS), rand(2, STEPS, 3, 4))["Transpose"] == 2


@pytest.mark.parametrize("shape", [(512, 512), (513, 513)])
@pytest.mark.parametrize("step", [lambda h, w: h @ w, lambda h, w: h @ w.T, lambda h, w: w @ h])
def test_a_recurrent_product_of_any_form_keeps_its_values(shape, step):
    def iterate(w, h):
        return lax.fori_loop(0, STEPS, lambda _, h: jnp.tanh(step(h, w)), h)

    check(iterate, rand(*shape) / 30, rand(*shape, seed=1), batched=False)
