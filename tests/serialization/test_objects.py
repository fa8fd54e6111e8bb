"""The object codec, and its table of saved names."""

import inspect
import json
import subprocess
import sys
from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np
import pytest
import safetensors
import torch
from released_models import CASES, RELEASE_DIRECTORY, X, Y

from repulsive import (
    Agent,
    CountedWorld,
    Ensemble,
    Learner,
    NumberedStates,
    QLearning,
    RepulsiveClassifier,
    RepulsiveRegressor,
    load_agent,
    mlp,
)
from repulsive.agents import tally
from repulsive.serialization import container
from repulsive.serialization.names import SAVED_CLASSES
from repulsive.serialization.objects import Decoder, Encoder


def read_saved_fields(*paths):
    """Map each class name in these files, of any format version, to its fields' names."""

    def visit(node):
        match node:
            case ["object", name, arguments, state]:
                fields[name].update(arguments, state)
            case {"class": name, "fields": arguments}:
                fields[name].update(arguments)
        if isinstance(node, list | dict):
            for child in node.values() if isinstance(node, dict) else node:
                visit(child)

    fields = defaultdict(set)
    for path in paths:
        with safetensors.safe_open(path, "pt") as file:
            visit(json.loads(file.metadata()["description"]))
    return dict(fields)


def remove_new_fields(fields):
    """No released file has these."""
    return {name: own - {"replay"} for name, own in fields.items()}


def test_fixtures_hold_exactly_the_listed_classes_and_fields():
    expected = {
        name: {*entry.arguments.split(), *entry.state.split()}
        for name, entry in SAVED_CLASSES.items()
    }
    released = read_saved_fields(*RELEASE_DIRECTORY.parent.rglob("*.safetensors"))
    assert released == remove_new_fields(expected)


@pytest.mark.parametrize("name", SAVED_CLASSES)
def test_entry_matches_its_class(name):
    entry = SAVED_CLASSES[name]
    cls = entry.resolve_class()
    assert f"{cls.__module__}:{cls.__qualname__}" == f"repulsive.{entry.path}"
    assert set(entry.map_fields(entry.arguments).values()) == set(inspect.signature(cls).parameters)


@pytest.mark.parametrize(
    "name", ["tuple_space", "grid", "sampled", "anchored", "psrl_uniform", "q_learning"]
)
def test_new_agent_saves_every_released_field(name, tmp_path):
    """Fails if a state attribute is renamed in its class but not in the table."""
    CASES[f"agent_{name}"].train().save(tmp_path / "agent")
    expected = read_saved_fields(RELEASE_DIRECTORY / f"agent_{name}.safetensors")
    assert remove_new_fields(read_saved_fields(tmp_path / "agent")) == expected


def test_one_entry_renames_a_class_and_its_fields(monkeypatch):
    @dataclass
    class Buffer:
        max_size: int

    Buffer.__module__, Buffer.__qualname__ = tally.__name__, "Buffer"
    monkeypatch.setattr(tally, "Buffer", Buffer, raising=False)
    renamed = {"capacity": "max_size", "units": "statistics"}
    entry = replace(SAVED_CLASSES["Memory"], path="agents.tally:Buffer", renamed=renamed)
    monkeypatch.setitem(SAVED_CLASSES, "Memory", entry)
    description = ["object", "Memory", {"capacity": 5}, {"units": 2}]
    buffer = Decoder("file", {}).decode(description, "memory")
    assert (type(buffer), vars(buffer)) == (Buffer, {"max_size": 5, "statistics": 2})
    assert Encoder().encode(buffer) == description


def test_file_cannot_assign_an_unlisted_attribute():
    description = ["object", "Tally", {}, {"least": 1, "add": 2}]
    instance = Decoder("file", {}).decode(description, "tally")
    assert 1 in vars(instance).values()
    assert 2 not in vars(instance).values()


@pytest.mark.parametrize(
    ("predictor", "type_name"),
    [
        (["object", "Trainer", {}, {}], "Trainer"),
        ({"class": "repulsive.fitting:Trainer", "fields": {}}, "repulsive.fitting:Trainer"),
        (["set", 1], "set"),
    ],
)
def test_estimator_file_cannot_build_an_unlisted_type(predictor, type_name, tmp_path):
    description = {"parameters": {}, "predictor": predictor}
    container.write(tmp_path / "model", "RepulsiveRegressor", 2, description, {})
    with pytest.raises(ValueError, match=f"unknown serialized type '{type_name}'"):
        RepulsiveRegressor.load(tmp_path / "model")


@pytest.mark.parametrize(("base", "message"), [(QLearning, "own agents"), (Learner, "of type")])
def test_subclass_with_a_listed_name_cannot_be_saved(base, message, tmp_path):
    instance = type(base.__name__, (base,), {})()
    if base is Learner:
        instance = Agent(CountedWorld(NumberedStates(2), reward=instance))
    with pytest.raises(TypeError, match=f"{message}.* {base.__name__}"):
        instance.save(tmp_path / "agent")


def test_untrained_agent_keeps_its_settings(tmp_path):
    QLearning(discount=0.5).save(tmp_path / "agent")
    assert load_agent(tmp_path / "agent") == QLearning(discount=0.5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_mlp_weights_are_stored_in_the_narrowest_exact_type(dtype):
    network = mlp(2, 1, (3,), activation=torch.nn.SiLU).to(dtype)
    torch.nn.init.constant_(network[2].bias, 0.1)
    encoder = Encoder(mlps_only=True)
    description = encoder.encode(Ensemble([network.double()]))
    rng_state = torch.get_rng_state()
    decoded = Decoder("file", encoder.tensors).decode(description, "networks")
    assert {tensor.dtype for tensor in encoder.tensors.values()} == {dtype}
    assert torch.equal(decoded.member(0)(X.double()), network(X.double()))
    assert torch.equal(torch.get_rng_state(), rng_state)


@pytest.mark.parametrize(
    ("estimator_class", "method", "version"),
    [(RepulsiveRegressor, "predict_interval", 3), (RepulsiveClassifier, "novelty", 2)],
)
@pytest.mark.parametrize("hidden", [(), (4,)])
def test_new_estimator_round_trips_exactly(estimator_class, method, version, hidden, tmp_path):
    x = X.numpy()
    model = estimator_class(2, hidden=hidden, steps=5, random_state=0).fit(x, Y[:, 0].numpy() > 0)
    model.save(tmp_path / "model")
    assert container.read(tmp_path / "model", estimator_class.__name__, 9).version == version
    loaded = estimator_class.load(tmp_path / "model")
    np.testing.assert_array_equal(getattr(loaded, method)(x), getattr(model, method)(x))


def test_agent_round_trip_does_not_import_scikit_learn(tmp_path):
    code = (
        "import sys, repulsive; repulsive.load_agent(sys.argv[1]).save(sys.argv[2]);"
        "print('sklearn' in sys.modules)"
    )
    paths = RELEASE_DIRECTORY / "agent_grid.safetensors", tmp_path / "agent"
    assert subprocess.check_output([sys.executable, "-c", code, *paths], text=True) == "False\n"
