"""The network receives the user's data with the dtypes, axes and columns of a plain loop."""

import numpy as np
import pandas as pd
import pytest
import torch
from oracle import assert_matches_plain_loop, assert_same_state, draw_normal, make_mlp
from torch import nn

from repulsive import FromPool, InBox, NearData, Repulsive, fit, mlp


def test_container_type_does_not_change_result():
    x, y = np.arange(6), np.arange(6.0)[::-1]

    def fit_and_predict(x, y):
        return fit(lambda: mlp(1, 1, (4,)), x, y, members=2, steps=5)(x)

    expected = fit_and_predict(torch.arange(6.0)[:, None], torch.tensor(y.copy())[:, None])
    assert expected.shape == (2, 6, 1)
    frame = pd.DataFrame({"x": pd.array(x, "Int64"), "y": y})
    for pair in [(x, y), (x.tolist(), y.astype(int).tolist()), (frame[["x"]], frame["y"])]:
        assert torch.equal(fit_and_predict(*pair), expected)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.uint32, np.uint64, ">f8"])
def test_array_dtype_does_not_change_result(dtype):
    def fit_and_predict(values):
        return fit(lambda: mlp(1, 1), values, values, members=2, steps=3, weights=values)(values)

    assert torch.equal(fit_and_predict(np.arange(6).astype(dtype)), fit_and_predict(np.arange(6.0)))


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
def test_integer_inputs_reach_external_embedding_unconverted(explicit_path, train, dtype):
    table, dtypes = draw_normal(7, 3), set()

    class Lookup(nn.Linear):
        def forward(self, ids):
            dtypes.add(ids.dtype)
            return super().forward(nn.functional.embedding(ids, table).sum(1))

    ids, y = (torch.arange(20).view(10, 2) % 7).to(dtype), draw_normal(10, 1)
    ensemble = assert_matches_plain_loop(
        lambda: Lookup(3, 1), ids, y, train=train, **explicit_path.options
    )
    explicit_path.assert_taken(ensemble, custom=True)
    assert ensemble(ids).shape == (3, 10, 1)
    assert dtypes == {dtype}


class Parity(nn.Linear):
    """It would also accept floats, which cannot represent large ids."""

    def forward(self, ids):
        return super().forward((ids.long() % 2).to(self.weight.dtype))


@pytest.mark.parametrize(("dtype", "offset"), [(torch.bfloat16, 1000), (torch.float32, 2**40)])
def test_large_integer_inputs_are_not_rounded(path, dtype, offset):
    ids, y = torch.arange(8)[:, None], torch.arange(8.0) % 2
    options = {"members": 2, "steps": 4, "dtype": dtype} | path.options
    small, large = (fit(lambda: Parity(1, 1), ids + shift, y, **options) for shift in (0, offset))
    assert_same_state(large, small, 0)
    assert torch.equal(large(ids + offset)[1], large.member(1)(ids))


def test_boolean_inputs_stay_boolean(path):
    class Gate(nn.Linear):
        def forward(self, mask):
            return super().forward((~mask).double())

    x, y = draw_normal(9, 2) > 0, draw_normal(9, 1)
    ensemble = assert_matches_plain_loop(lambda: Gate(2, 1), x, y, **path.options)
    path.assert_taken(ensemble, custom=True)


def test_training_does_not_modify_inputs(rows, path, train):
    x, y = (t.clone() for t in rows)
    make = lambda: nn.Sequential(nn.ReLU(inplace=True), make_mlp())  # noqa: E731
    train(make, x, y, members=2, steps=5, **path.options)(x)
    torch.testing.assert_close((x, y), rows, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["x", "y", "weights"])
def test_masked_values_raise_with_their_index(name):
    data = {"x": np.arange(5.0), "y": np.arange(5.0), "weights": np.ones(5)}
    data[name] = np.ma.array(data[name], mask=np.arange(5) == 3)
    with pytest.raises(ValueError, match=rf"{name} has a masked value at \(3,\)"):
        fit(lambda: mlp(1, 1), **data, members=2, steps=1)


def test_masked_array_without_masked_values_is_accepted(rows):
    masked = (np.ma.array(t.numpy(), mask=False) for t in rows)
    options = {"members": 2, "steps": 2}
    assert_same_state(fit(make_mlp, *masked, **options), fit(make_mlp, *rows, **options), 0)


@pytest.mark.filterwarnings("ignore::repulsive.IdleWarning")
def test_frame_columns_are_read_by_name(rows):
    frame = pd.DataFrame(rows[0].numpy() * [1, 5], columns=["a", "b"])
    swapped, options = frame[["b", "a"]], {"members": 2, "steps": 5}
    start = fit(make_mlp, frame, rows[1], **options)
    assert torch.equal(start(swapped), start(frame.to_numpy()))
    assert_same_state(*(fit(start, x, rows[1], **options) for x in (frame, swapped)))
    with pytest.raises(ValueError, match=r"\['a', 'c'\].*\['a', 'b'\]"):
        start(frame.rename(columns={"b": "c"}))
    for source in FromPool, lambda x: NearData(x.std()), lambda x: InBox(x.min(), x.max()):
        methods = (Repulsive(start, source(x), bandwidth=1) for x in (frame, swapped))
        assert_same_state(*(fit(make_mlp, frame, rows[1], m, **options) for m in methods))


def test_reference_reads_columns_in_its_own_order(rows):
    frame = pd.DataFrame(rows[0].numpy(), columns=["a", "b"])
    reference = fit(make_mlp, frame[["b", "a"]], rows[1], members=1, steps=1)
    methods = (
        Repulsive(function, NearData(1), bandwidth=1)
        for function in (reference, lambda x: reference(x.flip(1))[0])
    )
    assert_same_state(*(fit(make_mlp, frame, rows[1], m, members=2, steps=5) for m in methods))
