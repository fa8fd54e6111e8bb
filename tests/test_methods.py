"""Every method, on every path, against its formula in a plain loop."""

import copy

import numpy as np
import pytest
import torch
from oracle import (
    InitialStateRecorder,
    assert_matches_plain_loop,
    assert_same_state,
    run_plain_loop,
)
from torch import nn

from repulsive import (
    Anchored,
    Bootstrap,
    FixedDropout,
    FromPool,
    IdleWarning,
    InBox,
    LogUniform,
    NearData,
    RandomizedPrior,
    Repulsive,
    Uniform,
    fit,
    mlp,
)

STEPS = 25


def make_network():
    return mlp(2, 1, (8, 8)).double()


def reference(points):
    return points[:, :1] / 5


def compute_equation_1(f, x, y, points, weight, sigma):
    kernel = torch.exp(-((f(points) - reference(points)) ** 2).sum(1) / (2 * sigma**2))
    return ((f(x) - y) ** 2).mean() + weight * kernel.mean()


@pytest.mark.parametrize(
    ("source", "bandwidth"),
    [
        (NearData(0.3), LogUniform(0.1, 1)),
        (InBox(-3, [2, 3]), Uniform(0.1, 1)),
        (FromPool(np.arange(10.0).reshape(5, 2) / 4), [0.2, 0.4, 0.8]),
    ],
)
def test_repulsion_matches_equation_1(rows, explicit_path, source, bandwidth):
    recorder, weights = InitialStateRecorder(), [0.1, 0.5, 2.0]
    method = Repulsive(reference, source, n_points=5, weight=weights, bandwidth=bandwidth)
    ensemble = fit(
        make_network, *rows, [method, recorder], members=3, steps=STEPS, **explicit_path.options
    )
    explicit_path.assert_taken(ensemble)
    for i, network in recorder.networks.items():
        own = ensemble.draws["points"][i], weights[i], ensemble.draws["bandwidth"][i]
        losses = run_plain_loop(
            network, lambda f, own=own: compute_equation_1(f, *rows, *own), STEPS
        )
        assert_same_state(ensemble.member(i), network)
        history = ensemble.history
        assert (history.error + history.penalty)[i].tolist() == pytest.approx(losses)
        assert history.penalty[i].min() > 0


@pytest.mark.parametrize("transform", [nn.Softmax(-1), lambda logits: logits.softmax(-1)])
def test_repulsion_of_probabilities(rows, path, transform):
    x, labels, recorder = rows[0], torch.arange(12) % 3, InitialStateRecorder()
    logits = lambda points: points[:, [0, 1, 0]]  # noqa: E731
    method = Repulsive(logits, NearData(1), weight=2, bandwidth=0.5, transform=transform)
    ensemble = fit(
        lambda: mlp(2, 3, (8,)).double(), x, labels, [method, recorder],
        members=3, steps=STEPS, error=nn.functional.cross_entropy, **path.options,
    )  # fmt: skip
    path.assert_taken(ensemble, custom=not isinstance(transform, nn.Module))

    def loss(f, points):
        difference = f(points).softmax(1) - logits(points).softmax(1)
        kernel = torch.exp(-(difference**2).sum(1) / (2 * 0.5**2))
        return nn.functional.cross_entropy(f(x), labels) + 2 * kernel.mean()

    for i, network in recorder.networks.items():
        run_plain_loop(network, lambda f, i=i: loss(f, ensemble.draws["points"][i]), STEPS)
        assert_same_state(ensemble.member(i), network)


@pytest.mark.parametrize("others", [[], [Anchored(1.0)]])
@pytest.mark.parametrize(("bandwidth", "advice"), [(1e-7, "Raise band"), (1e3, "Lower band")])
def test_idle_repulsion_warns(rows, others, bandwidth, advice):
    method = Repulsive(reference, NearData(0.3), weight=[0, 1, 1], bandwidth=bandwidth)
    with pytest.warns(IdleWarning, match=advice):
        fit(make_network, *rows, [*others, method], members=3, steps=STEPS)


@pytest.mark.parametrize("settings", [{}, {"weight": 0, "bandwidth": 1e-7}])
def test_active_or_disabled_repulsion_does_not_warn(rows, settings):
    fit(make_network, *rows, Repulsive(reference, NearData(0.3), **settings), steps=STEPS)


def test_redrawn_points_are_new_at_every_step(rows, path):
    class SweepSampler:
        def sampler(self, member):
            points = iter(torch.linspace(-2, 2, 1000, dtype=torch.float64).view(-1, 2))
            return lambda count: torch.stack([next(points) for _ in range(count)])

    recorder = InitialStateRecorder()
    method = Repulsive(reference, SweepSampler(), n_points=4, weight=1, bandwidth=0.5, redraw=True)
    ensemble = fit(make_network, *rows, [method, recorder], members=2, steps=STEPS, **path.options)
    path.assert_taken(ensemble)
    draw = SweepSampler().sampler(None)
    draw(4)  # The first draw only gives the shapes.
    run_plain_loop(
        recorder.networks[1], lambda f: compute_equation_1(f, *rows, draw(4), 1, 0.5), STEPS
    )
    assert_same_state(ensemble.member(1), recorder.networks[1])


