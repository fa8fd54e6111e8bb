"""The training job in JAX: ``vmap`` over members, and ``scan`` over steps."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from torch import Tensor

from benchmarks.trainers import NOISE, SIGMA, WEIGHT, Job, Predict


def forward(parameters: list[Any], x: Any) -> Any:
    for weight, bias in zip(parameters[:-2:2], parameters[1:-2:2], strict=True):
        if weight.ndim == 2:
            x = jax.nn.relu(x @ weight + bias)
        else:
            axes, window = ("NHWC", "WHIO", "NHWC"), (1, 2, 2, 1)
            x = jax.lax.conv_general_dilated(x, weight, (1, 1), "SAME", dimension_numbers=axes)
            x = jax.nn.relu(x + bias)
            x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, window, window, "VALID")
    return x.reshape(len(x), -1) @ parameters[-2] + parameters[-1]


@partial(jax.jit, static_argnums=0)
def train(job: Job, parameters: list[Any], x: Any, y: Any) -> list[Any]:
    optimiser, (first, second, third) = optax.adam(1e-3), jax.random.split(jax.random.key(0), 3)
    points = x[jax.random.randint(first, (job.members, job.points), 0, job.rows)]
    points += NOISE * jax.random.normal(second, points.shape)

    def loss(own: list[Any], rows: Any, points: Any) -> Any:
        inputs, targets = (x, y) if rows is None else (x[rows], y[rows])
        outputs = forward(own, jnp.concatenate([inputs, points]))
        similarity = jnp.exp(outputs[job.batch :] ** 2 / (-2 * SIGMA**2)).sum() / max(job.points, 1)
        return ((outputs[: job.batch] - targets) ** 2).mean() + WEIGHT * similarity

    def step(state: Any, rows: Any) -> tuple[Any, None]:
        parameters, moments = state
        updates, moments = optimiser.update(
            jax.vmap(jax.grad(loss))(parameters, rows, points), moments
        )
        return (optax.apply_updates(parameters, updates), moments), None

    shape = job.steps, job.members, job.batch
    batches = jax.random.randint(third, shape, 0, job.rows) if job.batch < job.rows else None
    return jax.lax.scan(step, (parameters, optimiser.init(parameters)), batches, job.steps)[0][0]


def jax_scan(job: Job, x: Tensor, y: Tensor) -> Predict:
    """Its first call for a job compiles."""
    starts = [[p.detach().numpy().T for p in job.make().parameters()] for _ in range(job.members)]
    stacked = [np.stack(each) for each in zip(*starts, strict=True)]
    trained = jax.block_until_ready(train(job, stacked, x.numpy(), y.numpy()))
    return lambda new: np.array(jax.vmap(forward, (0, None))(trained, new.numpy()))
