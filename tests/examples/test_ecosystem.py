"""Real programs of other libraries, saved with default options and run without XLA."""

import os
import subprocess
from pathlib import Path

import jax
import numpy as np
import pytest
import tensorflow as tf

import jax2tf
from tests.examples import ecosystem
from tests.jax2tf.helpers import gradient, jax_gradient
from tests.support import cpp_loader
from tests.support.saving import assert_same, reloaded

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[2]
SOLVERS = ["diffrax", "optimistix", "lineax"]
OTHERS = ["numpyro_density", "numpyro_sampling", "jraph", "haiku", "mjx"]


def specs(args):
    shapes = [[None, *x.shape[1:]][: x.ndim] for x in args]
    return [tf.TensorSpec(shapes[i], x.dtype, f"input_{i}") for i, x in enumerate(args)]


def check_default_export(name, path):
    fn, args = getattr(ecosystem, name)()
    report = jax2tf.save(path, fn, specs(args), examples=[tuple(args)])
    assert not report.needs_xla
    want = jax.jit(fn)(*args)
    assert_same(tf.saved_model.load(path)(*args), want, 1e-4)
    signature = report.signatures["serving_default"]
    answer = cpp_loader.run(path, dict(zip(signature.inputs, args)))
    assert_same([answer[output] for output in signature.outputs], want, 1e-4)


@pytest.mark.parametrize("name", [*SOLVERS, *OTHERS])
def test_a_default_export(tmp_path, name):
    check_default_export(name, tmp_path)


@pytest.mark.parametrize("backend", ["tf", "xla"])
def test_an_adaptive_ode_solver_on_one_back_end(tmp_path, backend):
    fn, (x,) = ecosystem.diffrax()
    model = reloaded(tmp_path, fn, specs([x]), examples=[(x,)], backend=backend)
    assert_same(model(x), jax.jit(fn)(x), 1e-4)
    with pytest.raises(tf.errors.InvalidArgumentError, match="maximum number of solver steps"):
        model(x * np.nan)


@pytest.mark.parametrize(("name", "backend"), [("diffrax", "xla"), ("lineax", "tf")])
def test_converting_a_solver_with_its_gradient(name, backend):
    fn, (x,) = getattr(ecosystem, name)()
    converted = jax2tf.convert(fn, backend=backend)
    assert_same(gradient(converted)(x), jax_gradient(fn)(x), 1e-4)


def test_keras_hub(tmp_path):
    """It does not import on the newest Keras, which also chooses its back end once a process."""
    if not (python := os.environ.get("JAX2TF_KERAS_HUB_PYTHON")):
        pytest.skip("JAX2TF_KERAS_HUB_PYTHON names no Python with keras-hub")
    script = f"import sys, {__name__} as here; here.check_default_export('keras_hub', sys.argv[1])"
    env = os.environ | {"KERAS_BACKEND": "jax"}
    subprocess.run([python, "-c", script, tmp_path], env=env, cwd=ROOT, check=True)
