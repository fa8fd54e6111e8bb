"""The recipes of the chapter "Extending the library", against plain loops on every path."""

import ast
import copy
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from repulsive import InBox, Penalty, Repulsive, Trainer, fit, mlp

CHAPTER = Path(__file__).parents[1] / "notebooks" / "18_extending.py"
PATH_OPTIONS = {"plain": {"vectorize": False}, "batched": {}, "replayed": {"replay": True}}
MEMBER_COUNT, STEP_COUNT, LR = 3, 25, 0.01
X = torch.linspace(-1, 1, 12, dtype=torch.float64)[:, None]
Y = torch.sin(3 * X)
POINTS = torch.linspace(-2, 2, 5, dtype=torch.float64)[:, None]


@pytest.fixture(scope="module")
def recipes():
    """The chapter's functions and classes, without its fits."""
    module = ast.parse(CHAPTER.read_text("utf-8"))
    module.body = [
        node
        for node in module.body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
        or ast.unparse(node).startswith(("import torch", "from torch", "from repulsive"))
    ]
    namespace = {"__name__": "chapter"}
    exec(compile(module, CHAPTER, "exec"), namespace)
    return SimpleNamespace(**namespace)


@pytest.fixture(params=PATH_OPTIONS)
def path(request):
    return request.param


class InitialStateRecorder:
    """A method that copies each member's network and generator before the next method runs."""

    def __init__(self):
        self.states = {}

    def apply(self, member):
        self.states[member.index] = copy.deepcopy((member.network, member.rng))


def create_network():
    return mlp(1, 1, [8], activation=torch.nn.Tanh).double()


def fit_on_path(path, method, make=create_network, **options):
    """The ensemble, and each member's initial network and generator."""
    recorder = InitialStateRecorder()
    options |= {"members": MEMBER_COUNT, "steps": STEP_COUNT, "lr": LR, "dtype": torch.float64}
    ensemble = fit(make, X, Y, [recorder, method], **options, **PATH_OPTIONS[path])
    assert ensemble.training_path.name == path, ensemble.training_path.reason
    return ensemble, [recorder.states[index] for index in range(MEMBER_COUNT)]


def assert_matches_plain_loop(member, network, compute_loss):
    optimizer = torch.optim.Adam(network.parameters(), LR)
    for _ in range(STEP_COUNT):
        optimizer.zero_grad()
        compute_loss(network).backward()
        optimizer.step()
    torch.testing.assert_close(member.state_dict(), network.state_dict(), rtol=0, atol=1e-7)


def compute_mse(network):
    return (network(X) - Y).square().mean()


def test_bayesian_bootstrap_matches_plain_loop(recipes, path):
    # Weights add no code to the step, so it is replayed by default.
    options = {"replay": False} if path == "batched" else {}
    ensemble, states = fit_on_path(path, recipes.BayesianBootstrap(), **options)
    for member, (network, rng) in zip(ensemble.members, states, strict=True):
        weights = torch.tensor(rng.exponential(size=(len(X), 1)))

        def compute_loss(network, weights=weights):
            return (weights * (network(X) - Y) ** 2).sum() / weights.sum()

        assert_matches_plain_loop(member, network, compute_loss)


def test_penalty_at_points_matches_plain_loop(recipes, path):
    ensemble, states = fit_on_path(path, recipes.RandomConstant(POINTS))
    for index, (network, rng) in enumerate(states):
        constant = rng.normal(0, 2)
        assert ensemble.draws["constant"][index].item() == pytest.approx(constant)

        def compute_loss(network, constant=constant):
            return compute_mse(network) + 0.003 * ((network(POINTS) - constant) ** 2).mean()

        assert_matches_plain_loop(ensemble.member(index), network, compute_loss)


def test_custom_kernel_and_sampler_match_plain_loop(recipes, path):
    kernel = recipes.compute_cauchy_kernel
    method = Repulsive(torch.cos, recipes.sample_points, weight=0.5, bandwidth=0.3, kernel=kernel)
    ensemble, states = fit_on_path(path, method)
    for index, (network, _) in enumerate(states):

        def compute_loss(network, points=ensemble.draws["points"][index]):
            similarity = 0.09 / (0.09 + (network(points) - points.cos()) ** 2)
            return compute_mse(network) + 0.5 * similarity.mean()

        assert_matches_plain_loop(ensemble.member(index), network, compute_loss)


