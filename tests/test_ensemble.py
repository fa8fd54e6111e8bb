"""``ensemble(x)[i]`` is ``ensemble.member(i)(x)``, for any row count and under any autograd."""

from functools import cache, partial

import pytest
import torch
from oracle import draw_normal, make_mlp
from torch import func, nn
from torch.autograd import forward_ad

from repulsive import fit

# PyTorch raises it while it loads its own forward-mode rules.
pytestmark = pytest.mark.filterwarnings("ignore:`torch.jit.script` is not supported:FutureWarning")

X, Y = draw_normal(12, 2), draw_normal(12, 1, seed=1)
make_smooth = partial(make_mlp, activation=nn.Tanh)


def call_members(ensemble, x):
    return torch.stack([ensemble.member(index)(x) for index in range(len(ensemble))])


@cache
def get_ensemble(name):
    options = {
        "small": {"members": 2},
        "stacked": {"members": 9},
        "backbone": {"members": 2, "backbone": nn.Sequential(nn.Linear(2, 2), nn.Tanh()).double()},
    }
    return fit(make_smooth, X, Y, steps=2, **options[name])


def differentiate_backward(f, x):
    f(x := x.clone().requires_grad_()).backward(inputs=[x])
    return x.grad


def differentiate_dual(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


DERIVATIVES = {
    "backward": differentiate_backward,
    "double_backward": torch.autograd.functional.hessian,
    "dual": differentiate_dual,
    "grad": lambda f, x: func.grad(f)(x),
    "jacrev": lambda f, x: func.jacrev(f)(x),
    "jacfwd": lambda f, x: func.jacfwd(f)(x),
    "jvp": lambda f, x: func.jvp(f, (x,), (x.cos(),))[1],
    "hessian": lambda f, x: func.hessian(f)(x),
    "vmap_grad": lambda f, x: func.vmap(func.grad(f))(x[:, None]),
    "grad_vmap": lambda f, x: func.grad(lambda x: func.vmap(f)(x[:, None]).sum())(x),
}


@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("name", ["small", "stacked", "backbone"])
def test_input_derivative_matches_members(name, derivative):
    ensemble, differentiate = get_ensemble(name), DERIVATIVES[derivative]
    expected = differentiate(lambda x: call_members(ensemble, x).std(0).sum(), X[:3])
    assert expected.abs().max() > 1e-4
    torch.testing.assert_close(differentiate(lambda x: ensemble(x).std(0).sum(), X[:3]), expected)


@pytest.mark.parametrize("name", ["small", "stacked"])
def test_parameter_derivative_matches_members(name):
    ensemble, x = get_ensemble(name), X[:3]
    parameters = dict(ensemble.named_parameters())
    expected = torch.autograd.grad(call_members(ensemble, x).sum(), parameters)

    def compute_sum(parameters):
        return func.functional_call(ensemble, parameters, (x,)).sum()

    for transform in func.grad, func.jacfwd:
        torch.testing.assert_close(transform(compute_sum)(parameters), expected)
    try:
        actual = torch.autograd.grad(ensemble.train()(x).sum(), parameters)
    finally:
        ensemble.eval()
    torch.testing.assert_close(actual, expected)


def test_predictions_are_detached_unless_inputs_require_gradients():
    ensemble = get_ensemble("small")
    assert not ensemble.training
    assert not ensemble(X).requires_grad
    assert torch.autograd.gradcheck(ensemble, X[:2].clone().requires_grad_())


class EnergyGradient(nn.Module):
    def __init__(self):
        super().__init__()
        self.energy = make_smooth()

    def forward(self, x):
        energy = self.energy(x.requires_grad_()).sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0]


@pytest.mark.parametrize("row_count", [1, 12, 70_000])
def test_members_can_use_autograd_in_forward(row_count):
    ensemble, x = fit(EnergyGradient, X, X, members=2, steps=2), draw_normal(row_count, 2)
    actual = ensemble(x)
    assert not actual.requires_grad and not x.requires_grad
    torch.testing.assert_close(actual, call_members(ensemble, x))


def test_per_member_inputs_reach_their_members():
    ensemble, x = get_ensemble("stacked"), draw_normal(9, 3, 2)
    expected = torch.stack([ensemble.member(index)(own) for index, own in enumerate(x)])
    torch.testing.assert_close(ensemble(x, per_member=True), expected)
    with pytest.raises(ValueError, match=r"must start with 9 members; got shape \(8, 3, 2\)"):
        ensemble(x[:8], per_member=True)


@pytest.mark.parametrize("name", ["small", "stacked", "backbone"])
def test_empty_input_gives_empty_prediction(name):
    ensemble = get_ensemble(name)
    assert ensemble(X[:0]).shape == (len(ensemble), 0, 1)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (draw_normal(4, 3), r"cannot take x with shape \(4, 3\).*trained on shape \(rows, 2\)"),
        (X * torch.nan, r"x holds NaN.*\(0, 0\)"),
    ],
)
def test_invalid_input_raises(x, message):
    with pytest.raises(ValueError, match=message):
        get_ensemble("stacked")(x)


class Preprocessed(nn.Linear):
    def __init__(self, function):
        super().__init__(2, 1, dtype=torch.float64)
        self.function = function

    def forward(self, x):
        return super().forward(self.function(x))


@pytest.mark.parametrize("row_count", [9000, 70_000])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Softmax(0), make_mlp()),
        lambda: nn.Sequential(nn.BatchNorm1d(2, track_running_stats=False), make_mlp()).double(),
        partial(Preprocessed, lambda x: x - x.mean(0)),
        partial(Preprocessed, lambda x: x.cumsum(0)),
        partial(Preprocessed, lambda x: x / len(x)),
        partial(Preprocessed, lambda x: x if x.abs().max() < 50 else -x),
    ],
    ids=["softmax", "batch_statistics", "mean", "cumsum", "length", "branch"],
)
def test_interacting_rows_are_not_chunked(make, row_count):
    ensemble, x = fit(make, X, Y, members=2, steps=1), draw_normal(row_count, 2)
    x[7] = 100
    torch.testing.assert_close(ensemble(x), call_members(ensemble, x))


@pytest.mark.parametrize("make", [make_mlp, partial(Preprocessed, torch.tanh)])
def test_independent_rows_are_predicted_in_bounded_chunks(make, monkeypatch):
    def call_and_record(x, *parameters):
        row_counts.append(len(x))
        return linear(x, *parameters)

    ensemble, x = fit(make, X, Y, members=2, steps=1), draw_normal(100_001, 2)
    expected, linear, row_counts = call_members(ensemble, x), nn.functional.linear, []
    monkeypatch.setattr(nn.functional, "linear", call_and_record)
    torch.testing.assert_close(ensemble(x), expected)
    assert max(row_counts) < 10_000
