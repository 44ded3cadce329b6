import jax.numpy as jnp
import numpy as np
import pytest

from tests.support.optimized import check, rand

TABLES = [rand(rows, 4) for rows in (5, 70, 9)]
# Negative, past either end, and at each table's first and last rows.
IDS = np.int32([[0, 69, 8], [4, 0, 0], [-1, -70, -9], [5, 70, 9], [-6, 2**31 - 1, -(2**31)]])

LOOKUPS = {
    "fill": lambda table, ids: jnp.take(table, ids, axis=0),
    "fill with 7": lambda table, ids: jnp.take(table, ids, axis=0, fill_value=7),
    "clip": lambda table, ids: jnp.take(table, ids, axis=0, mode="clip"),
    "index": lambda table, ids: table[ids],
    "hashed": lambda table, ids: table[ids * 31 % len(table)],
}


@pytest.mark.parametrize("lookup", LOOKUPS)
@pytest.mark.parametrize("batched", [True, False])
def test_fields_share_one_lookup(lookup, batched):
    def embed(tables, ids, numbers):
        rows = [LOOKUPS[lookup](table, ids[:, i]) for i, table in enumerate(tables)]
        return jnp.concatenate([numbers, *rows, numbers], -1)

    assert check(embed, TABLES, IDS, rand(5, 2), batched=batched)["GatherV2"] == 1


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_stacked_fields_from_separate_inputs(axis):
    stack = lambda tables, *ids: jnp.stack([t[i] for t, i in zip(tables, ids)], axis)
    assert check(stack, TABLES, *IDS.T)["GatherV2"] == (1 if axis == 1 else 3)


def test_lookups_that_differ_keep_their_values():
    def embed(tables, ids):
        a, b, c, wide = tables
        rows = [a[ids[:, 2]], b[ids[:, 0] + ids[0, 0]], LOOKUPS["fill"](c, ids[:, 1])]
        return jnp.concatenate([*rows, wide[ids[:, 0]]], -1)

    assert check(embed, [*TABLES, rand(5, 6)], IDS)["GatherV2"] == 3


@pytest.mark.parametrize("rows", [0, 1, 4])
def test_a_tied_table_is_multiplied_from_the_left(rows):
    def logits(table, ids):
        return jnp.tanh(table[ids]) @ table.T

    kernels = check(logits, rand(2048, 256), np.arange(rows, dtype=np.int32))
    assert kernels["Transpose"] == 1
