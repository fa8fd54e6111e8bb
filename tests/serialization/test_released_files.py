"""Every file that a release wrote loads, and predicts what it did."""

import json

import gymnasium
import numpy as np
import pandas as pd
import pytest
from released_models import CASES, FIXTURES, RELEASE_DIRECTORY, make_mlp

from repulsive import Ensemble, RepulsiveClassifier, explore, load_agent, paper

PREDICTIONS = json.loads((RELEASE_DIRECTORY / "predictions.json").read_text())


def load_fixture(name):
    return CASES[name].load(RELEASE_DIRECTORY / f"{name}.safetensors")


@pytest.mark.parametrize("name", PREDICTIONS)
def test_released_file_predicts_as_recorded(name):
    actual, expected = CASES[name].predict(load_fixture(name)), PREDICTIONS[name]
    assert actual.keys() == expected.keys()
    # Estimators predict in float64.
    tolerance = 1e-5 if name.startswith(("ensemble", "agent")) else 1e-8
    for key, values in expected.items():
        assert np.shape(actual[key]) == np.shape(values), key
        np.testing.assert_allclose(actual[key], values, tolerance, tolerance, err_msg=key)


@pytest.mark.parametrize("name", PREDICTIONS)
def test_released_file_predicts_identically_when_saved_again(name, tmp_path):
    case, model = CASES[name], load_fixture(name)
    model.save(tmp_path / "model")
    actual = case.predict(case.load(tmp_path / "model"))
    for key, values in case.predict(model).items():
        np.testing.assert_array_equal(actual[key], values, err_msg=key)


@pytest.mark.parametrize("name", [name for name in PREDICTIONS if CASES[name].make_env])
def test_released_agent_resumes_exploring(name):
    rollouts = explore(CASES[name].make_env, load_fixture(name), episodes=1)
    assert rollouts.returns.shape == (len(PREDICTIONS[name]["policy"]), 1)


@pytest.mark.parametrize("save_again", [False, True])
@pytest.mark.parametrize("name", ["counted", "learnt", "psrl", "qlearning"])
def test_first_version_1_agent_acts_as_recorded(name, save_again, tmp_path):
    expected = json.loads((FIXTURES / "agents_1.json").read_text())[name]
    agent = load_agent(FIXTURES / f"agent_1_{name}.safetensors")
    if save_again:
        agent.save(tmp_path / "agent")
        agent = load_agent(tmp_path / "agent")
    make_env = (lambda: gymnasium.make("FrozenLake-v1")) if name == "counted" else paper.line
    assert list(map(agent.policy, expected["observations"])) == expected["actions"]
    assert explore(make_env, agent, episodes=1).returns.shape == (1, 1)


@pytest.mark.parametrize("save_again", [False, True])
def test_first_version_1_classifier_predicts_as_recorded(save_again, tmp_path):
    model = RepulsiveClassifier.load(FIXTURES / "classifier_1.safetensors")
    if save_again:
        model.save(tmp_path / "model")
        model = RepulsiveClassifier.load(tmp_path / "model")
    probabilities, novelty, is_novel = json.loads((FIXTURES / "classifier_1.json").read_text())
    x = pd.DataFrame({"dose": [0.0, None, 3.0], "town": ["Oslo", "unseen", "Köln"]})
    assert model.repulsion_ > 0
    np.testing.assert_allclose(model.predict_proba(x), probabilities, rtol=1e-7)
    np.testing.assert_allclose(model.novelty(x), novelty, rtol=1e-7)
    assert model.is_novel(x, 0.2).tolist() == is_novel


def test_first_version_1_ensemble_predicts_as_recorded():
    expected = json.loads((FIXTURES / "ensemble_1.json").read_text())
    ensemble = Ensemble.load(FIXTURES / "ensemble_1.safetensors", make_mlp)
    reordered = pd.DataFrame({"b": [1.0, -1.0], "a": [0.0, 2.0]})
    np.testing.assert_allclose(ensemble(reordered), expected, atol=1e-5)
    assert ensemble.history.penalty.shape == (2, 3)
    assert ensemble.draws["points"].shape == (2, 20, 2)
