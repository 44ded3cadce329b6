"""Runs the test cases that JAX ships for its primitives, and compares with `jax.jit`.

python -m tests.support.harnesses --backend tf                 # all of them
python -m tests.support.harnesses --backend xla add sort       # some groups
python -m tests.support.harnesses --per-group 5 --match bfloat16
python -m tests.support.harnesses --backend onnx --sample 300  # or tflite, or iree
JAX_ENABLE_X64=1 python -m tests.support.harnesses             # with the 64-bit types too
"""

import argparse
import collections
import multiprocessing
import random
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import numpy as np
import tensorflow as tf
from jax._src.internal_test_util import test_harnesses

import jax2tf
from tests.support.agreement import assert_agrees, to_numpy
from tests.support.targets import LOADERS, Exported, specs_of

CASES_PER_PROCESS = 500


def select(groups=(), per_group=None, match="", seed=0, sample=None):
    """The cases that JAX runs on a CPU, or a seeded sample: from each group, or from them all."""
    by_group = collections.defaultdict(list)
    for case in test_harnesses.all_harnesses:
        if case.filter("cpu") and match in case.fullname:
            by_group[case.group_name].append(case)
    if unknown := set(groups) - by_group.keys():
        raise ValueError(f"no cases in {sorted(unknown)}; the groups are {sorted(by_group)}")
    chosen = [
        case
        for group, cases in sorted(by_group.items())
        if not groups or group in groups
        for case in random.Random(seed).sample(cases, min(per_group or len(cases), len(cases)))
    ]
    return random.Random(seed).sample(chosen, min(sample, len(chosen))) if sample else chosen


class JaxFails(Exception):
    """JAX itself can't run the case, so there is nothing to compare with."""


def check(case, backend, jit_compile=False):
    """Converts one case, runs it as an optimized graph, and asserts that it agrees with JAX."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", np.exceptions.ComplexWarning)
        args = case.dyn_args_maker(np.random.RandomState(0))
        try:
            want = jax.tree.map(to_numpy, jax.jit(case.dyn_fun)(*args))
        except Exception as error:
            raise JaxFails(error) from error
        arrays = jax.tree.map(lambda x: to_numpy(jax.device_put(x)), args)
        if backend in LOADERS:
            got = _run_as_file(backend, case.dyn_fun, arrays)
        else:
            converted = jax2tf.convert(case.dyn_fun, backend=backend)
            run = tf.function(converted, autograph=False, jit_compile=jit_compile)
            got = [x.numpy() for x in jax.tree.leaves(run(*jax.tree.map(tf.constant, arrays)))]
    assert_agrees(case, args, list(map(np.asarray, got)), jax.tree.leaves(want))


def _run_as_file(target, fn, args):
    """The export accepts any floats, so that the same comparison judges every back end."""
    with tempfile.TemporaryDirectory() as folder:
        options = {"examples": [tuple(args)], "tolerance": np.inf}
        return Exported(target, Path(folder), fn, specs_of(*args), **options)(*args)


def _outcome(case, options):
    try:
        check(case, options.backend, options.jit_compile)
    except JaxFails as error:
        return "not run by JAX", error
    except jax2tf.ConversionError as error:
        return "refused", error
    except (AssertionError, jax2tf.VerificationError) as error:
        return "wrong", error
    except Exception as error:
        return "crashed", error
    return "agree", None


def _chosen(options):
    return select(options.groups, options.per_group, options.match, options.seed, options.sample)


def _run_part(options, part):
    """Prints what goes wrong in a slice of the chosen cases, and returns each case's outcome."""
    outcomes = []
    for case in _chosen(options)[part]:
        outcome, error = _outcome(case, options)
        outcomes.append((case.group_name, outcome))
        if error is not None:
            message = " ".join(str(error).split())[:400]
            print(f"{outcome}: {case.fullname}: {type(error).__name__}: {message}", flush=True)
    return outcomes


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("groups", nargs="*", help="primitive groups; all if absent")
    parser.add_argument("--backend", choices=["tf", "xla", "auto", *LOADERS], default="tf")
    parser.add_argument("--jit-compile", action="store_true", help="compile the graph with XLA")
    parser.add_argument("--per-group", type=int, help="run a seeded sample of this size")
    parser.add_argument("--sample", type=int, help="run a seeded sample of all the chosen cases")
    parser.add_argument("--match", default="", help="run the cases with this in their name")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    count = len(_chosen(options))
    outcomes = []
    # TensorFlow never frees what XLA compiled, so each part gets a process of its own.
    for start in range(0, count, CASES_PER_PROCESS):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            part = slice(start, start + CASES_PER_PROCESS)
            outcomes += pool.submit(_run_part, options, part).result()
        print(f"{len(outcomes)} of {count} cases run", flush=True)

    totals = collections.Counter(outcome for _, outcome in outcomes)
    groups = {group for group, _ in outcomes}
    agreeing = {group for group, outcome in outcomes if outcome == "agree"}
    compared = totals.total() - totals["not run by JAX"]
    print(f"{dict(totals)}: {totals['agree'] / max(compared, 1):.2%} of {compared} agree")
    print(f"groups with no agreeing case, of {len(groups)}: {sorted(groups - agreeing)}")
    return bool(totals["wrong"] or totals["crashed"])


if __name__ == "__main__":
    sys.exit(main())
