"""Training and prediction leave the warning filters alone, from any thread."""

import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from oracle import PATHS, make_mlp, train_stepwise

from repulsive import Ensemble, fit


def test_concurrent_calls_never_modify_warning_filters(rows, tmp_path):
    def use_library(path_name):
        for train in fit, train_stepwise:
            ensemble = train(make_mlp, *rows, members=8, steps=5, **PATHS[path_name].options)
            ensemble.save(tmp_path / path_name)
            for predict in ensemble, Ensemble.load(tmp_path / path_name, make_mlp):
                predict(rows[0][:1]), predict(rows[0])
        return threading.current_thread()

    def record_caller(*_):
        frame = sys._getframe(1)
        while (
            "warnings" in frame.f_globals["__name__"] or "contextlib" in frame.f_globals["__name__"]
        ):
            frame = frame.f_back
        callers.add(frame.f_globals["__name__"])
        return enter(*_)

    use_library("default")  # PyTorch's lazy imports may add filters of their own.
    expected, callers, enter = list(warnings.filters), set(), warnings.catch_warnings.__enter__
    # catch_warnings is not thread-safe, so any use is a race, even if this run does not lose it.
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(len(PATHS)) as pool:
        patch.setattr(warnings.catch_warnings, "__enter__", record_caller)
        assert len(set(pool.map(use_library, PATHS))) > 1
    assert warnings.filters == expected
    assert not [name for name in callers if name.startswith("repulsive")]