def test_callable_sampler_depends_on_seed_and_member_only(recipes):
    def draw_points(seed):
        method = Repulsive(torch.cos, recipes.sample_points, bandwidth=1.0)
        return fit(create_network, X, Y, method, members=2, steps=1, seed=seed).draws["points"]

    points = draw_points(0)
    torch.rand(1)
    global_state = torch.get_rng_state()
    assert draw_points(0).equal(points)
    assert torch.get_rng_state().equal(global_state)
    assert not draw_points(1).equal(points)
    assert not points[0].equal(points[1])


def test_mean_variance_network_matches_plain_loop(recipes, path):
    def predict_reference(x):
        return x.cos(), torch.ones_like(x)

    method = Repulsive(
        predict_reference, InBox(-2, 2), weight=2, bandwidth=0.5, transform=recipes.select_mean
    )
    ensemble, states = fit_on_path(path, method, recipes.MeanVariance, error=recipes.compute_nll)
    for index, (network, _) in enumerate(states):

        def compute_loss(network, points=ensemble.draws["points"][index]):
            mean, variance = network(X)
            log_density = torch.distributions.Normal(mean, variance.sqrt()).log_prob(Y)
            similarity = torch.exp(-((network(points)[0] - points.cos()) ** 2) / (2 * 0.5**2))
            return 2 * similarity.mean() - log_density.mean() - math.log(2 * math.pi) / 2

        assert_matches_plain_loop(ensemble.member(index), network, compute_loss)
        torch.testing.assert_close([output[index] for output in ensemble(X)], list(network(X)))


def create_self_repulsion_loss(network, rng):
    """For a weight of 0.5, a bandwidth of 0.25 and a decay of 0.75."""
    mean = network(POINTS).detach() + torch.tensor(rng.normal(0, 0.25, tuple(POINTS.shape)))

    def compute_loss(network):
        nonlocal mean
        outputs = network(POINTS)
        similarity = torch.exp(-((outputs - mean) ** 2) / (2 * 0.25**2)).mean()
        mean = 0.75 * mean + 0.25 * outputs.detach()
        return compute_mse(network) + 0.5 * similarity

    return compute_loss


def test_moving_mean_matches_plain_loop(recipes, path):
    ensemble, states = fit_on_path(path, recipes.SelfRepulsive(POINTS, 0.5, 0.25, 0.75))
    for member, (network, rng) in zip(ensemble.members, states, strict=True):
        assert_matches_plain_loop(member, network, create_self_repulsion_loss(network, rng))


def test_moving_mean_is_restored_from_trainer_state(recipes, path):
    def create_trainer(*methods):
        methods = [*methods, recipes.SelfRepulsive(POINTS, 0.5, 0.25, 0.75)]
        return Trainer(create_network, methods, members=MEMBER_COUNT, lr=LR, **PATH_OPTIONS[path])

    recorder = InitialStateRecorder()
    first, resumed = create_trainer(recorder), create_trainer()
    for _ in range(10):
        first.step(X, Y)
    resumed.load_state_dict(first.state_dict())
    for _ in range(STEP_COUNT - 10):
        resumed.step(X, Y)
    assert resumed.ensemble.training_path.name == path
    for index, member in enumerate(resumed.ensemble.members):
        network, rng = recorder.states[index]
        assert_matches_plain_loop(member, network, create_self_repulsion_loss(network, rng))


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        (lambda tensors, outputs, _: outputs.square(), r"scalar tensor; got shape \(4, 1\)"),
        (lambda tensors, outputs, _: 0.0, "scalar tensor; got float"),
        (lambda tensors, outputs, _: tensors.update(mean=outputs) or outputs.sum(), "in place"),
    ],
)
@pytest.mark.parametrize("replay", [None, True])
def test_invalid_formula_raises(formula, message, replay):
    def apply(member):
        member.penalties.append(Penalty(formula, {"mean": torch.zeros(4, 1)}))

    x = torch.arange(4.0)
    with pytest.raises(TypeError, match=message):
        fit(lambda: mlp(1, 1), x, x, SimpleNamespace(apply=apply), members=2, replay=replay)


def test_penalty_rejects_unknown_draw():
    with pytest.raises(ValueError, match=r"draws names \['points'\]"):
        Penalty(lambda *_: 0, draws=["points"])