def test_bootstrap_equals_training_on_repeated_rows(rows, path):
    recorder = InitialStateRecorder()
    ensemble = fit(
        make_network, *rows, [Bootstrap(), recorder], members=3, steps=STEPS, **path.options
    )
    path.assert_taken(ensemble)
    for i, network in recorder.networks.items():
        x, y = (t.repeat_interleave(recorder.weights[i].long(), 0) for t in rows)
        assert len(x) == 12 > len(x.unique(dim=0))
        run_plain_loop(network, lambda f, x=x, y=y: ((f(x) - y) ** 2).mean(), STEPS)
        assert_same_state(ensemble.member(i), network)


def test_anchoring_matches_its_formula(rows, path):
    recorder, (x, y) = InitialStateRecorder(), rows
    ensemble = fit(
        make_network, x, y, [Anchored(0.5), recorder], members=2, steps=STEPS, **path.options
    )
    path.assert_taken(ensemble)
    network, start = recorder.networks[1], copy.deepcopy(recorder.networks[1])

    def loss(f):
        penalty = sum(
            3 * layer.in_features * ((w - w0.detach()) ** 2).sum()
            for layer, anchor in zip(f[::2], start[::2], strict=True)
            for w, w0 in zip(layer.parameters(), anchor.parameters(), strict=True)
        )
        return (((f(x) - y) ** 2).sum() + 0.5 * penalty) / len(x)

    run_plain_loop(network, loss, STEPS)
    assert_same_state(ensemble.member(1), network)


def test_anchored_linear_regression_matches_its_closed_form(rows):
    recorder, (x, y), noise, prior = InitialStateRecorder(), rows, 2.0, 0.5
    ensemble = fit(
        lambda: nn.Linear(2, 1, bias=False).double(), x, y, [Anchored(noise, prior), recorder],
        members=200, steps=300, optimizer=torch.optim.SGD, lr=0.1,
    )  # fmt: skip
    anchors = torch.cat([recorder.networks[i].weight for i in range(200)]).T
    precision = x.T @ x / noise + torch.eye(2) / prior
    expected = torch.linalg.solve(precision, x.T @ y / noise + anchors / prior)
    torch.testing.assert_close(torch.cat([m.weight for m in ensemble.members]).T, expected)
    assert anchors.var().item() == pytest.approx(prior, rel=0.2)


def test_randomized_prior_matches_its_formula(rows, path):
    recorder, (x, y) = InitialStateRecorder(), rows
    ensemble = fit(
        make_network, x, y, [RandomizedPrior(3.0), recorder], members=2, steps=STEPS, **path.options
    )
    path.assert_taken(ensemble)
    network, prior = recorder.networks[1].network, recorder.networks[1].prior
    run_plain_loop(network, lambda f: ((f(x) + 3 * prior(x) - y) ** 2).mean(), STEPS)
    torch.testing.assert_close(ensemble(x)[1], network(x) + 3 * prior(x))
    assert not torch.equal(prior(x), recorder.networks[0].prior(x))


def test_fixed_dropout_masks_differ_between_members(rows):
    def make_masked():
        return nn.Sequential(nn.Linear(2, 16), FixedDropout(0.5, 16).eval(), nn.Linear(16, 1))

    ensemble = assert_matches_plain_loop(make_masked, *rows, STEPS)
    assert not torch.equal(ensemble.member(0)[1].mask, ensemble.member(1)[1].mask)


def test_fixed_dropout_trains_with_fresh_masks_and_predicts_with_one(rows):
    """Dropout of half the inputs of a linear model is a ridge penalty."""
    x, y = rows
    ensemble = fit(
        lambda: nn.Sequential(FixedDropout(0.5, 2), nn.Linear(2, 1, bias=False)).double(), x, y,
        members=100, steps=400, optimizer=torch.optim.SGD, lr=0.02,
    )  # fmt: skip
    ridge = torch.linalg.solve(x.T @ x + (x.T @ x).diag().diag(), x.T @ y)
    weights = torch.cat([m[1].weight for m in ensemble.members])
    torch.testing.assert_close(weights.mean(0), ridge[:, 0], atol=0.015, rtol=0)
    assert weights.std(0).min() > 0.005
    member = ensemble.member(0)
    torch.testing.assert_close(member(x), x @ (member[1].weight * member[0].mask).T)


def test_repulsion_spreads_members_away_from_the_data():
    x, far = torch.linspace(-0.5, 0, 10), torch.tensor([0.5])
    options = {"steps": 500, "lr": 3e-3}
    g = fit(lambda: mlp(1, 1), x, x, members=1, **options)
    method = Repulsive(g, NearData(0.3), bandwidth=0.3, weight=0.01)
    plain, repelled = (fit(lambda: mlp(1, 1), x, x, m, **options) for m in (None, method))
    assert repelled(far).std() > 5 * plain(far).std()
    assert (repelled(x)[..., 0] - x).square().mean().sqrt() < 0.05


@pytest.mark.parametrize(
    "method", [Anchored(), Bootstrap(), RandomizedPrior(), Repulsive(reference, NearData(1))]
)
def test_every_method_is_replayed(rows, method):
    assert fit(make_network, *rows, method, members=3, steps=3).training_path.name == "replayed"


@pytest.mark.filterwarnings("ignore::repulsive.IdleWarning")
def test_training_runs_the_documented_loss(rows, monkeypatch):
    monkeypatch.setattr("repulsive.methods.similarity_loss", lambda f, *_, **__: 0 * f.sum() + 7)
    ensemble = fit(
        make_network, *rows, Repulsive(reference, NearData(1), weight=2), members=2, steps=3
    )
    assert (ensemble.history.penalty == 14).all()
