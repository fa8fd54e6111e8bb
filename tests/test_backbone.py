"""``backbone=``: one frozen module, evaluated once and stored once for all members."""

import copy
from functools import partial

import pytest
import torch
from oracle import assert_same_state, draw_normal, select_first_column
from torch import nn

from repulsive import (
    Anchored,
    Bootstrap,
    Ensemble,
    FromPool,
    NearData,
    RandomizedPrior,
    Repulsive,
    Trainer,
    fit,
    mlp,
)

POOL = draw_normal(7, 2, seed=1)


def make_backbone(seed=0, width=5):
    """Trainable and in train mode, in which it would be random and would modify its buffers."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        layers = nn.Linear(2, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 3)
        return nn.Sequential(*layers).double()


def make_head():
    return mlp(3, 1, (4,)).double()


def compute_features(x):
    return make_backbone().eval()(x).detach()


def create_repulsion(points, reference=select_first_column, **options):
    return Repulsive(reference, points, n_points=4, weight=1, bandwidth=1, **options)


METHODS = {
    "none": lambda pool: None,
    "anchored_prior": lambda pool: [Anchored(1, rows=12), RandomizedPrior()],
    "near_data": lambda pool: create_repulsion(NearData([0.1, 0.2, 0.3])),
    "redrawn_pool": lambda pool: create_repulsion(FromPool(pool), redraw=True),
}


@pytest.mark.parametrize("name", METHODS)
def test_heads_match_training_on_precomputed_features(rows, explicit_path, train, name):
    (x, y), options = rows, {"members": 2, "steps": 5}
    actual = train(
        make_head, x, y, METHODS[name](POOL), backbone=make_backbone(), **options,
        **explicit_path.options,
    )  # fmt: skip
    features, method = compute_features(x), METHODS[name](compute_features(POOL))
    expected = train(make_head, features, y, method, vectorize=False, **options)
    explicit_path.assert_taken(actual)
    assert_same_state(actual.members, expected.members)
    torch.testing.assert_close(actual.draws, expected.draws)
    torch.testing.assert_close(actual(x), expected(features))
    torch.testing.assert_close(actual.member(1)(x), expected(features)[1])


class CountingBackbone(nn.Linear):
    row_counts = None

    def forward(self, x):
        self.row_counts.append(len(x))
        return super().forward(x)


@pytest.fixture
def row_counts(monkeypatch):
    """The number of rows in each call of any ``CountingBackbone``."""
    monkeypatch.setattr(CountingBackbone, "row_counts", [])
    return CountingBackbone.row_counts


def test_fit_and_prediction_evaluate_each_row_once(rows, path, row_counts):
    methods = [Bootstrap(), create_repulsion(FromPool(POOL), redraw=True)]
    options = {"members": 5, "steps": 6, "batch_size": 4} | path.options
    ensemble = fit(make_head, *rows, methods, backbone=CountingBackbone(2, 3), **options)
    path.assert_taken(ensemble)
    ensemble(rows[0][:3])
    assert row_counts == [12, 7, 3]


def test_trainer_evaluates_each_batch_and_pool_once(rows, row_counts):
    method = create_repulsion(FromPool(POOL), redraw=True)
    trainer = Trainer(make_head, method, members=5, backbone=CountingBackbone(2, 3))
    for _ in range(3):
        trainer.step(*rows)
    assert row_counts == [12, 7, 12, 12]


def test_features_of_many_rows_are_computed_in_batches(row_counts):
    x, options = draw_normal(10_000, 2), {"members": 2, "steps": 1, "batch_size": 8}
    fit(make_head, x, x[:, 0], backbone=CountingBackbone(2, 3), **options)
    assert sum(row_counts) == 10_000 > 2 * max(row_counts)


@pytest.mark.parametrize("dtype", [None, torch.float32])
def test_users_module_is_not_modified(rows, train, dtype):
    backbone = make_backbone()
    ensemble = train(make_head, *rows, members=2, steps=5, backbone=backbone, dtype=dtype)
    ensemble.train()(rows[0]).sum().backward()
    ensemble.float()
    assert_same_state(backbone, make_backbone(), 0)
    assert all(layer.training for layer in backbone.modules())
    assert all(p.requires_grad and p.grad is None for p in backbone.parameters())


def test_backbone_stays_frozen_in_train_mode(rows):
    ensemble = fit(make_head, *rows, members=2, steps=1, backbone=make_backbone())
    expected = ensemble(rows[0])
    torch.testing.assert_close(ensemble.train()(rows[0]), expected)
    trainable = {id(p) for p in ensemble.parameters() if p.requires_grad}
    assert trainable == set(map(id, ensemble.members.parameters()))


def test_backbone_is_stored_once(rows, tmp_path):
    backbone = make_backbone(width=5000)
    backbone_bytes = sum(tensor.nbytes for tensor in backbone.state_dict().values())
    ensemble = fit(make_head, *rows, members=6, steps=1, backbone=backbone)
    ensemble.save(tmp_path / "file")
    assert backbone_bytes < (tmp_path / "file").stat().st_size < 1.2 * backbone_bytes
    for index in range(6):
        assert next(ensemble.member(index).parameters()).data_ptr() == backbone[0].weight.data_ptr()


def test_load_uses_saved_weights_and_leaves_argument_unchanged(rows, tmp_path, train):
    saved = train(make_head, *rows, members=2, steps=2, backbone=make_backbone())
    saved.save(tmp_path / "file")
    other = make_backbone(seed=1)
    loaded = Ensemble.load(tmp_path / "file", make_head, backbone=other)
    assert torch.equal(loaded(rows[0]), saved(rows[0]))
    assert_same_state(other, make_backbone(seed=1), 0)
    assert_same_state(fit(loaded, *rows, steps=2), fit(saved, *rows, steps=2), 0)


def test_load_with_missing_unexpected_or_mismatched_backbone_raises(rows, tmp_path):
    (x, y), file = rows, tmp_path / "file"
    fit(make_head, x, y, members=2, steps=1, backbone=make_backbone()).save(file)
    with pytest.raises(ValueError, match="with a backbone: pass backbone="):
        Ensemble.load(file, make_head)
    with pytest.raises(ValueError, match=r"(?s)backbone is not that of.*size mismatch"):
        Ensemble.load(file, make_head, backbone=make_backbone(width=6))
    fit(make_head, compute_features(x), y, members=2, steps=1).save(file)
    with pytest.raises(ValueError, match="without a backbone: leave out backbone="):
        Ensemble.load(file, make_head, backbone=make_backbone())


def test_further_training_keeps_backbone(rows):
    run_fit = partial(fit, x=rows[0], y=rows[1], members=2, optimizer=torch.optim.SGD, lr=0.1)
    start = run_fit(make_head, steps=2, backbone=make_backbone())
    expected = run_fit(make_head, steps=4, backbone=make_backbone())
    assert_same_state(run_fit(start, steps=2), expected)
    assert_same_state(copy.deepcopy(expected), expected, 0)
    with pytest.raises(ValueError, match="keeps the backbone that it has"):
        run_fit(start, steps=2, backbone=make_backbone(seed=1))


def test_reference_ensemble_is_evaluated_on_features(rows):
    run_fit = partial(fit, make_head, *rows, steps=3, backbone=make_backbone())
    reference = run_fit(members=1, seed=1)
    methods = [create_repulsion(NearData(1), g) for g in (reference, reference.members[0])]
    assert_same_state(*(run_fit(method, members=2) for method in methods), 0)
    with pytest.raises(ValueError, match="the reference has another backbone"):
        run_fit(methods[0], members=2, backbone=make_backbone(seed=1))


class TextEncoder(nn.Embedding):
    def forward(self, input_ids, attention_mask):
        return (super().forward(input_ids) * attention_mask[..., None]).sum(1)


def test_backbone_takes_token_mappings_of_any_length():
    def tokenize(row_count, length):
        ids = torch.arange(row_count * length).view(row_count, length) % 11
        return {"input_ids": ids, "attention_mask": ids > 2}

    encoder, method = TextEncoder(11, 3), create_repulsion(FromPool(tokenize(5, 9)))
    ensemble = fit(
        make_head, tokenize(8, 4), draw_normal(8), method, members=2, steps=3, backbone=encoder
    )
    assert ensemble.training_path.name == "replayed"
    x = tokenize(3, 6)
    torch.testing.assert_close(ensemble(x)[1], ensemble.members[1](encoder(**x).double()))
    torch.testing.assert_close(ensemble(x)[1], ensemble.member(1)(**x))


def test_per_member_rows_pass_through_backbone(rows):
    (x, y), options = (torch.stack([t, t.flip(0) / 2]) for t in rows), {"members": 2, "steps": 3}
    features = torch.stack([compute_features(own) for own in x])
    actual = fit(make_head, x, y, per_member=True, backbone=make_backbone(), **options)
    expected = fit(make_head, features, y, per_member=True, **options)
    torch.testing.assert_close(actual(x, per_member=True), expected(features, per_member=True))


def test_inputs_that_backbone_rejects_raise_with_shape(rows):
    with pytest.raises(ValueError, match=r"backbone cannot take inputs with shape \(12, 4\)"):
        fit(make_head, draw_normal(12, 4), rows[1], backbone=make_backbone())
