"""What stands beside a verdict: how often it holds, and which choice would change it."""

import inspect

from benchmarks import choices, study
from benchmarks.claims.criteria import CLAIMS, WORDS, Results


def on_fresh_seeds(chapter: str) -> list[Results]:
    """A chapter's stored results on each of the ten seeds."""
    rows = study.load("claims")
    return list(rows.results[(rows.chapter == chapter) & (rows.change == "")])


def fresh_verdicts(label: str, reading: str = "") -> list[str]:
    claim = CLAIMS[label]
    return [claim.word(results, reading) for results in on_fresh_seeds(claim.chapter)]


def changed_verdicts(label: str) -> dict[str, str]:
    """The verdict on the chapter's own seed, under each choice that has been rerun."""
    claim = CLAIMS[label]
    if label == "C8":  # Its 500 epochs do not depend on the chapter's number of steps.
        reruns = {}
    elif claim.chapter == "05_exploration":
        reruns = choices.readings()
        del reruns[choices.OUR_READING]
    else:
        rows = study.load("claims")
        own = rows[(rows.chapter == claim.chapter) & (rows.change != "")]
        reruns = dict(zip(own.change, own.results, strict=True))
    return {change: claim.word(results) for change, results in reruns.items()}


def tally(words: list[str]) -> str:
    """Such as "partly on 7 of 10, replicated on 3"."""
    first, *rest = (
        f"{word} on {words.count(word)}"
        for word in sorted(WORDS, key=words.count, reverse=True)
        if word in words
    )
    return ", ".join([f"{first} of {len(words)}", *rest])


def hinges(label: str, results: Results) -> str:
    """The choices that change the verdict, here or on most fresh seeds."""
    claim, usual = CLAIMS[label], fresh_verdicts(label)
    word, changed, sentences = claim.word(results), changed_verdicts(label), []
    for reading in claim.readings:
        here, fresh = claim.word(results, reading), fresh_verdicts(label, reading)
        if here != word or 2 * sum(map(str.__ne__, fresh, usual)) > len(usual):
            sentences.append(f"With {reading}: {here} (on other seeds, {tally(fresh)}).")
    for other in WORDS:
        if other != word and (causes := [name for name in changed if changed[name] == other]):
            sentences.append(f"With {', or '.join(causes)}: {other}.")
    return " ".join(sentences) or f"None that we tried ({'; '.join([*claim.readings, *changed])})."


def judged(label: str, results: Results) -> study.Record:
    """Everything that a chapter's verdict shows, but for its account of its own results."""
    claim, fresh = CLAIMS[label], fresh_verdicts(label)
    unusual = 2 * fresh.count(claim.word(results)) < len(fresh)
    return claim.test(results)._asdict() | {
        "label": label,
        "claim": claim.statement,
        "paper": claim.paper,
        "criterion": inspect.getdoc(claim.test),
        "holds": f"**mostly otherwise:** {tally(fresh)}" if unusual else tally(fresh),
        "hinges": hinges(label, results),
    }
