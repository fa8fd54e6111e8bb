"""How the exploration table depends on the reading of epsilon, and on what the paper leaves out."""

from itertools import product
from typing import Any

import numpy as np

from benchmarks import study
from benchmarks.claims import measures
from repulsive import explore, paper

RUNS, EPISODES, SEED = 38, 50, 0
CHOICES: dict[str, dict[str, Any]] = {
    "as in the chapter": {},
    "raw inputs": {"standardise": False},
    "a row for every visit": {"count_repeats": True},
    "the action as one number": {"one_hot": False},
    "learning rate 0.003": {"lr": 3e-3},
    "learning rate 0.001": {"lr": 1e-3},
    "1,000 steps an episode": {"steps": 1000},
    "σ in [0.1, 1]": {"sigma": (0.1, 1)},
}
READINGS = {
    "greedy share": lambda value: 1 - value,
    "random share": lambda value: value,
    "decay each episode": lambda value: lambda episode: value**episode,
}
OUR_READING = "ε as the greedy share"


def outcomes(
    choice: str, repel: bool, fresh: bool = True, reading: str = "", value: float = 0
) -> list[study.Record]:
    epsilon = READINGS[reading](value) if reading else 0
    agent = paper.line_agent(repel=repel, epsilon=epsilon, fresh=fresh, **CHOICES[choice])
    rollouts = explore(paper.line, agent, episodes=EPISODES, runs=RUNS, seed=SEED, progress=False)
    runs = measures.of_runs(rollouts)
    return [{"run": i} | {name: runs[name][i] for name in runs} for i in range(RUNS)]


def readings() -> dict[str, dict[str, study.Record]]:
    """The chapter's ``results``, from the stored runs, under each reading of its baselines."""
    runs, columns = study.load("choices"), ["success", "return"]
    ours = runs[runs.repel & (runs.choice == "as in the chapter")][columns].to_dict("list")
    return {
        f"ε as the {reading}{'' if fresh else ' (one network kept)'}": {"repulsion": ours}
        | {f"ε-greedy {e}": own[columns].to_dict("list") for e, own in rows.groupby("value")}
        for (fresh, reading), rows in runs.groupby(["fresh", "reading"], sort=False)
    }


def chance_of_a_lucky_start() -> float:
    """The exact chance that ten random moves from 0 visit the best position, 7."""
    moves = np.zeros((10, 10))
    for start, move in product(range(10), range(-3, 4)):
        moves[start, 7 if start == 7 else np.clip(start + move, 0, 9)] += 1 / 7
    return float(np.linalg.matrix_power(moves, 10)[0, 7])


def main() -> None:
    only = study.arguments(__doc__).only
    jobs = [{"choice": choice, "repel": repel} for choice in CHOICES for repel in (True, False)]
    jobs += [
        {"choice": "as in the chapter", "repel": False}
        | {"fresh": fresh, "reading": reading, "value": value}
        for fresh in (True, False)
        for reading in READINGS
        for value in (0.95, 0.9, 0.5)
    ]
    settings = {"episodes": EPISODES, "seed": SEED, "choices": CHOICES}
    study.run("choices", outcomes, jobs, settings, only=only)


if __name__ == "__main__":
    main()
