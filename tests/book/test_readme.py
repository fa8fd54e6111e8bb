"""Every figure under the README's "Results" is computed from the stored results."""

import re
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from benchmarks import exploration, model_free, study
from benchmarks.claims.evidence import on_fresh_seeds
from benchmarks.table_splits import HELD_OUT, MIXED, NUMERIC
from support import pairs
from support.outputs import outputs

ROOT = Path(__file__).parents[2]
WORDS = "no one two three four five six seven eight nine ten eleven twelve thirteen".split()  # noqa: SIM905


def the_paper():
    notebooks = (pairs.Pair(ROOT / chapter).notebook for chapter in pairs.chapters(ROOT))
    marks = [output.get("metadata", {}) for notebook in notebooks for output in outputs(notebook)]
    claims = {mark.claim.label: mark.claim for mark in marks if "claim" in mark}
    count = Counter(claim.verdict for claim in claims.values())
    wins, runs, *rivals = map(int, re.findall(r"\d+", claims["C6"].ours))
    partly, seeds = map(int, re.search(r"partly on (\d+) of (\d+)", claims["C6"].holds).groups())
    yield f"its {WORDS[len(claims)]} claims, {WORDS[count['replicated']]} replicate"
    yield f"{WORDS[count['partly']]} do so partly, and {WORDS[count['not replicated']]} does not"
    yield from (f"{wins} of {runs} runs", f"({min(rivals)} to {max(rivals)})")
    yield f"On {WORDS[seeds]} other seeds, that claim holds partly {WORDS[partly]} times"


def tables():
    ours, rivals = study.load("tables"), study.load("table_rivals")
    ours = ours[(ours.method == "default") & ours.name.isin([*MIXED, *NUMERIC])]

    def mean_logs(rows, *by):
        random = rows[rows.kind == "random"]
        return np.log(random.interval_score).groupby([random[key] for key in by]).mean()

    best = mean_logs(rivals, "name", "method", "logarithm").groupby("name").min()
    lead = mean_logs(ours, "name") - best
    yield from (f"{WORDS[len(lead)]} real tables", f"is {np.exp(lead.mean()):.2f} times")
    yield f"({np.exp(lead[list(HELD_OUT)].mean()):.2f} on the {WORDS[len(HELD_OUT)]} that"
    edges = ours[ours.kind == "edge"].groupby("name").coverage.mean()
    yield f"{ours.attrs['settings']['coverage']:.0%} interval covers {edges.mean():.0%}"


def new_classes():
    rows = pd.concat([study.load("classes"), study.load("class_rivals")])
    area = rows[rows.name == "fashion"].groupby(["share", "method"]).auroc.mean()[0.1]
    yield f"AUROC of {area['default']:.2f}, against a plain ensemble's {area['plain ensemble']:.2f}"
    default = rows[(rows.method == "default") & (rows.name != "digits")]
    unused = default.share[default.share < default.share[default.repulsion > 0].min()]
    yield f"At {unused.max():.0%}, repulsion adds nothing"


def one_dimension():
    rows = study.load("curves")
    crps = rows.crps.str[0].groupby(rows.method).mean()
    yield f"CRPS {crps['GP']:.2f} against {crps['default']:.2f}"


def exploring():
    rows = study.load("exploration")
    ours = rows[(rows.task == "line") & (rows.agent == exploration.OURS)]
    papers = [each["repulsion"]["return"] for each in on_fresh_seeds("05_exploration")]
    yield from (
        f"return of {np.stack(ours.discounted).mean():.2f}",
        f"against {np.mean(papers):.2f}",
    )


def without_a_model():
    rows = study.load("model_free")
    needed = rows.task.map(lambda task: model_free.TASKS[task].solved).astype(float)
    solved = (rows.score >= needed).groupby([rows.agent, rows.task]).agg(["sum", "size"])
    tasks = ["MountainCar", "Acrobot", "CartPole", "four rooms", "Deep Sea 20"]
    ours = solved.loc[model_free.OURS].loc[tasks]
    yield f"{', '.join(tasks[:-1])} and {tasks[-1]}"
    yield f"in at least {ours['sum'].min()} of {ours['size'].max()} runs"
    yield "without it, {} of {} runs".format(*solved.loc[model_free.CONTROL, "Deep Sea 20"])


def speed():
    def ratios(name):
        seconds = study.load(name).pivot_table("seconds", "job", "trainer", "median")
        return seconds.div(seconds["fit"], axis=0)

    small, networks = ratios("speed"), ratios("networks")
    larger = networks["a process for each core"]
    paper, members = small.loc["paper, 50 members"], study.load("speed").attrs["settings"]["jobs"]
    yield f"With {members[paper.name]['members']} of the paper's networks"
    yield f"{paper['plain loop']:.0f} times as fast as a plain loop"
    yield f"{paper['JAX']:.1f} times as fast as compiled JAX"
    yield f"{paper['plain loop'] / paper['own module']:.0f} times by default"
    yield f"JAX is {1 / small['JAX']['one member']:.1f} times as fast"
    yield f"{larger['MLP with dropout']:.1f} times as fast on MLPs with dropout"
    deep = (larger / networks["fit, replay=True"]).filter(regex="CNN|Transformer|LSTM|GRU")
    yield f"{deep.min():.1f} to {deep.max():.1f} times on"
    yield f"{larger['MLP with a hook']:.1f} times with a hook"


FIGURES = {
    "The paper": the_paper,
    "Tables": tables,
    "New classes": new_classes,
    "One dimension": one_dimension,
    "Exploration": exploring,
    "Without a model": without_a_model,
    "Speed": speed,
}


def bullets():
    section = (ROOT / "README.md").read_text("utf-8").split("## Results")[1].split("\n## ")[0]
    return dict(re.findall(r"- \*\*(.*?)\.\*\* (.*?)(?= - \*\*|$)", " ".join(section.split())))


def test_every_result_is_checked():
    assert list(bullets()) == list(FIGURES)


@pytest.mark.parametrize("title", FIGURES)
def test_the_figures_are_the_stored_ones(title):
    text = bullets()[title]
    for phrase in FIGURES[title]():
        assert phrase in text
        text = text.replace(phrase, "")
    assert not re.search(r"\d", text), "a figure is not checked"
