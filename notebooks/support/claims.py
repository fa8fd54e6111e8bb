"""The front page's list of verdicts."""

from collections.abc import Iterable, Mapping

Claim = Mapping[str, str]

EVIDENCE = {
    "paper": "Paper",
    "ours": "Here",
    "criterion": "Criterion",
    "holds": "On other seeds",
    "hinges": "What would change it",
}
_BADGES = {"replicated": "success", "partly": "warning", "not replicated": "danger"}


def anchor(claim: Claim) -> str:
    """The label of the place in its chapter where a verdict is given."""
    return f"claim-{claim['label'].lower()}"


def overview(claims: Iterable[Claim]) -> str:
    """MyST for one card a claim, linked to its verdict."""
    return "\n\n".join(map(_card, sorted(claims, key=anchor)))


def _card(claim: Claim) -> str:
    badge = f"{{bdg-{_BADGES[claim['verdict']]}}}`{claim['verdict']}`"
    heading = f"{badge} [**{claim['label']}.** {claim['claim']}](#{anchor(claim)})"
    fields = [f":{title}: {claim[name]}" for name, title in EVIDENCE.items() if claim.get(name)]
    return "\n".join(["```{div} claim", heading, "", *fields, "```"])
