import re
from pathlib import Path

import jupytext
import pytest

from benchmarks import study
from benchmarks.claims import evidence, reruns
from benchmarks.claims.criteria import CLAIMS, GREEDY, WORDS

ROOT = Path(__file__).parents[2]


def runs(successes, mean_return):
    returns = [mean_return + 0.3 * (-1) ** run for run in range(38)]
    return {"success": [run < successes for run in range(38)], "return": returns}


def band(coverage, error):
    return {"coverage": coverage, "training RMSE": error}


def timings(*extras):
    loops = "two passes", "two passes, one row a step", "one pass"
    return {loop: {"extra": extra} for loop, extra in zip(loops, extras, strict=True)}


NARROW, DARK = band(0.3, 0.1), {"RMSE": 0.01, "optimism": 0.0}
BRIGHT, SPOILT = {"RMSE": 0.01, "optimism": 1.0}, {"RMSE": 0.3, "optimism": 1.0}
AS_THE_PAPER_SAYS = {
    "repulsion": band(1.0, 0.01) | runs(36, 6.15),
    **dict.fromkeys(["anchoring", "dropout 0.2", "dropout 0.2, weights"], NARROW),
    **dict.fromkeys(["bootstrap", "dropout"], NARROW | DARK),
    **{key: {"outside": 0.2} for key in ["literal, log-uniform", "shifted, log-uniform"]},
    **{key: {"outside": 0.7} for key in ["literal, uniform", "shifted, uniform"]},
    **dict.fromkeys(["plain", "random pixels"], DARK),
    **dict.fromkeys(["any frame", "unvisited frames"], BRIGHT),
    **dict(zip(GREEDY, [runs(12, 5.85), runs(10, 5.94), runs(10, 5.71)], strict=True)),
    "two passes": {"extra": 0.18},
}
# For each claim, a change that leaves it partly true, and a further one that refutes it.
SETBACKS = {
    "C1": ({"repulsion": band(0.9, 0.01)}, {"repulsion": band(0.9, 0.06)}),
    "C2": ({"dropout 0.2, weights": band(0.9, 0.1)}, {"bootstrap": band(0.3, 0.015)}),
    "C3": ({"literal, uniform": {"outside": 0.4}}, {"shifted, log-uniform": {"outside": 0.6}}),
    "C4": ({"any frame": SPOILT}, {"dropout": BRIGHT}),
    "C5": ({"any frame": SPOILT}, {"random pixels": BRIGHT}),
    "C6": ({GREEDY[0]: runs(34, 5.85)}, {"repulsion": runs(30, 6.15)}),
    "C7": ({GREEDY[0]: runs(12, 6.1)}, {"repulsion": runs(36, 5.75)}),
    "C8": ({"two passes": {"extra": 0.7}}, {"two passes": {"extra": 1.1}}),
}


@pytest.mark.parametrize("label", CLAIMS)
def test_a_criterion_can_give_each_verdict(label):
    partly = AS_THE_PAPER_SAYS | SETBACKS[label][0]
    cases = AS_THE_PAPER_SAYS, partly, partly | SETBACKS[label][1]
    assert tuple(map(CLAIMS[label].word, cases)) == WORDS


def test_a_verdict_names_the_choices_that_change_it_and_no_others(monkeypatch):
    results, slower = timings(0.7, 0.6, 0.3), timings(0.7, 0.6, 0.5)
    monkeypatch.setattr(evidence, "on_fresh_seeds", lambda chapter: [results, slower, slower])
    assert evidence.hinges("C8", results) == (
        "With both terms in one pass: replicated "
        "(on other seeds, partly on 2 of 3, replicated on 1)."
    )
    assert evidence.hinges("C8", slower).startswith("None that we tried")


def test_a_verdict_says_when_other_seeds_mostly_disagree(monkeypatch):
    cheap, dear = (timings(extra, extra, extra) for extra in (0.2, 0.7))
    monkeypatch.setattr(evidence, "on_fresh_seeds", lambda chapter: [cheap, dear, dear])
    assert evidence.judged("C8", dear)["holds"] == "partly on 2 of 3, replicated on 1"
    assert "mostly otherwise" in evidence.judged("C8", cheap)["holds"]


@pytest.mark.parametrize("chapter", reruns.SIZES)
def test_each_claim_is_stored_for_ten_different_seeds(chapter):
    assert len({str(results) for results in evidence.on_fresh_seeds(chapter)}) == 10


def test_the_study_runs_the_chapters_cells_with_its_parameters():
    first, again, other = (
        reruns.experiment("02_comparison", SEED=seed, STEPS=3) for seed in (1, 1, 2)
    )
    assert first == again != other
    assert first["repulsion"]["training RMSE"] > 0.1
    with pytest.raises(ValueError, match="EPOCHS"):
        reruns.experiment("02_comparison", EPOCHS=3)


def test_a_stored_job_gives_its_results_again():
    job = {"chapter": "04_four_rooms", "seed": 0, "change": "full batches"}
    rows = study.load("claims").set_index(list(job))
    ((live,), stored) = reruns.rerun(**job), rows.results[tuple(job.values())]
    for name, scores in stored.items():
        assert live["results"][name] == pytest.approx(scores, abs=0.05)


def test_the_cells_that_the_study_runs_need_none_of_the_books_helpers():
    cells = [c for name in reruns.SIZES for c in jupytext.read(ROOT / f"notebooks/{name}.py").cells]
    run = [cell.source for cell in cells if "experiment" in cell.metadata.get("tags", ())]
    assert run
    assert not re.search(r"^\s*(from|import) support", "\n".join(run), re.M)
