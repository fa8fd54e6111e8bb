"""An ensemble passes ``torch.export`` and ``torch.compile`` as one graph."""

import io

import pytest
import torch
from oracle import draw_normal, make_mlp, train_stepwise
from torch import nn

from repulsive import RandomizedPrior, fit, mlp

OPTIONS = {"members": 2, "steps": 2}
Y = draw_normal(12, 1)


class TokenNetwork(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(5, 2).double()

    def forward(self, ids, mask):
        pooled = (self.embedding(ids) * mask[..., None]).sum(1)
        return {"mean": pooled[:, :1], "scale": pooled[:, 1:].exp()}


def create_table(row_count):
    return draw_normal(row_count, 2, seed=row_count)


def create_tokens(row_count):
    ids = torch.arange(3 * row_count).view(-1, 3) % 5
    return {"ids": ids, "mask": ids > 0}


def make_stateful():
    return nn.Sequential(nn.BatchNorm1d(2), make_mlp(dropout=0.5, fixed_mask=True)).double()


def fit_tokens(x):
    return fit(TokenNetwork, x, Y, error=lambda outputs, y: (outputs["mean"] - y) ** 2, **OPTIONS)


# Each case has a function from a row count to inputs, and one from inputs to an ensemble.
CASES = {
    "stacked": (create_table, lambda x: fit(make_mlp, x, Y, members=8, steps=2)),
    "prior": (create_table, lambda x: fit(make_stateful, x, Y, RandomizedPrior(), **OPTIONS)),
    "trainer": (create_table, lambda x: train_stepwise(make_mlp, x, Y, **OPTIONS)),
    "backbone": (
        create_table,
        lambda x: fit(make_mlp, x, Y, backbone=mlp(2, 2, (3,)), **OPTIONS),
    ),
    "structured": (create_tokens, fit_tokens),
}


@pytest.mark.parametrize("name", CASES)
def test_exported_program_takes_any_row_count(name):
    create_inputs, create_ensemble = CASES[name]
    x, rows = create_inputs(12), {0: torch.export.Dim("rows")}
    ensemble = create_ensemble(x)
    shapes = dict.fromkeys(x, rows) if isinstance(x, dict) else rows
    program = torch.export.export(ensemble, (x,), dynamic_shapes=(shapes,))
    torch.export.save(program, file := io.BytesIO())
    module = torch.export.load(io.BytesIO(file.getvalue())).module()
    for row_count in 1, 5, 9000:
        inputs = create_inputs(row_count)
        torch.testing.assert_close(module(inputs), ensemble(inputs))


@pytest.mark.parametrize("name", CASES)
def test_compiled_ensemble_has_no_graph_break(name):
    create_inputs, create_ensemble = CASES[name]
    ensemble = create_ensemble(create_inputs(12))
    torch.compiler.reset()
    compiled = torch.compile(ensemble, fullgraph=True, backend="eager", dynamic=True)
    for row_count in 3, 20:
        inputs = create_inputs(row_count)
        torch.testing.assert_close(compiled(inputs), ensemble(inputs))


def test_compiled_ensemble_is_differentiable_on_request():
    ensemble, x = fit(make_mlp, create_table(12), Y, **OPTIONS), create_table(4)
    torch.compiler.reset()
    compiled = torch.compile(ensemble, fullgraph=True, backend="aot_eager")
    assert not compiled(x).requires_grad
    x.requires_grad_()
    gradients = (torch.autograd.grad(f(x).var(0).sum(), x) for f in (compiled, ensemble))
    torch.testing.assert_close(*gradients)
