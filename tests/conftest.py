import gc
import importlib
import os

import jax
import pytest

# TensorFlow reads this once, as it is imported. The commands that tests run in-process expect it.
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "2"

# Sharded programs need several. It has to be set before the first computation.
jax.config.update("jax_num_cpu_devices", 4)


def pytest_collection_finish():
    gc.freeze()  # or each full collection spends 0.3 s on the objects of JAX and TensorFlow


@pytest.fixture
def nnx():
    """Flax NNX, which does not import on every JAX. CI has a lane in which it must."""
    if os.environ.get("JAX2TF_REQUIRE_NNX"):
        return importlib.import_module("flax.nnx")
    reason = f"Flax NNX does not import on JAX {jax.__version__}; see docs/limits.md"
    return pytest.importorskip("flax.nnx", reason=reason, exc_type=ImportError)


@pytest.fixture(autouse=True, scope="module")
def _collect_garbage():
    """Freeing thousands of TensorFlow functions at once would stall a later test for a minute."""
    yield
    gc.collect()
