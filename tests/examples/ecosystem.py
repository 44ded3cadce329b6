"""One small program from each of several JAX libraries: a function, and its arguments."""

import jax
import jax.numpy as jnp
import numpy as np

from tests.support.saving import floats


def diffrax():
    import diffrax as dx

    term, steps = dx.ODETerm(lambda t, y, _: -y * y[::-1]), dx.PIDController(1e-5, 1e-5)
    solve = lambda y: dx.diffeqsolve(term, dx.Tsit5(), 0.0, 2.0, 0.1, y, stepsize_controller=steps)
    return jax.vmap(lambda y: solve(y).ys), [1 + floats(3, 2) ** 2]


def optimistix():
    import optimistix as optx

    times = np.linspace(0, 2, 8, dtype=np.float32)
    residuals = lambda p, y: p[0] * jnp.exp(-p[1] * times) - y
    solver = optx.LevenbergMarquardt(1e-4, 1e-4)
    fit = lambda y: optx.least_squares(residuals, solver, jnp.ones(2), y).value
    return jax.vmap(fit), [2 * np.exp(-np.float32([[0.5], [1], [2]]) * times)]


def lineax():
    import lineax as lx

    def solve(b):
        matrix = floats(4, 4) + jnp.diag(5 + b * b)
        normal = lx.MatrixLinearOperator(matrix @ matrix.T, lx.positive_semidefinite_tag)
        direct = lx.linear_solve(lx.MatrixLinearOperator(matrix), b)
        return direct.value, lx.linear_solve(normal, b, lx.CG(1e-5, 1e-5)).value

    return jax.vmap(solve), [floats(3, 4, seed=1)]


def _regression(x, y=None):
    import numpyro
    import numpyro.distributions as dist

    w = numpyro.sample("w", dist.Normal(jnp.zeros(2), 1))
    noise = numpyro.sample("noise", dist.HalfNormal(1.0))
    numpyro.sample("y", dist.Normal(x @ w, noise), obs=y)


def numpyro_density():
    from numpyro.infer.util import log_density

    data = floats(6, 2), floats(6)
    density = lambda w: log_density(_regression, data, {}, {"w": w, "noise": 0.5})[0]
    return jax.vmap(jax.value_and_grad(density)), [floats(3, 2, seed=1)]


def numpyro_sampling():
    from numpyro.infer import HMC, MCMC, Predictive, init_to_feasible

    x = floats(6, 2)

    def sample(seed):
        # Steps of a fixed size, since adaptation makes a chain chaotic.
        steps = {"step_size": 0.1, "adapt_step_size": False, "trajectory_length": 0.3}
        kernel = HMC(_regression, init_strategy=init_to_feasible, **steps)
        chain = MCMC(kernel, num_warmup=0, num_samples=4, progress_bar=False)
        chain.run(jax.random.key(seed), x, x.sum(1))
        draws = chain.get_samples()
        return draws, Predictive(_regression, draws)(jax.random.key(seed + 1), x)

    return sample, [np.int32(3)]


def jraph():
    import jraph

    layer = jraph.GraphConvolution(lambda h: jnp.tanh(h @ floats(4, 4)), add_self_edges=True)

    def embed(nodes, edges):
        counts = jnp.array([nodes.shape[0]]), jnp.array([edges.shape[0]])
        graph = jraph.GraphsTuple(nodes, None, edges[:, 0], edges[:, 1], None, *counts)
        return layer(layer(graph)).nodes

    return embed, [floats(4, 4), np.int32([[0, 1], [1, 2], [2, 3], [3, 0], [0, 2]])]


def haiku():
    import haiku as hk

    def net(x):
        core = hk.LSTM(8)
        states, _ = hk.dynamic_unroll(core, x, core.initial_state(x.shape[0]), time_major=False)
        return hk.nets.MLP([8, 2])(hk.LayerNorm(-1, True, True)(states[:, -1]))

    model, x = hk.without_apply_rng(hk.transform(net)), floats(3, 5, 4)
    params = model.init(jax.random.key(0), x)
    return lambda x: model.apply(params, x), [x]


_PENDULUM = """
<mujoco><worldbody><body>
  <joint axis="0 1 0" damping="0.1"/>
  <geom type="capsule" size=".05" fromto="0 0 0 0 0 -.5" contype="0" conaffinity="0"/>
</body></worldbody></mujoco>
"""


def mjx():
    import mujoco
    from mujoco import mjx

    model = mjx.put_model(mujoco.MjModel.from_xml_string(_PENDULUM))
    rest = mjx.make_data(model)

    def step(angle):
        data = mjx.step(model, rest.replace(qpos=angle))
        return data.qpos, data.qvel

    return jax.vmap(step), [np.float32([[0.3], [1.2]])]


def keras_hub():
    import keras_hub

    sizes = {"num_layers": 1, "num_heads": 2, "hidden_dim": 16, "intermediate_dim": 32}
    model = keras_hub.models.GPT2Backbone(vocabulary_size=50, max_sequence_length=8, **sizes)
    ids = np.arange(16, dtype=np.int32).reshape(2, 8)
    return lambda ids: model({"token_ids": ids, "padding_mask": ids > 0}), [ids]
