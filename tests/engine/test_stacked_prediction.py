"""Predictions for a few rows through stacked parameters, against each member's own call."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from repulsive import Ensemble, Trainer, fit, mlp

MEMBER_COUNT = 9
X = torch.tensor([[0.3, -1.0], [-2.0, 0.5], [1.0, 1.0]])
GAIN = 1.0
TABLE = torch.ones(70_000)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2), nn.LeakyReLU(), nn.Dropout())
        self.last = nn.Linear(2, 1)

    def forward(self, x):
        return GAIN * self.last(self.body(x))


def fit_ensemble(make=Network):
    return fit(make, X, X[:, :1], members=MEMBER_COUNT, steps=3, lr=0.1)


def step_ensemble(make=Network):
    trainer = Trainer(make, members=MEMBER_COUNT, lr=0.1)
    for _ in range(6):
        trainer.step(X, X[:, :1])
    return trainer.ensemble


def assert_matches_members(ensemble, x=X):
    with torch.no_grad():
        expected = torch.stack([member(x) for member in ensemble.members])
    torch.testing.assert_close(ensemble(x), expected)


def is_stacked(ensemble, monkeypatch):
    ensemble(X)
    with monkeypatch.context() as patch:
        patch.setattr("repulsive.ensemble.predict_members", None)
        try:
            return ensemble(X) is not None
        except TypeError:
            return False


def test_fitted_stepped_copied_and_loaded_ensembles_use_stack(tmp_path, monkeypatch):
    ensemble = fit_ensemble()
    ensemble.save(tmp_path / "file")
    clones = copy.deepcopy(ensemble), pickle.loads(pickle.dumps(ensemble))
    for other in *clones, Ensemble.load(tmp_path / "file", Network):
        assert is_stacked(other, monkeypatch)
        assert other(X).equal(ensemble(X))
    for each in ensemble, step_ensemble():
        assert is_stacked(each, monkeypatch)
        assert_matches_members(each)
        assert_matches_members(each, X[:1])


EDITS = {
    "in place": lambda m: m.last.weight.data.mul_(2),
    "through NumPy": lambda m: m.last.bias.detach().numpy().fill(3),
    "a state": lambda m: m.load_state_dict(Network().state_dict()),
    "a buffer": lambda m: m.body[0].running_mean.add_(1),
    "new data": lambda m: setattr(m.last.weight, "data", torch.ones(1, 2)),
    "transposed": lambda m: setattr(m.body[1].weight, "data", m.body[1].weight.data.T),
    "a new parameter": lambda m: setattr(m.last, "weight", nn.Parameter(torch.ones(1, 2))),
    "a new layer": lambda m: m.body.__setitem__(2, nn.Tanh()),
    "one more layer": lambda m: m.body.append(nn.Sigmoid()),
    "a setting": lambda m: setattr(m.body[0], "eps", 1.0),
    "a hook": lambda m: m.last.register_forward_hook(lambda *call: call[2] + 1),
    "a method": lambda m: setattr(m.last, "forward", lambda x: x[:, :1]),
    "in shared memory": lambda m: m.share_memory().last.bias.data.add_(1),
    "a mode": lambda m: m.body[0].train(),
}


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("is_warm", [True, False])
@pytest.mark.parametrize("create_ensemble", [fit_ensemble, step_ensemble])
def test_prediction_reflects_modified_member(create_ensemble, is_warm, edit):
    ensemble = create_ensemble()
    if is_warm:
        ensemble(X)
    before = ensemble.member(4)(X)
    EDITS[edit](ensemble.member(4))
    assert not ensemble.member(4)(X).equal(before)
    assert_matches_members(ensemble)


def test_prediction_reflects_global_hooks_variables_and_replaced_members(monkeypatch):
    ensemble = fit_ensemble()
    ensemble(X)
    with nn.modules.module.register_module_forward_hook(
        lambda layer, _, out: out + (type(layer) is Network)
    ):
        assert_matches_members(ensemble)
    with monkeypatch.context() as patch:
        patch.setitem(globals(), "GAIN", 3.0)
        assert_matches_members(ensemble)
    ensemble.members[2] = Network().eval()
    assert_matches_members(ensemble)
    assert_matches_members(fit_ensemble().double(), X.double())


def test_prediction_reflects_modified_external_tensor():
    class WithTable(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.table[0]

    def make():
        network = WithTable(2, 1)
        network.table = TABLE
        return network

    ensemble = fit_ensemble(make)
    ensemble(X)
    TABLE.add_(1)
    assert_matches_members(ensemble)


def test_prediction_reflects_deleted_layer():
    ensemble = fit_ensemble(lambda: mlp(2, 1, dropout=0.5))
    for member in ensemble.members:
        del member[2]
    assert_matches_members(ensemble)


def test_member_that_references_its_ensemble_can_be_copied():
    ensemble = fit_ensemble()
    ensemble.member(0).owners = [ensemble]
    assert copy.deepcopy(ensemble.member(0))(X).equal(ensemble.member(0)(X))


def test_stack_is_used_again_after_train_mode(monkeypatch):
    ensemble = fit_ensemble()
    ensemble.members.train()
    assert not ensemble(X).equal(ensemble(X))
    assert is_stacked(ensemble.eval(), monkeypatch)


class BranchingInEval(nn.Linear):
    """Training never evaluates its data-dependent branch."""

    def forward(self, x):
        return super().forward(x if self.training or x.sum() > 0 else -x)


class CountingInEval(nn.Linear):
    def __init__(self):
        super().__init__(2, 1)
        self.register_buffer("call_count", torch.zeros(()))

    def forward(self, x):
        return super().forward(x) if self.training else 0 * x[:, :1] + self.call_count.add_(1)


def test_branches_and_side_effects_of_eval_mode_run():
    ensemble = fit_ensemble(lambda: BranchingInEval(2, 1))
    for x in X.abs(), -X.abs():
        assert_matches_members(ensemble, x)
    counting = fit_ensemble(CountingInEval)
    assert [counting(X).unique().tolist() for _ in range(3)] == [[1], [2], [3]]


def test_concurrent_predictions_do_not_interfere():
    ensemble, rows = fit_ensemble(), torch.linspace(-3, 3, 400).view(-1, 1, 2)
    with ThreadPoolExecutor(4) as pool:
        assert torch.stack(list(pool.map(ensemble, rows))).equal(
            torch.stack(list(map(ensemble, rows)))
        )


def test_saving_one_member_writes_no_other():
    def get_file_size(network):
        torch.save(network.state_dict(), file := io.BytesIO())
        return file.tell()

    assert get_file_size(fit_ensemble(lambda: mlp(2, 1)).member(3)) == get_file_size(mlp(2, 1))
