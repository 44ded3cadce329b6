import importlib

import pytest

from jax2tf._convert import plans
from tests.jax2tf.helpers import MODES


@pytest.fixture(params=["jax2tf", "jax.experimental.jax2tf"], ids=["ours", "upstream"])
def bridge(request):
    """A test that takes this states a behaviour that both bridges have."""
    return importlib.import_module(request.param)


@pytest.fixture(autouse=True)
def _eager_calls_run_in_tensorflow(monkeypatch):
    """The dead functions of earlier tests would hand this one's to JAX."""
    monkeypatch.setattr(plans, "_given_to_tensorflow", [])


@pytest.fixture(params=["xla", "tf"])
def backend(request):
    return request.param


@pytest.fixture(params=list(MODES))
def mode(request):
    return MODES[request.param]
