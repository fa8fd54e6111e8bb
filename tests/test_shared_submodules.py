"""A frozen submodule that ``make`` gives to every member is stored once."""

import copy

import pytest
import torch
from oracle import assert_matches_plain_loop, assert_same_state, run_plain_loop
from torch import nn

from repulsive import Ensemble, RandomizedPrior, Trainer, fit


def create_factory(width=4):
    """Returns the shared encoder, and a ``make`` that uses it."""
    encoder = nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 3))
    encoder.double().requires_grad_(False)
    return encoder, lambda: nn.Sequential(encoder, nn.Linear(3, 1).double())


def get_frozen_addresses(module):
    return {p.data_ptr() for p in module.parameters() if not p.requires_grad}


def test_members_share_memory_and_match_plain_loop(rows, path, train):
    encoder, make = create_factory()
    expected = copy.deepcopy(encoder)
    ensemble = assert_matches_plain_loop(make, *rows, train=train, **path.options)
    path.assert_taken(ensemble)
    assert get_frozen_addresses(ensemble) == get_frozen_addresses(encoder)
    assert_same_state(encoder, expected, 0)
    assert encoder.training


def test_sharing_survives_stacking_copying_and_further_training(rows):
    ensemble = fit(create_factory()[1], *rows, members=9, steps=2)
    for other in ensemble, copy.deepcopy(ensemble), fit(ensemble, *rows, steps=1):
        torch.testing.assert_close(other(rows[0][:2])[8], other.member(8)(rows[0][:2]))
        assert len(get_frozen_addresses(other)) == 4


def test_file_holds_one_copy_and_load_shares_it(rows, tmp_path):
    (encoder, make), file = create_factory(5000), tmp_path / "file"
    saved = fit(make, *rows, members=6, steps=1)
    saved.save(file)
    encoder_bytes = sum(parameter.nbytes for parameter in encoder.parameters())
    assert encoder_bytes < file.stat().st_size < 1.2 * encoder_bytes
    other_encoder, make_other = create_factory(5000)
    expected = copy.deepcopy(other_encoder)
    for factory in make, make_other:
        loaded = Ensemble.load(file, factory)
        assert torch.equal(loaded(rows[0]), saved(rows[0]))
        assert len(get_frozen_addresses(loaded)) == 4
    assert_same_state(other_encoder, expected, 0)


def test_prior_shares_submodule_too(rows):
    ensemble = fit(create_factory()[1], *rows, RandomizedPrior(), members=3, steps=1)
    assert len(get_frozen_addresses(ensemble)) == 4 + 3 * 2


def test_dtype_conversion_leaves_users_module_unchanged(rows):
    encoder, make = create_factory()
    ensemble = fit(make, *rows, members=3, steps=1, dtype=torch.float32)
    assert len(get_frozen_addresses(ensemble)) == 4
    assert encoder[0].weight.dtype == torch.float64


@pytest.mark.parametrize("unfreeze_step", [0, 5])
def test_unfreezing_in_trainer_gives_each_member_its_own_copy(rows, explicit_path, unfreeze_step):
    (encoder, make), (x, y) = create_factory(), rows
    expected = copy.deepcopy(encoder)
    trainer = Trainer(make, members=3, optimizer=torch.optim.SGD, **explicit_path.options)
    clones = [copy.deepcopy(member) for member in trainer.ensemble.members]
    for step in range(8):
        for module in (trainer.ensemble, *clones) if step == unfreeze_step else ():
            module.requires_grad_()
        trainer.step(x, y)
        for clone in clones:
            run_plain_loop(clone, lambda f: (f(x) - y).square().mean(), 1, torch.optim.SGD)
    assert_same_state(trainer.ensemble.members, nn.ModuleList(clones))
    assert_same_state(encoder, expected, 0)
    assert not encoder[0].weight.requires_grad


def test_unfreezing_before_further_training_gives_each_member_its_own_copy(rows, explicit_path):
    encoder, make = create_factory()
    expected = copy.deepcopy(encoder)
    start = fit(make, *rows, members=3, steps=2).requires_grad_()
    further = assert_matches_plain_loop(start, *rows, **explicit_path.options)
    assert not torch.equal(further.member(0)[0][0].weight, further.member(1)[0][0].weight)
    assert_same_state(encoder, expected, 0)
