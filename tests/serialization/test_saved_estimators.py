import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from repulsive import RepulsiveRegressor

FIXTURES = Path(__file__).parents[1] / "fixtures"
VERSION_1 = FIXTURES / "version_1.safetensors"
ROWS = pd.DataFrame({"dose": [0.0, 0.5, 3.0], "âge": [20, 40, 90]})
MIXED = ROWS.assign(
    dose=[0.0, None, 3.0], town=["t1", "unseen", "t39"], day=["2024-02-01", None, "2031-01-01"]
)


def answers(model, x):
    return [
        model.predict(x),
        model.predict(x, return_std=True),
        model.predict_std_parts(x),
        model.predict_interval(x, 0.8),
        model.predict_members(x),
        model.noise_std_,
    ]


@pytest.mark.parametrize(("version", "x"), [(1, ROWS), (2, MIXED)])
def test_an_older_file_predicts_what_it_did_also_when_saved_again(tmp_path, version, x):
    expected = json.loads((FIXTURES / f"version_{version}.json").read_text())
    model = RepulsiveRegressor.load(FIXTURES / f"version_{version}.safetensors")
    model.save(tmp_path / "again")
    again = RepulsiveRegressor.load(tmp_path / "again")
    for stored, first, second in zip(expected, answers(model, x), answers(again, x), strict=True):
        np.testing.assert_allclose(first, stored, rtol=1e-9)
        np.testing.assert_array_equal(second, first)


def test_a_version_1_file_still_refuses_gaps():
    with pytest.raises(ValueError, match=r"'dose' .* row 1"):
        RepulsiveRegressor.load(VERSION_1).predict(ROWS.assign(dose=[0, None, 1]))


def test_a_new_process_predicts_the_same(tmp_path):
    model = RepulsiveRegressor(3, steps=20, random_state=np.int64(1)).fit(MIXED, [1, 2, 4])
    model.save(tmp_path / "model")
    MIXED.to_csv(tmp_path / "rows.csv", index=False)
    code = (
        "import pandas, repulsive; model = repulsive.RepulsiveRegressor.load('model');"
        "print([a.tolist() for a in model.predict(pandas.read_csv('rows.csv'), True)])"
    )
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path)
    np.testing.assert_array_equal(json.loads(printed), model.predict(MIXED, return_std=True))
    loaded = RepulsiveRegressor.load(tmp_path / "model")
    assert loaded.get_params() == model.get_params()
    with pytest.raises(ValueError, match="order"):
        loaded.predict(MIXED.iloc[:, ::-1])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda content: content[:-10], "truncated"),
        (lambda content: b"", "truncated"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "damaged"),
        (lambda content: content.replace(b'"version":"1"', b'"version":"9"'), "Upgrade"),
        (lambda content: pickle.dumps({"a": 1}), "not a saved"),
        (lambda content: safetensors.numpy.save({"a": np.ones(1)}), "not a saved"),
    ],
)
def test_a_bad_file_names_its_fault(tmp_path, spoil, cause):
    (tmp_path / "model").write_bytes(spoil(VERSION_1.read_bytes()))
    with pytest.raises(ValueError, match=cause):
        RepulsiveRegressor.load(tmp_path / "model")


def test_a_failed_save_keeps_the_older_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError("disk full")

    (tmp_path / "model").write_text("older")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="disk full"):
        RepulsiveRegressor.load(VERSION_1).save(tmp_path / "model")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["older"]
