"""Mappings and tuples of tensors as inputs, targets and outputs."""

from collections import UserDict
from functools import partial
from operator import itemgetter
from typing import NamedTuple

import pytest
import torch
from oracle import (
    InitialStateRecorder,
    assert_matches_plain_loop,
    assert_same_state,
    call_network,
    draw_normal,
    run_plain_loop,
)
from torch import Tensor, nn

from repulsive import (
    Anchored,
    Bootstrap,
    Ensemble,
    FromPool,
    InBox,
    NearData,
    RandomizedPrior,
    Repulsive,
    Trainer,
    fit,
)

VALUES, IDS, Y = draw_normal(10, 2), torch.arange(30).view(10, 3) % 7, draw_normal(10, 1, seed=1)
# The mapping is in neither alphabetical order nor that of the signature.
INPUTS = {"mapping": {"values": VALUES, "ids": IDS}, "tuple": (IDS, VALUES)}
X = INPUTS["mapping"]


class Gaussian(NamedTuple):
    mean: Tensor
    scale: Tensor


def create_dict(mean, scale):
    return {"mean": mean, "scale": scale}


def create_tuple(mean, scale):
    return mean, scale


class Network(nn.Module):
    def __init__(self, create_output=create_tuple):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(7, 2), nn.Linear(2, 2)
        self.create_output = create_output
        self.double()

    def forward(self, ids, values):
        outputs = self.linear(self.embedding(ids).mean(1) + values)
        return self.create_output(outputs[:, :1], outputs[:, 1:].sigmoid() + 0.5)


def compute_nll(outputs, y):
    mean, scale = outputs.values() if isinstance(outputs, dict) else outputs
    return ((mean - y) / scale).square() / 2 + scale.log()


def map_inputs(function, x):
    if isinstance(x, dict):
        return {key: function(tensor) for key, tensor in x.items()}
    return tuple(map(function, x))


def compute_reference(ids, values):
    return values[:, :1] + ids[:, :1] / 7, None


def create_repulsion(points, **options):
    settings = {"n_points": 4, "weight": 1, "bandwidth": 1, "transform": itemgetter(0)}
    return Repulsive(compute_reference, points, **settings | options)


@pytest.mark.parametrize(
    ("structure", "create_output"),
    [("mapping", create_tuple), ("tuple", create_dict), ("mapping", Gaussian)],
)
def test_structured_data_matches_plain_loop(path, train, structure, create_output):
    def error(outputs, y):
        output_types.add(type(outputs))
        return compute_nll(outputs, y)

    x, make, output_types = INPUTS[structure], partial(Network, create_output), set()
    ensemble = assert_matches_plain_loop(make, x, Y, 5, error=error, train=train, **path.options)
    path.assert_taken(ensemble, custom=True)
    actual, expected = ensemble(x), [call_network(member, x) for member in ensemble.members]
    assert output_types == {type(actual)} == {type(expected[0])}
    for key in actual if isinstance(actual, dict) else range(2):
        torch.testing.assert_close(actual[key], torch.stack([own[key] for own in expected]))


METHODS = {
    "bootstrap": lambda x: Bootstrap(),
    "anchored": lambda x: Anchored(1),
    "prior": lambda x: RandomizedPrior(0.5),
    "pool": lambda x: create_repulsion(FromPool(x)),
    "near_data": lambda x: create_repulsion(NearData(0.5), redraw=True),
    "function": lambda x: create_repulsion(lambda n: map_inputs(lambda t: t[:1].expand(n, -1), x)),
}


@pytest.mark.parametrize("structure", INPUTS)
@pytest.mark.parametrize("name", METHODS)
def test_every_method_agrees_across_paths_on_structured_minibatches(structure, name):
    x, options = INPUTS[structure], {"members": 2, "steps": 5, "batch_size": 4}
    run_fit = partial(fit, Network, x, Y, error=compute_nll, **options)
    expected = run_fit(METHODS[name](x), vectorize=False)
    assert not torch.equal(expected(x)[0], run_fit(vectorize=False)(x)[0])
    for replay, path_name in (None, "batched"), (True, "replayed"):
        actual = run_fit(METHODS[name](x), replay=replay)
        assert actual.training_path.name == path_name, actual.training_path
        assert_same_state(actual, expected)


def test_repulsion_from_structured_pool_matches_equation_1(explicit_path, train):
    recorder, pool = InitialStateRecorder(), {"values": 2 * VALUES, "ids": IDS.flip(0)}
    methods, options = [create_repulsion(FromPool(pool)), recorder], explicit_path.options
    ensemble = train(Network, X, Y, methods, members=2, steps=6, error=compute_nll, **options)
    explicit_path.assert_taken(ensemble)
    points = {key: ensemble.draws[f"points.{key}"][1] for key in pool}
    indices = torch.cdist(points["values"], pool["values"]).argmin(1)
    torch.testing.assert_close(points, map_inputs(itemgetter(indices), pool))

    def compute_loss(f):
        difference = f(**points)[0] - compute_reference(**points)[0]
        return compute_nll(f(**X), Y).mean() + (-difference.square() / 2).exp().mean()

    run_plain_loop(recorder.networks[1], compute_loss, 6)
    assert_same_state(ensemble.member(1), recorder.networks[1])


