"""Every claim again on ten fresh seeds, and with some of our choices changed."""

from benchmarks import study
from benchmarks.claims.reruns import CHANGES, SEEDS, SIZES, rerun

only = study.arguments(__doc__).only
jobs = [{"chapter": chapter, "seed": seed, "change": ""} for chapter in SIZES for seed in SEEDS]
jobs += [
    {"chapter": chapter, "seed": 0, "change": change}
    for chapter, changes in CHANGES.items()
    for change in changes
]
study.run("claims", rerun, jobs, {"sizes": SIZES, "changes": CHANGES}, only=only)
