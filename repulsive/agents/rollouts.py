"""``explore``: running an agent in Gymnasium environments."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete

from repulsive.agents.defaults import default_agent
from repulsive.agents.protocol import AgentProtocol, Step, Task
from repulsive.agents.spaces import described, is_finite, kept, stacked
from repulsive.progress import create_progress_bar
from repulsive.validation import check_count

_DEFAULT_EPISODES = 50
_ENDLESS_CUT, _LONGEST_CUT = 1000, 10_000


class Episode(NamedTuple):
    """One episode of one run.

    Attributes:
        observations: What the agent saw, from the reset onwards, ``(steps + 1, ...)``.
            Dicts, and Tuples of unlike parts, are kept as objects.
        actions: What it did, ``(steps,)``.
        rewards: What each action paid, ``(steps,)``.
        terminated: Whether the environment reached an end. False if the episode was cut short.
    """

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool


@dataclass(frozen=True, repr=False)
class Rollouts:
    """What :func:`explore` returns.

    Attributes:
        episodes: ``episodes[run][number]`` is an :class:`Episode`.
        agent: The trained agent. ``agent.policy(observation, run=0)`` acts without exploring.
    """

    episodes: list[list[Episode]]
    agent: Any

    def each(self, measure: Callable[[Episode], Any]) -> np.ndarray:
        """Any measure of an episode, as ``(runs, episodes)``, for those that all runs finished.

        Args:
            measure: Takes an :class:`Episode`, and returns a value.
        """
        finished = min(map(len, self.episodes))
        return np.array([[measure(episode) for episode in run[:finished]] for run in self.episodes])

    @property
    def returns(self) -> np.ndarray:
        """The undiscounted returns, ``(runs, episodes)``."""
        return self.discounted(1.0)

    def discounted(self, discount: float) -> np.ndarray:
        """The discounted returns, ``(runs, episodes)``.

        Args:
            discount: What a reward is multiplied by for each step before it.
        """
        return self.each(lambda e: e.rewards @ discount ** np.arange(len(e.rewards)))


def explore(
    make_env: Callable[[], gymnasium.Env[Any, Any]],
    agent: AgentProtocol | None = None,
    *,
    episodes: int | None = None,
    steps: int | None = None,
    runs: int | None = None,
    seed: int = 0,
    max_steps: int | None = None,
    callback: Callable[[Any], None] | None = None,
    progress: bool = True,
) -> Rollouts:
    """Let independent runs of an agent learn an environment.

    If the environment raises, or you interrupt, nothing is lost: the exception's ``rollouts`` holds
    the finished episodes and the agent, which can go on. In a notebook, the exception is
    ``sys.last_value``.

    Args:
        make_env: Returns a new environment at each call. Each run steps its own, in this process.
        agent: The agent, of which a copy is trained. One that has explored before goes on from
            what it knows. By default, a new one: the planning :class:`Agent` for up to 10,000
            discrete states or two real numbers, and :class:`QLearning` for all else.
        episodes: The number of episodes of each run. With neither this nor ``steps``, 50, and for
            :class:`QLearning` as many more as it takes to reach 30,000 steps.
        steps: Stop each run after this many steps, even within an episode.
        runs: The number of runs. Their networks train together, and never interact. By default
            1, or as many as the agent has had.
        seed: Decides the agent's randomness and that of the environments.
        max_steps: Cut episodes at this length. By default, the registered limit. Without one, a
            run's first episode may last 10,000 steps, and later ones 1,000, or twice the longest
            that ended by itself.
        callback: Called with the agent whenever every run has finished one more episode.
        progress: Show a progress bar after three seconds.

    Raises:
        ValueError: For unsupported spaces, or NaN from the environment.
    """
    counts = {"episodes": episodes, "steps": steps, "runs": runs, "max_steps": max_steps}
    for name, count in counts.items():
        check_count(name, 1 if count is None else count)
    check_count("seed", seed, minimum=0)
    if not callable(make_env):
        raise TypeError(
            "make_env must be a function, like lambda: gymnasium.make('MountainCar-v0')"
        )
    if isinstance(agent, type) or not isinstance(agent, AgentProtocol | None):
        raise TypeError(f"agent must be like QLearning(), or follow AgentProtocol; got {agent!r}")
    has_budget = episodes or steps
    episodes = episodes if has_budget else _DEFAULT_EPISODES
    with ExitStack() as stack:
        first = stack.enter_context(closing(make_env()))
        task = _task(first, getattr(agent, "task", None), runs, seed, (episodes, steps), max_steps)
        agent = default_agent(task) if agent is None else copy.deepcopy(agent)
        envs = [first, *(stack.enter_context(closing(make_env())) for _ in task.rngs[1:])]
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise ValueError("make_env returned the same environment twice; it must build new ones")
        fewest_steps = 0 if has_budget else getattr(agent, "fewest_steps", 0)
        players = [_Run(env, task, number, fewest_steps) for number, env in enumerate(envs)]
        agent.start(task)
        rollouts = Rollouts([player.episodes for player in players], agent)
        total, unit = (episodes, "episode") if episodes else (steps or 0, "step")
        bar = stack.enter_context(create_progress_bar("explore", total, unit, progress))
        stack.enter_context(_attached_to_any_error(rollouts))
        while unfinished := [player for player in players if not player.is_finished]:
            _play_round(agent, unfinished)
            agent.learn(exploring=not all(player.is_finished for player in players))
            if callback is not None:
                callback(agent)
            bar.update(1 if episodes else min(player.steps for player in players) - bar.n)
    if not task.max_steps and any(player.was_cut and not player.longest for player in players):
        warnings.warn(
            "the environment has no registered time limit, and no episode ended, so all were "
            "cut. Choose their length with max_steps",
            stacklevel=2,
        )
    return rollouts


def _task(
    env: gymnasium.Env[Any, Any],
    earlier: Any,
    runs: int | None,
    seed: int,
    budget: tuple[int | None, int | None],
    max_steps: int | None,
) -> Task:
    observations, actions = env.observation_space, env.action_space
    if not isinstance(actions, Discrete):
        advice = " Gymnasium's DiscretizeAction wrapper numbers continuous ones."
        raise ValueError(
            f"explore supports Discrete actions, not {actions}.{advice * isinstance(actions, Box)}"
        )
    pasts: list[list[Any]] = [[]] * (runs or 1)
    if isinstance(earlier, Task):
        alike = described(observations) == described(earlier.observations)
        if not alike or actions != earlier.actions or runs not in (None, len(earlier.rngs)):
            raise ValueError(
                f"the agent has explored {len(earlier.rngs)} runs of {earlier[:2]}, so it cannot "
                f"go on with {runs or len(earlier.rngs)} of {observations, actions}. "
                "Pass a new agent."
            )
        # So that going on with the same seed does not repeat the same episodes.
        pasts = [[copy.deepcopy(rng).integers(2**32)] for rng in earlier.rngs]
    rngs = [np.random.default_rng([seed, run, 3, *past]) for run, past in enumerate(pasts)]
    limit = max_steps or (env.spec.max_episode_steps if env.spec else None)
    return Task(observations, actions, rngs, seed, *budget, limit)


def _play_round(agent: AgentProtocol, players: list["_Run"]) -> None:
    """Step the runs together until each has one more episode than the one that has fewest."""
    goal = min(len(player.episodes) for player in players) + 1
    while behind := [player for player in players if len(player.episodes) < goal]:
        playing = behind if agent.episodic else [p for p in players if not p.is_finished]
        actions = agent.act({player.number: player.look() for player in playing})
        agent.observe({player.number: player.step(actions[player.number]) for player in playing})


@contextmanager
def _attached_to_any_error(rollouts: Rollouts) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        error.rollouts = rollouts  # type: ignore[attr-defined]
        error.add_note("The episodes so far, and the agent, are in this exception's `rollouts`.")
        with suppress(Exception):  # The first error is the one to report.
            rollouts.agent.learn(exploring=False)
        raise


class _Run:
    """One environment, its finished episodes, and the one in play."""

    def __init__(
        self, env: gymnasium.Env[Any, Any], task: Task, number: int, fewest_steps: int
    ) -> None:
        self.env, self.task, self.number = env, task, number
        self.fewest_steps = fewest_steps
        self.seed = int(task.rngs[number].integers(2**31))
        self.episodes: list[Episode] = []
        self.observations: list[Any] = []
        self.steps, self.longest, self.was_cut, self.is_finished = 0, 0, False, False

    def look(self) -> Any:
        """The latest observation. Between episodes, this begins the next."""
        if not self.observations:
            seen = self.env.reset(seed=None if self.episodes else self.seed)[0]
            self.observations = [self._checked(seen, 0)]
            self.actions: list[int] = []
            self.rewards: list[float] = []
            guess = np.clip(2 * self.longest, _ENDLESS_CUT, _LONGEST_CUT)
            self.limit = self.task.max_steps or (int(guess) if self.episodes else _LONGEST_CUT)
        return self.observations[-1]

    def step(self, action: int) -> Step:
        seen, paid, terminated, truncated, _ = self.env.step(action)
        reward = paid if type(paid) is float else np.asarray(paid, float).item()
        self.observations.append(self._checked(seen, reward))
        self.actions.append(action)
        self.rewards.append(reward)
        self.steps += 1
        length, (start, arrival) = len(self.actions), self.observations[-2:]
        if terminated or truncated:
            self.longest = max(self.longest, length)
        elif length == self.limit:
            truncated = self.was_cut = True
        if terminated or truncated or self.steps == self.task.steps:
            self._end_episode(bool(terminated))
        return Step(start, action, reward, arrival, bool(terminated), bool(truncated), length)

    def _checked(self, observation: Any, reward: float) -> Any:
        if not (math.isfinite(reward) and is_finite(observation)):
            raise ValueError(
                f"the environment gave NaN or infinity in run {self.number}: the observation "
                f"{observation}, with the reward {reward}"
            )
        return kept(observation)

    def _end_episode(self, terminated: bool) -> None:
        actions, rewards = np.array(self.actions), np.array(self.rewards)
        self.episodes.append(Episode(stacked(self.observations), actions, rewards, terminated))
        self.observations = []
        has_played = len(self.episodes) >= (self.task.episodes or math.inf)
        has_played &= self.steps >= self.fewest_steps
        self.is_finished = has_played or self.steps == self.task.steps
