"""Stable-Baselines3's DQN, with the settings in RL Baselines3 Zoo's ``hyperparams/dqn.yml``."""

from collections.abc import Callable
from typing import Any

import gymnasium

_NAMES = (
    *("learning_rate", "batch_size", "buffer_size", "learning_starts", "gamma"),
    *("target_update_interval", "train_freq", "gradient_steps", "exploration_final_eps"),
)
# The steps that each was tuned for, the share of them over which epsilon falls, and the rest.
PUBLISHED = {
    "MountainCar": (120_000, 0.2, (4e-3, 128, 10_000, 1000, 0.98, 600, 16, 8, 0.07)),
    "CartPole": (50_000, 0.16, (2.3e-3, 64, 100_000, 1000, 0.99, 10, 256, 128, 0.04)),
    "Acrobot": (100_000, 0.12, (6.3e-4, 128, 50_000, 0, 0.99, 250, 4, -1, 0.1)),
}


def trained(
    env: gymnasium.Env, task: str, steps: int, seed: int, width: int = 256, **changes: Any
) -> Callable[[Any], int]:
    """The greedy policy after the first ``steps`` of the published schedule."""
    from stable_baselines3 import DQN

    length, falling, values = PUBLISHED[task]
    settings = dict(zip(_NAMES, values, strict=True)) | changes
    model = DQN(
        "MlpPolicy", env, exploration_fraction=falling * length / steps, seed=seed, device="cpu",
        policy_kwargs={"net_arch": [width, width]}, **settings,
    )  # fmt: skip
    model.learn(steps)
    return lambda observation: int(model.predict(observation, deterministic=True)[0])
