import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.support.arrays import indices, special, whole
from tests.support.plain import assert_like_jax, op_types, run_lite, run_plain

check = functools.partial(assert_like_jax, exact=True)
RUNTIMES = pytest.mark.parametrize("run", [run_plain, run_lite])
MODES = ["clip", "fill"]

WILD = indices(2, -1, 7, 2, -9, 0)  # repeated, negative and out of bounds


def places(i):
    every = slice(None)
    return [i, (every, i), (i, every, i[::-1]), (slice(0, 1), i[:, None], i), (every, i[0], 1)]


@RUNTIMES
def test_gather(run):
    def read(x, i):
        along = jnp.broadcast_to(i[:, None], (x.shape[0], 6, 1))
        windows = jax.vmap(lambda start: lax.dynamic_slice_in_dim(x, start, 2, axis=1))(i)
        return (
            [x.at[place].get(mode=mode) for place in places(i) for mode in MODES],
            [jnp.take_along_axis(x, along, axis=1), windows, x.at[:, WILD].get(mode="fill")],
            x.astype(np.int32).at[i].get(mode="fill", fill_value=5),
        )

    check(read, whole(3, 4, 5), WILD, shapes=["b, 4, 5", None], run=run)


def test_gather_keeps_every_float():
    check(lambda x, i: jnp.take(x, i, axis=0), special(4, 16), WILD, shapes=["n, d", "m"])


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32, np.uint64])
def test_extreme_indices_are_out_of_bounds(dtype):
    numbers = lax.GatherDimensionNumbers((), (0,), (0,))
    limits = np.iinfo(dtype)
    i = indices(1, limits.max, limits.min, limits.max // 2 + 2, dtype=dtype)[:, None]
    x = np.arange(5, dtype=np.float32)
    fn = lambda x, i: [lax.gather(x, i, numbers, [1], mode=mode) for mode in MODES]
    with jax.enable_x64(limits.bits == 64):
        assert_like_jax(fn, x, i, exact=True)


def test_an_embedding_lookup_reads_the_table_once():
    ops = op_types(lambda table, ids: table[ids], whole(9, 4), WILD, shapes=[None, "n"])
    assert ops.count("GatherV2") == 1
    assert not {"Transpose", "GatherNd", "Shape"} & set(ops[ops.index("Maximum") :])


@RUNTIMES
@pytest.mark.parametrize("method", ["set", "add", "multiply", "max"])
def test_scatter(method, run):
    def write(x, i):
        def update(place, mode):
            new = x[place]
            new = lax.iota(x.dtype, new.size).reshape(new.shape) % 5 - 2
            return getattr(x.at[place], method)(new, mode=mode)

        return [update(place, mode) for place, mode in zip(places(i), MODES * 3)]

    check(write, whole(3, 4, 5), WILD, shapes=["b, 4, 5", None], run=run, signed_zeros=False)


@RUNTIMES
def test_scatter_keeps_nan_and_infinity(run):
    def write(x, i, new):
        return x.at[i].max(new), x.at[i].min(new), x.at[i].set(new), x.at[i[2]].set(new[0])

    check(write, special(5, 24), WILD, special(6, 24), run=run, signed_zeros=False)


def test_scatter_leaves_untouched_zeros_their_sign():
    x = np.full(5, -0.0, np.float32)
    check(lambda x, i: (x.at[i].add(1), x.at[i].subtract(1), x.at[i].apply(jnp.cos)), x, WILD[:3])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint32, np.complex64, jnp.bfloat16])
def test_scatter_types(dtype):
    def write(x, i, new):
        return [getattr(x.at[i], name)(new) for name in ("set", "add", "multiply", "min", "max")]

    check(write, whole(4, 2, dtype=dtype), WILD, whole(6, 2, dtype=dtype), signed_zeros=False)


def test_gradients_of_indexing():
    def loss(x, i):
        written = x.at[i].set(2 * x[i[::-1]]).at[:, i].add(x[:, :1])
        window = lax.dynamic_slice_in_dim(written, i[0], 2, axis=1)
        return jnp.square(lax.dynamic_update_slice_in_dim(x, window, i[1], axis=1)).sum()

    check(jax.grad(loss), whole(3, 4), WILD, shapes=["b, n + 2", None], signed_zeros=False)


@RUNTIMES
def test_dynamic_slices_clamp_their_start(run):
    def move(x, i):
        return [
            lax.dynamic_update_slice(x[::-1], window, (0, start[::-1][0], start[0]))
            for start in (i[:2], i[2:4], i[4:])
            for size in [(x.shape[0], 1, 5), (1, 2, 3)]
            for window in [lax.dynamic_slice(x, (0, *start), size)]
        ]

    check(move, special(3, 4, 5), WILD, shapes=["b, 4, 5", None], run=run)


@RUNTIMES
def test_a_cache_with_a_position_for_each_row(run):
    update = jax.vmap(functools.partial(lax.dynamic_update_slice_in_dim, axis=1))
    shapes = ["b, 2, t, 3", "b, 2, 1, 3", "b"]
    check(update, whole(6, 2, 4, 3), whole(6, 2, 1, 3), WILD, shapes=shapes, run=run)


def test_a_cache_is_updated_without_a_copy():
    update = functools.partial(lax.dynamic_update_slice_in_dim, axis=2)
    ops = op_types(update, whole(2, 2, 8, 3), whole(2, 2, 1, 3), WILD[0])
    assert "TensorScatterUpdate" in ops
    assert not {"Transpose", "ConcatV2"} & set(ops)


def test_typed_keys_move_whole():
    def move(seed, i):
        keys = jax.random.split(jax.random.key(seed), 6)
        return keys[i], keys.at[i].get(mode="fill"), keys.at[i[0]].set(keys[i[1]])

    check(move, WILD[0], WILD)
