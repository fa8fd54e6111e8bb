"""The same training job, written for each PyTorch and scikit-learn contender.

Each trainer returns a function from inputs to the ``(members, rows, 1)`` predictions.
"""

import os
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from sklearn.ensemble import BaggingRegressor
from sklearn.neural_network import MLPRegressor
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state, vmap
from torch.utils.data import DataLoader, TensorDataset

from repulsive import NearData, Repulsive, Trainer, fit, mlp
from repulsive.paper import rooms_cnn

WEIGHT, SIGMA, NOISE = 3e-3, 0.3, 0.3
CORES = os.cpu_count() or 1
Predict = Callable[[Tensor], Any]


@dataclass(frozen=True)
class Job:
    """Adam at 0.001 on Equation 1, with zero as the reference. Width 0 is the paper's CNN."""

    members: int
    rows: int
    columns: int
    batch: int
    points: int
    width: int
    steps: int

    def make(self) -> nn.Module:
        return mlp(self.columns, 1, (self.width,) * 2) if self.width else rooms_cnn()

    def data(self) -> tuple[Tensor, Tensor]:
        shape = (self.columns,) if self.width else (13, 13, 3)
        x = torch.randn(self.rows, *shape, generator=torch.Generator().manual_seed(0))
        return x, (2 * x.flatten(1)[:, :1]).sin() + x.flatten(1)[:, -1:] / 2

    def batches(self, x: Tensor, y: Tensor, *members: int) -> Callable[[], tuple[Tensor, Tensor]]:
        """Draws a step's inputs, with the repulsive points at their end, and its targets."""
        points = x[torch.randint(self.rows, (*members, self.points))]
        points += NOISE * torch.randn_like(points)

        def batch(rows: Tensor) -> tuple[Tensor, Tensor]:
            return torch.cat([x[rows], points], len(members)), y[rows]

        if self.batch < self.rows:
            return lambda: batch(torch.randint(self.rows, (*members, self.batch)))
        everything = batch(torch.arange(self.rows).expand(*members, -1))
        return lambda: everything

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        error = nn.functional.mse_loss(outputs[..., : self.batch, :], y)
        if not self.points:
            return error
        return error + WEIGHT * (outputs[..., self.batch :, :] ** 2 / (-2 * SIGMA**2)).exp().mean()


def repulsion(job: Job) -> Repulsive | None:
    if not job.points:
        return None
    return Repulsive(
        lambda points: torch.zeros(len(points), 1), NearData(NOISE),
        n_points=job.points, weight=WEIGHT, bandwidth=SIGMA,
    )  # fmt: skip


def ours(job: Job, x: Tensor, y: Tensor, make: Any = None, **options: Any) -> Predict:
    options |= {"members": job.members, "steps": job.steps, "batch_size": job.batch}
    return fit(make or job.make, x, y, repulsion(job), progress=False, **options)


class OwnModule(nn.Module):
    """The job's MLP, as users write one."""

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(job.columns, job.width), nn.Linear(job.width, job.width)
        self.last = nn.Linear(job.width, 1)

    def forward(self, x: Tensor) -> Tensor:
        return self.last(self.second(self.first(x).relu()).relu())


def own_module(job: Job, x: Tensor, y: Tensor, **options: Any) -> Predict:
    return ours(job, x, y, lambda: OwnModule(job), **options)


def hooked(job: Job, x: Tensor, y: Tensor) -> Predict:
    def make() -> nn.Module:
        network = OwnModule(job)
        network.last.weight.register_hook(lambda gradient: None)
        return network

    return ours(job, x, y, make)


def stepwise(job: Job, x: Tensor, y: Tensor) -> Predict:
    trainer = Trainer(lambda: OwnModule(job), repulsion(job), members=job.members, replay=True)
    for _ in range(job.steps):
        rows = torch.randint(job.rows, (job.batch,)) if job.batch < job.rows else slice(None)
        trainer.step(x[rows], y[rows])
    return trainer.ensemble


def plain_loop(job: Job, x: Tensor, y: Tensor) -> Predict:
    networks = [job.make() for _ in range(job.members)]
    for network in networks:
        optimiser, batch = torch.optim.Adam(network.parameters()), job.batches(x, y)
        for _ in range(job.steps):
            inputs, targets = batch()
            optimiser.zero_grad()
            job.loss(network(inputs), targets).backward()
            optimiser.step()
    return lambda new: torch.stack([network(new) for network in networks]).detach()


def recipe(job: Job, x: Tensor, y: Tensor) -> Predict:
    """Ensembling with ``torch.func``, as PyTorch's tutorial sets it up, and default Adam."""
    parameters, _ = stack_module_state([job.make() for _ in range(job.members)])
    template = job.make().to("meta")
    forward = vmap(lambda own, inputs: functional_call(template, own, inputs))
    optimiser, batch = torch.optim.Adam(parameters.values()), job.batches(x, y, job.members)
    for _ in range(job.steps):
        inputs, targets = batch()
        optimiser.zero_grad()
        (job.members * job.loss(forward(parameters, inputs), targets)).backward()
        optimiser.step()
    return lambda new: forward(parameters, new.expand(job.members, *new.shape)).detach()


def bagged_mlps(job: Job, x: Tensor, y: Tensor) -> Predict:
    epochs = job.steps * job.batch // job.rows
    member = MLPRegressor(
        hidden_layer_sizes=(job.width,) * 2,
        alpha=0,
        batch_size=job.batch,
        max_iter=epochs,
        n_iter_no_change=epochs,
    )
    with warnings.catch_warnings(action="ignore"):
        model = BaggingRegressor(member, job.members, bootstrap=False, n_jobs=-1)
        model.fit(x.numpy(), y.numpy()[:, 0])
    return lambda new: [each.predict(new.numpy())[:, None].tolist() for each in model.estimators_]


def torchensemble(job: Job, x: Tensor, y: Tensor) -> Predict:
    from torchensemble import VotingRegressor

    model = VotingRegressor(job.make(), job.members, cuda=False)
    model.set_optimizer("Adam", lr=1e-3)
    # Whole batches at once: the usual row-by-row loader would be several times slower.
    batches = list(torch.randperm(job.rows).split(job.batch))
    loader = DataLoader(TensorDataset(x, y), sampler=batches, batch_size=None)
    with open(os.devnull, "w") as silence, redirect_stdout(silence):
        model.fit(loader, job.steps * job.batch // job.rows, save_model=False)
    return lambda new: torch.stack([each(new) for each in model.estimators_]).detach()


def floor(job: Job, x: Tensor, y: Tensor) -> None:
    """The hidden layers' matrix products alone, forwards and backwards, split over the cores."""

    def multiply(members: int) -> None:
        rows, calls = job.batch + job.points, []
        for fan_in, width in pairwise([job.columns, job.width, job.width]):
            inputs, weights = torch.rand(members, rows, fan_in), torch.rand(members, fan_in, width)
            outputs = torch.rand(members, rows, width)
            pairs = [(inputs, weights), (inputs.mT, outputs), (outputs, weights.mT)]
            calls += [(a, b, a @ b) for a, b in pairs[: 3 if calls else 2] if fan_in > 1]
        for _ in range(job.steps):
            for a, b, out in calls:
                torch.bmm(a, b, out=out)

    parts = torch.arange(job.members).chunk(CORES // torch.get_num_threads())
    with ThreadPoolExecutor() as pool:
        list(pool.map(multiply, map(len, parts)))
