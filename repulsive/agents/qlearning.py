"""A model-free agent, whose reason to explore is a repelled network."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import nn

from repulsive.agents import novelty, values
from repulsive.agents.memory import Columns, Memory, Units
from repulsive.agents.networks import Networks
from repulsive.agents.protocol import Step, Task, check_epsilon, check_policy
from repulsive.agents.saving import Saves
from repulsive.agents.spaces import Flattener
from repulsive.ensemble import Ensemble
from repulsive.sampling import LogUniform
from repulsive.training import cosine
from repulsive.validation import check_count, check_positive

_PERIOD = 32  # Steps between rounds of learning.
_UPDATES, _NOVELTY_UPDATES, _BATCH = 16, 8, 64  # In each round.
_STRETCH = 8
_NOVELTY_LR, _NOVELTY_DISCOUNT = 7e-3, 0.9
_SEEKING_SHARE, _CURIOSITY = 0.4, LogUniform(0.01, 3)
_FINAL_ROUNDS = 64
_MOST_ACTIONS = 10_000
_MOST_NUMBERS = 2**25  # In the observations that one run remembers.


@dataclass
class QLearning(Saves):
    """Independent runs of one model-free agent, for any observations and Discrete actions.

    It learns two values for each action: the reward to come, and the chance of soon doing
    something new, as a repelled network judges it. Some episodes follow the second alone, and the
    others a mixture. The final policy follows the first. Observations and rewards may be in any
    units.

    Args:
        network: ``(inputs, outputs) -> module``, like :func:`mlp`. The module is given rows of
            observations that Gymnasium has flattened and the agent has standardised.
        discount: What a reward is multiplied by for each step that it lies ahead.
        repulsion: Equation 1's weight. With 0, what is new is judged by random initial weights.
        curious: Whether the new counts at all. If not, only ``epsilon`` explores.
        epsilon: The chance of a random action, or a function from the run's steps so far to it.
        lr: The learning rate of the values.
        capacity: The most steps that a run remembers. Large observations lower it, to 2**25
            numbers in all.
        replay: True declares that the code of ``network`` is pure, as in :func:`fit`.

    Attributes:
        values: The value networks, with a member for each run.
    """

    network: Callable[[int, int], nn.Module] | None = None
    _: KW_ONLY
    discount: float = 0.99
    repulsion: float = 0.1
    curious: bool = True
    epsilon: float | Callable[[int], float] = 0.0
    lr: float = 2e-3
    capacity: int = 100_000
    replay: bool | None = None
    episodic: ClassVar[bool] = False
    fewest_steps: ClassVar[int] = 30_000  # By default. On few, a network learns luck by heart.
    heads: ClassVar[int] = 2  # The reward, and the new.

    def __post_init__(self) -> None:
        if isinstance(self.network, nn.Module) or not (
            self.network is None or callable(self.network)
        ):
            raise TypeError("network must be a function of (inputs, outputs), like mlp")
        if not 0 <= self.discount < 1:
            raise ValueError(f"discount must lie in [0, 1); got {self.discount}")
        check_positive("repulsion", self.repulsion, or_zero=True)
        check_positive("lr", self.lr)
        check_count("capacity", self.capacity, minimum=4 * _PERIOD)
        check_epsilon(self.epsilon)
        self.values: Ensemble

    def start(self, task: Task) -> None:
        runs = range(len(task.rngs))
        if not hasattr(self, "task"):
            if task.actions.n > _MOST_ACTIONS:
                raise ValueError(
                    f"{task.actions.n} actions are too many: the most is {_MOST_ACTIONS}"
                )
            self.flattened = Flattener(task.observations)
            # Each run's steps, and those of them in episodes that sought only the new.
            self.steps, self.seeking = [0 for _ in runs], [0 for _ in runs]
            room = max(_MOST_NUMBERS // self.flattened.size, 4 * _PERIOD)
            self.memories = [Memory(min(self.capacity, room)) for _ in runs]
        self.task, self._clock, self._playing = task, 0, set(runs)
        self._values, self._novelty = self._networks("values"), self._networks("novelty")
        self._seen = np.zeros((len(runs), 1, self.flattened.size), self.flattened.dtype)
        self._moods = np.array([self._mood(run) for run in runs])
        self._done_here: list[dict[bytes, list[int]]] = [{} for _ in runs]
        self._units = self._surveyed() if all(self.steps) else None

    def act(self, observations: dict[int, Any]) -> dict[int, int]:
        for run in self._playing - observations.keys():
            self._values.retire(run)
            self._novelty.retire(run)
        self._playing, first = set(observations), int(self.task.actions.start)
        for run, observation in observations.items():
            self._seen[run] = self.flattened(observation)
        actions = self._preferred(self._units) if self._units else {}
        for run in observations:
            epsilon = self.epsilon(self.steps[run]) if callable(self.epsilon) else self.epsilon
            if run not in actions or (epsilon and self.task.rngs[run].random() < epsilon):
                actions[run] = int(self.task.rngs[run].integers(self.task.actions.n))
        return {run: first + action for run, action in actions.items()}

    def observe(self, steps: dict[int, Step]) -> None:
        first = int(self.task.actions.start)
        for run, raw in steps.items():
            arrival = self.flattened(raw.arrival)
            step = Step(self._seen[run, 0], raw.action - first, raw.reward, arrival, *raw[4:])
            self.memories[run].add(step)
            self.steps[run] += 1
            self._done_here[run].setdefault(step.observation.tobytes(), []).append(step.action)
            if step.terminated or step.truncated:
                self.seeking[run] += step.number * (not self._moods[run, 0])
                self._moods[run], self._done_here[run] = self._mood(run), {}
        self._clock += 1
        if self._clock % _PERIOD == 0:
            self._units = self._surveyed()
            if self.curious:
                self._train_novelty()
            self._train_values()

    def learn(self, exploring: bool) -> None:
        """At the end, let the values come to rest under a falling learning rate."""
        if exploring or not all(self.steps):
            return
        self._values.finished()
        self._novelty.finished()
        self._playing, rate = set(range(len(self.steps))), cosine(self.lr, _FINAL_ROUNDS)
        for memory in self.memories:
            memory.survey(self.discount, final=True)
        self._values = self._networks("values")
        for number in range(_FINAL_ROUNDS):
            self._values.trainer.lr = rate(number)
            self._train_values()
        self.__dict__ = self.__getstate__()  # Frees the trainers.

    def policy(self, observation: Any, run: int = 0) -> int:
        """The action that a run values most, without exploring.

        Args:
            observation: One observation, as the environment gives it.
            run: Which of the independent runs acts, counting from 0.
        """
        has_learnt = hasattr(self, "task") and all(hasattr(m, "units") for m in self.memories)
        check_policy(self, observation, run, has_learnt)
        row = self.memories[run].units.standardised(self.flattened(observation))
        with torch.no_grad():
            heads = self.values.member(run)(torch.from_numpy(row[None])).view(self.heads, -1)
        return int(self.task.actions.start + self._best_guess(heads.numpy()).argmax())

    def maker(self, name: str) -> Callable[[], nn.Module]:
        inputs, heads, actions = self.flattened.size, self.heads, int(self.task.actions.n)
        network = self.network or values.value_network
        if name == "novelty":
            return lambda: novelty.network(inputs, actions)
        return lambda: values.Duelling(network(inputs, heads * (1 + actions)), heads, actions)

    def __getstate__(self) -> dict[str, Any]:
        """Copies leave out what serves only one call of ``explore``, such as threads."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def _mood(self, run: int) -> np.ndarray:
        """How much each head counts in the next episode. A share of the steps seek only the new."""
        if not self.curious:
            return np.array([1.0, 0])
        if self.seeking[run] < _SEEKING_SHARE * self.steps[run]:
            return np.array([0, 1.0])
        return np.array([1, _CURIOSITY.draw(self.task.rngs[run])])

    def _best_guess(self, heads: np.ndarray) -> np.ndarray:
        return heads[0]

    def _preferred(self, units: Units) -> dict[int, int]:
        heads = self._evaluate(units.standardised(self._seen))[0][:, 0]
        # Networks hear of a step only in the next round. Until then it must not stay new.
        for run in self._playing if self.curious else ():
            for action in self._done_here[run].get(self._seen[run].tobytes(), ())[-_PERIOD:]:
                heads[run, 1, action] /= 2
        best = (self._moods[..., None] * heads).sum(1).argmax(1).tolist()
        return {run: best[run] for run in self._playing}

    def _evaluate(self, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Action values with their bonuses, and those alone: ``(runs, rows, heads, actions)``."""
        heads = self._values(states).reshape(*states.shape[:2], self.heads, -1)
        bonuses = np.zeros_like(heads)
        if self.curious:
            new = bonuses[:, :, 1] = novelty.bonus(self._novelty(states))
            heads[:, :, 1] = new + (1 - new) * heads[:, :, 1].clip(0, 1)
        return heads, bonuses

    def _train_novelty(self) -> None:
        sizes = _NOVELTY_UPDATES * _BATCH, int(self.task.actions.n)
        rows = self._from_every_run(lambda m, rng: novelty.lesson(m, *sizes, self.repulsion, rng))
        self._novelty.train(rows["states"], rows["weights"], _BATCH)

    def _train_values(self) -> None:
        """Compute returns along stretches of steps, and then fit them: no target network."""
        count = _UPDATES * _BATCH // _STRETCH
        steps = self._from_every_run(lambda m, rng: m.stretches(m.draw(count, rng), _STRETCH))
        states = steps.pop("states")
        heads, bonuses = self._evaluate(states.reshape(len(states), -1, states.shape[-1]))
        shape = *states.shape[:3], *heads.shape[2:]
        signals = self._signals({name: column[..., None] for name, column in steps.items()})
        x, y = values.lesson(states, steps, heads.reshape(shape), bonuses.reshape(shape), signals)
        self._values.train(x, y, _BATCH)

    def _signals(self, steps: Columns) -> values.Signals:
        """Returns are centred and scaled. Novelty is paid as a bonus, and not as a reward."""
        mean, spread = np.array([m.units[2:] for m in self.memories]).T[..., None, None, None]
        goes_on = ~steps["terminated"]
        rewards = (steps["reward"] + (self.discount * goes_on - 1) * mean) / spread
        discounts = goes_on * np.array([self.discount, _NOVELTY_DISCOUNT])
        richest = np.array([m.rewards[1] for m in self.memories])[:, None, None, None]
        ceiling = (np.maximum(richest, richest / (1 - self.discount)) - mean) / spread
        paid = np.array([1, 0])
        ceilings = np.where(paid, ceiling, 1)
        return values.Signals(paid * rewards, discounts, steps["real"], paid, ceilings)

    def _from_every_run(self, draw: Callable[[Memory, np.random.Generator], Columns]) -> Columns:
        """Each run's draw, stacked. Runs that have finished get zeros."""
        stacked: Columns = {}
        for run in self._playing:
            for name, own in draw(self.memories[run], self.task.rngs[run]).items():
                if name not in stacked:
                    stacked[name] = np.zeros((len(self.memories), *own.shape), own.dtype)
                stacked[name][run] = own
        return stacked

    def _surveyed(self) -> Units:
        """All runs' units, stacked like ``_seen``."""
        for memory in self.memories:
            memory.survey(self.discount)
        columns = zip(*(memory.units for memory in self.memories), strict=True)
        return Units(*(np.stack(column)[:, None] for column in columns))  # type: ignore[arg-type]

    def _networks(self, name: str) -> Networks:
        """Start training the attribute of this name, from where it is."""
        settings: dict[str, Any] = {
            "values": {"lr": self.lr, "error": values.error, "replay": self.replay},
            "novelty": {"lr": _NOVELTY_LR, "error": novelty.loss},
        }
        seed = 2 * self.task.seed + (name == "novelty")
        start = getattr(self, name, None) or self.maker(name)
        networks = Networks(
            start, members=len(self.steps), seed=seed, dtype=torch.float32, **settings[name]
        )
        setattr(self, name, networks.ensemble)
        return networks
