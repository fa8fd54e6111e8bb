"""Models that release 0.1.0 saved. They predict exactly what they did, so this must not change."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from repulsive.ensemble import Ensemble
from repulsive.estimators.frames import Column


class GaussianForecast(NamedTuple):
    mean: np.ndarray
    noise: np.ndarray
    members: np.ndarray
    spread: np.ndarray

    def interval(self, coverage: float) -> tuple[np.ndarray, np.ndarray]:
        half = NormalDist().inv_cdf((1 + coverage) / 2) * np.hypot(self.spread, self.noise)
        return self.mean - half, self.mean + half


@dataclass
class Version1:
    """Member ``i`` is ``mean + widening * (plain[i] - mean) ± push * repelled[i // 2]``."""

    x_units: np.ndarray
    y_units: np.ndarray
    typical_noise: np.ndarray
    plain: Ensemble
    repelled: Ensemble
    widening: float
    push: float

    def forecasts(self, table: list[Column], mean_only: bool) -> Iterator[GaussianForecast]:
        x, (centre, scale) = np.stack([column.complete() for column in table], 1), self.y_units[:2]
        for start in range(0, len(x), 2**15):
            inputs = self._standardised(x[start : start + 2**15])
            plain = self.plain(inputs)
            mean = plain.mean(0, keepdim=True)
            members = mean if mean_only else mean + self.widening * (plain - mean)
            if len(self.repelled) and not mean_only:
                push = self.push * self.repelled(inputs)
                members[0 : 2 * len(push) : 2] += push
                members[1 : 2 * len(push) : 2] -= push
            z = members.numpy()
            noise, spread = np.zeros_like(z[0]) + self.typical_noise, z.std(0) * scale
            yield GaussianForecast(z.mean(0) * scale + centre, noise, z * scale + centre, spread)

    def _standardised(self, x: np.ndarray) -> np.ndarray:
        centre, scale, median, bulk = self.x_units
        z, heavy = (x - centre) / np.where(scale > 0, scale, np.inf), bulk > 0
        logs = np.arcsinh((x[:, heavy] - median[heavy]) / bulk[heavy]) / 2
        return (np.rint(np.hstack([z, logs]).clip(-1e12, 1e12) * 2**14) / 2**14).astype(np.float32)