def test_near_data_perturbs_only_floating_inputs():
    method = create_repulsion(NearData(1e-3))
    draws = fit(Network, X, Y, method, members=1, steps=1, error=compute_nll).draws
    distances, indices = torch.cdist(draws["points.values"][0], VALUES).min(1)
    assert 0 < distances.min() <= distances.max() < 0.01
    assert torch.equal(draws["points.ids"][0], IDS[indices])


def test_structured_targets_reach_loss(path, train):
    def error(outputs, y):
        return compute_nll(outputs, y["target"]) * y["is_observed"]

    y, options = {"target": Y, "is_observed": Y > -1}, {"train": train} | path.options
    ensemble = assert_matches_plain_loop(Network, X, y, 5, error=error, **options)
    path.assert_taken(ensemble, custom=True)


def test_epoch_and_per_member_prediction_take_structured_inputs(explicit_path):
    x, y = map_inputs(lambda t: torch.stack([t, t.flip(0)]), X), torch.stack([Y, Y.flip(0)])
    actual = Trainer(Network, members=2, error=compute_nll, **explicit_path.options)
    expected = Trainer(Network, members=2, error=compute_nll, vectorize=False)
    actual.epoch(x, y, 2)
    for start in range(0, 10, 2):
        select = itemgetter((slice(None), slice(start, start + 2)))
        expected.step(map_inputs(select, x), select(y), per_member=True)
    explicit_path.assert_taken(actual.ensemble)
    assert_same_state(actual.ensemble, expected.ensemble)
    means, _ = actual.ensemble(x, per_member=True)
    torch.testing.assert_close(means[1], actual.ensemble(X)[0][1].flip(0))


@pytest.mark.parametrize("structure", INPUTS)
def test_structured_ensemble_is_saved_and_trained_further(tmp_path, structure):
    x, options = INPUTS[structure], {"steps": 2, "error": compute_nll}
    saved = fit(Network, x, Y, create_repulsion(FromPool(x)), members=2, **options)
    saved.save(tmp_path / "file")
    loaded = Ensemble.load(tmp_path / "file", Network)
    torch.testing.assert_close((loaded(x), loaded.draws), (saved(x), saved.draws))
    assert_same_state(fit(loaded, x, Y, **options), fit(saved, x, Y, **options), 0)


def test_any_mapping_of_arrays_is_accepted():
    run_fit = partial(fit, Network, y=Y, members=2, steps=2, error=compute_nll)
    x = UserDict(ids=IDS.tolist(), values=VALUES.numpy())
    torch.testing.assert_close(run_fit(x)(x), run_fit(X)(X))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"x": X | {"ids": IDS[:9]}},
            r"same rows; got 'ids' of shape \(9, 3\).*'values' of shape \(10, 2\)",
        ),
        ({"x": (IDS, VALUES[:9])}, r"same rows; got 0 of shape \(10, 3\).*1 of shape \(9, 2\)"),
        ({"x": X | {"values": draw_normal(10, 5)}}, r"cannot take x.*'values' of shape \(10, 5\)"),
        ({"x": X | {"mask": IDS}}, r"cannot take x.*'mask' of shape \(10, 3\)"),
        ({"x": X | {"values": VALUES * torch.nan}}, r"x\['values'\] holds NaN"),
        ({"x": X | {"ids": ["text"] * 10}}, r"x\['ids'\] must hold only numbers"),
        ({"y": {"target": Y[:9]}}, r"y has 'target' of shape \(9, 1\)"),
        (
            {"method": create_repulsion(FromPool({"ids": IDS}))},
            r"the pool has 'ids' of shape \(rows, 3\), but x.*'values'",
        ),
        (
            {"method": create_repulsion(FromPool(VALUES))},
            r"the pool has shape \(rows, 2\), but x has 'ids'",
        ),
        (
            {"method": create_repulsion(FromPool(X | {"values": draw_normal(10, 5)}))},
            r"'values' of shape \(\w+, 5\)",
        ),
        (
            {"method": create_repulsion(InBox(0, 1))},
            r"InBox needs one continuous input.*'ids' of shape",
        ),
    ],
)
def test_invalid_structure_raises_with_key_and_shape(arguments, message):
    defaults = {"x": X, "y": Y, "members": 2, "steps": 1, "error": compute_nll}
    with pytest.raises(ValueError, match=message):
        fit(Network, **defaults | arguments)


def test_prediction_with_missing_key_raises_with_trained_structure():
    ensemble = fit(Network, X, Y, members=2, steps=1, error=compute_nll)
    with pytest.raises(
        ValueError, match=r"'ids' of shape \(10, 3\).*'values' of shape \(rows, 2\)"
    ):
        ensemble({"ids": IDS})


def test_structured_output_requires_error_and_transform():
    with pytest.raises(TypeError, match=r"network returns tuple.*Pass error="):
        fit(Network, X, Y, members=2, steps=1)
    method = create_repulsion(FromPool(X), transform=None)
    with pytest.raises(TypeError, match=r"got tuple\. Select it with transform"):
        fit(Network, X, Y, method, members=2, steps=1, error=compute_nll)
