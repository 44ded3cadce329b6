"""The measure that every lower precision is held to."""

import numpy as np
import pytest

import jax2tf
from jax2tf.saved_models.store.records import Case
from jax2tf.saved_models.verify.accuracy import Reduction, check_reduced
from tests.support.arrays import normal


def judge(got, want):
    case = Case("main", {}, {"y": want}, {"y": 1e-4})
    return check_reduced([case], [{"y": got}], Reduction("int8", "", ruinous_error=0.1))


@pytest.mark.parametrize("mask", [0, -1e3, -1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_the_error_is_the_plain_one_and_no_mask_hides_it(mask):
    want, is_kept = normal(8, 16), np.arange(16) < 6
    masked = lambda array: np.where(is_kept, array, np.float32(mask))
    assert judge(masked(1.08 * want), masked(want)).relative_error == pytest.approx(0.08, rel=1e-4)
    with pytest.raises(jax2tf.VerificationError, match="off by 12%"):
        judge(masked(1.12 * want), masked(want))


def test_large_values_are_not_taken_for_masks():
    want = 1e5 * normal(8, 64)
    assert judge(want + 1e3 * normal(8, 64, seed=1), want).relative_error < 0.02


def test_a_lost_mask_or_a_new_nan_is_refused():
    want = np.float32([[1, 2, -np.inf, -1e9]])
    for got in ([1, 2, -3e38, -1e9], [1, np.nan, -np.inf, -1e9], [1, 2, -np.inf, -5]):
        with pytest.raises(jax2tf.VerificationError, match="ruins"):
            judge(np.float32([got]), want)


@pytest.mark.parametrize(("size", "accepted"), [(100, 5), (8, 1), (1, 0)])
def test_the_share_of_changed_labels(size, accepted):
    want = np.zeros(size, np.int32)
    changed = lambda count: (np.arange(size) < count).astype(np.int32)
    assert judge(changed(accepted), want) == (None, accepted / size)
    with pytest.raises(jax2tf.VerificationError, match=f"{accepted + 1} of {size}"):
        judge(changed(accepted + 1), want)


def test_an_offset_does_not_hide_scores_that_lost_their_order():
    want = 100 + normal(20, 10)
    with pytest.raises(jax2tf.VerificationError, match="another largest element"):
        judge(100 + normal(20, 10, seed=1), want)
