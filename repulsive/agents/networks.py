"""A network for each run of an agent, trained as the members of one batch."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from repulsive.ensemble import Ensemble
from repulsive.trainer import Trainer


class Networks:
    """A :class:`Trainer` on arrays, whose runs may finish at different times.

    Args:
        make: Makes one run's network; or an ensemble to go on from.
        options: For the trainer.
    """

    def __init__(self, make: Callable[[], nn.Module] | Ensemble, **options: Any) -> None:
        self.trainer = Trainer(make, **options)
        self.ensemble = self.trainer.ensemble
        self.set_aside: dict[int, Any] = {}

    def __call__(self, x: np.ndarray) -> np.ndarray:
        """``(runs, rows, inputs) -> (runs, rows, outputs)``"""
        rows, predictor = torch.from_numpy(x), self.ensemble.predictor
        outputs = predictor.predict(rows) if predictor else None  # Nobody edits these members.
        return (self.ensemble(rows, per_member=True) if outputs is None else outputs).numpy()

    def train(self, x: np.ndarray, y: np.ndarray, batch_size: int) -> None:
        self.trainer.epoch(torch.from_numpy(x), torch.from_numpy(y), batch_size)

    def retire(self, run: int) -> None:
        """Keep a run's network as it is now, so that it cannot matter how long the others take."""
        self.set_aside[run] = copy.deepcopy(self.ensemble.member(run).state_dict())

    def finished(self) -> Ensemble:
        for run, state in self.set_aside.items():
            self.ensemble.member(run).load_state_dict(state)
        return self.ensemble
