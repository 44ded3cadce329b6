"""A loaded diffrax, optimistix and lineax solve, with their run-time checks, against `jax.jit`.

Only the first batch size is declared to `save`. Upstream is timed wherever it can export the solve.
"""

import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix

from benchmarks import _exporters
from benchmarks._contest import WITHOUT_XLA
from benchmarks._loaded import Loaded
from benchmarks._model import Model, floats
from benchmarks.harness import Row, compare, surviving

WIDTH = 8
BATCHES = (1, 30)
MIXING = np.random.default_rng(0).normal(size=(WIDTH, WIDTH)).astype(np.float32) / WIDTH**0.5


def adaptive_ode(start: jax.Array) -> jax.Array:
    term = diffrax.ODETerm(lambda t, y, _: jnp.tanh(MIXING @ y) - 0.1 * y)
    steps = diffrax.PIDController(rtol=1e-5, atol=1e-5)
    return diffrax.diffeqsolve(
        term, diffrax.Tsit5(), 0, 10, 0.1, start, stepsize_controller=steps
    ).ys


def newton_root(target: jax.Array) -> jax.Array:
    residual = lambda y, target: y**3 + 3 * y + jnp.tanh(MIXING @ y) - target
    return optimistix.root_find(
        residual, optimistix.Newton(1e-5, 1e-5), jnp.ones(WIDTH), target
    ).value


def linear_system(vector: jax.Array) -> jax.Array:
    operator = lineax.MatrixLinearOperator(MIXING + jnp.diag(3 + vector))
    return lineax.linear_solve(operator, vector).value


SOLVES = {"diffrax": adaptive_ode, "optimistix": newton_root, "lineax": linear_system}


def race(name: str, solve: Callable[[jax.Array], jax.Array]) -> Iterator[Row]:
    model = Model(lambda _, x: jax.vmap(solve)(x), {}, [floats(WIDTH)], BATCHES)
    with tempfile.TemporaryDirectory() as folder:
        examples = list(map(model.example, BATCHES))
        ours = Loaded(_exporters.with_jax2tf(model, Path(folder, name), examples=examples[:1]))
        others = {WITHOUT_XLA: ours.without_xla}
        with surviving(f"{name}, upstream"):
            others["upstream"] = Loaded(_exporters.with_upstream(model, Path(folder, "upstream")))
    note = "" if "upstream" in others else "upstream failed"
    jitted = jax.jit(jax.vmap(solve))
    for batch, inputs in zip(BATCHES, examples):
        sides = {
            "jax2tf": ours.bind(inputs),
            "jax.jit": lambda inputs=inputs: np.asarray(jitted(*inputs)),
            **{side: loaded.bind(inputs) for side, loaded in others.items()},
        }
        yield compare(f"{name}, batch {batch}", sides, jitted(*inputs), tolerance=1e-3, note=note)


def run(*names: str) -> Iterator[Row]:
    """lineax runs only on request, to save time. Newton's method calls it in each step."""
    for name in names or ("diffrax", "optimistix"):
        yield from race(name, SOLVES[name])
