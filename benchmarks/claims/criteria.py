"""Each claim, and the test that decides it. A test takes a chapter's ``results``."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from scipy import stats

from benchmarks.study import Record

Results = Mapping[str, Record]
GREEDY = ("ε-greedy 0.95", "ε-greedy 0.9", "ε-greedy 0.5")
WORDS = ("replicated", "partly", "not replicated")


class Verdict(NamedTuple):
    """Whether the whole criterion holds, and whether its stated part does."""

    full: bool
    part: bool

    @property
    def word(self) -> str:
        return WORDS[0 if self.full else 1 if self.part else 2]


@dataclass(frozen=True)
class Claim:
    """A claim of the paper. Its test's docstring is the criterion that readers see.

    ``readings`` are other ways to read the paper, each as results that stand in for others.
    """

    chapter: str
    statement: str
    paper: str
    test: Callable[[Results], Verdict]
    readings: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    def word(self, results: Results, reading: str = "") -> str:
        stand_ins = self.readings[reading] if reading else {}
        return self.test({name: results[stand_ins.get(name, name)] for name in results}).word


def covers_and_fits(results: Results) -> Verdict:
    """Coverage of at least 95%, and a training RMSE of at most 0.05. Partly: one of them."""
    ours = results["repulsion"]
    covers, fits = ours["coverage"] >= 0.95, ours["training RMSE"] <= 0.05
    return Verdict(covers and fits, covers or fits)


def rivals_fall_short(results: Results) -> Verdict:
    """Anchoring and all kinds of dropout cover under 80%, and the bootstrap's training RMSE is at
    least twice repulsion's. Partly: one of the two."""
    rivals = ["anchoring", *(name for name in results if name.startswith("dropout"))]
    narrow = all(results[name]["coverage"] < 0.8 for name in rivals)
    neglects = results["bootstrap"]["training RMSE"] >= 2 * results["repulsion"]["training RMSE"]
    return Verdict(narrow and neglects, narrow or neglects)


def uniform_throws_most_out(results: Results) -> Verdict:
    """Most are outside for uniform and most inside for log-uniform, with the data where the paper
    puts it. Partly: only with the data shifted."""
    literal, shifted = (
        results[f"{data}, log-uniform"]["outside"] < 0.5 < results[f"{data}, uniform"]["outside"]
        for data in ("literal", "shifted")
    )
    return Verdict(literal, shifted)


def fits_and_lures(maps: Record) -> bool:
    return maps["RMSE"] <= 0.05 and maps["optimism"] > 0.5


def only_repulsion_imagines(results: Results) -> Verdict:
    """An RMSE of at most 0.05 and, for repulsion alone, optimism above 0.5, with any frame as the
    paper states. Partly: only with unvisited frames."""
    alone = all(results[name]["optimism"] <= 0.5 for name in ("plain", "bootstrap", "dropout"))
    return Verdict(
        alone and fits_and_lures(results["any frame"]),
        alone and fits_and_lures(results["unvisited frames"]),
    )


def random_pixels_fail(results: Results) -> Verdict:
    """They miss C4's thresholds, and the paper's own frames meet them. Partly: both miss them."""
    fail = not fits_and_lures(results["random pixels"])
    return Verdict(fail and fits_and_lures(results["any frame"]), fail)


def succeeds_more(ours: Record, rival: Record) -> bool:
    counts = [[runs["success"].count(flag) for flag in (True, False)] for runs in (ours, rival)]
    return bool(stats.fisher_exact(counts, alternative="greater").pvalue < 0.05)


def earns_more(ours: Record, rival: Record) -> bool:
    test = stats.ttest_ind(ours["return"], rival["return"], equal_var=False, alternative="greater")
    return bool(test.pvalue < 0.05)


def succeeds_most(results: Results) -> Verdict:
    """At least 85%, and significantly above all three rivals (Fisher's test, one-sided, 5%).
    Partly: at least 85%, and above one."""
    ours = results["repulsion"]
    often = sum(ours["success"]) >= 0.85 * len(ours["success"])
    leads = [often and succeeds_more(ours, results[name]) for name in GREEDY]
    return Verdict(all(leads), any(leads))


def earns_most(results: Results) -> Verdict:
    """Significantly above all three rivals (Welch's test, one-sided, 5%). Partly: above one."""
    leads = [earns_more(results["repulsion"], results[name]) for name in GREEDY]
    return Verdict(all(leads), any(leads))


def costs_little(results: Results) -> Verdict:
    """At most 36%, twice the paper's figure, with the second pass that the paper describes.
    Partly: at most 100%, the price of one more whole step."""
    extra = results["two passes"]["extra"]
    return Verdict(extra <= 0.36, extra <= 1)


_UNVISITED = {"unvisited frames only": {"any frame": "unvisited frames"}}
_SHIFTED = {f"literal, {sigma}": f"shifted, {sigma}" for sigma in ("log-uniform", "uniform")}
CLAIMS = {
    "C1": Claim(
        "02_comparison",
        "Repulsion covers the unseen peak and still fits the data.",
        "shown in Figure 1",
        covers_and_fits,
    ),
    "C2": Claim(
        "02_comparison",
        "Dropout and anchoring lack diversity, and the bootstrap neglects some data.",
        "shown in Figures 1 and 3",
        rivals_fall_short,
        {"a broad prior for anchoring": {"anchoring": "wide anchoring"}},
    ),
    "C3": Claim(
        "03_bandwidth",
        "A log-uniform σ spreads predictions more gradually than a uniform one.",
        "with a uniform σ, most fall outside [−1, 2]",
        uniform_throws_most_out,
        {"the data shifted to [0, 0.5]": _SHIFTED},
    ),
    "C4": Claim(
        "04_four_rooms",
        "Only repulsion imagines high rewards in unseen rooms, while it fits the seen ones.",
        "shown in Figures 2 and 7",
        only_repulsion_imagines,
        _UNVISITED,
    ),
    "C5": Claim(
        "04_four_rooms",
        "Frames of random pixels fail as repulsive points, where real frames work.",
        "tried without success (Figure 6)",
        random_pixels_fail,
        _UNVISITED,
    ),
    "C6": Claim(
        "05_exploration",
        "Repulsion reaches the best position far more often than ε-greedy.",
        "36 of 38 runs, against 12, 10 and 10",
        succeeds_most,
    ),
    "C7": Claim(
        "05_exploration",
        "Repulsion earns a higher return than ε-greedy.",
        "6.15, against 5.85, 5.94 and 5.71",
        earns_most,
    ),
    "C8": Claim(
        "03_bandwidth",
        "Repulsion costs about 18% more training time.",
        "18% (100 s against 85 s)",
        costs_little,
        {
            "one row a step": {"two passes": "two passes, one row a step"},
            "both terms in one pass": {"two passes": "one pass"},
        },
    ),
}
