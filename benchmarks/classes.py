"""The classifier and its rivals at noticing new classes, over splits of the classes and shares."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks import class_rivals, class_splits, study
from benchmarks.class_rivals import WITH_POOL, WITHOUT_POOL
from benchmarks.class_splits import SHARES, SIZES, Task
from repulsive import RepulsiveClassifier
from repulsive.estimators.detector import Detector

TUNING_SPLIT, SPLITS = 100, range(3)
# The book reruns these, since their images ship with scikit-learn.
LIVE = [{"name": "digits", "split": split, "share": 0.5} for split in range(2)]


def area(task: Task, scores: np.ndarray) -> study.Record:
    return {"auroc": float(roc_auc_score(task.truth < 0, scores))}


def accuracy(task: Task, predicted: np.ndarray) -> study.Record:
    return {"accuracy": float(np.mean((predicted == task.truth)[task.truth >= 0]))}


def unrepelled(detector: Detector) -> Detector:
    """What a fit with no pool gives: its two signals come first, and count equally."""
    first = {name: getattr(detector, name)[:2] for name in ("signals", "rarities")}
    return replace(detector, shares=[0.5, 0.5], **first)


def default(folder: Path | None, name: str, split: int, share: float) -> list[study.Record]:
    task, start = class_splits.task(folder, name, split, share), time.process_time()
    model = RepulsiveClassifier(random_state=split).fit(task.x, task.y, unlabelled=task.pool)
    row = {"method": "default", "seconds": time.process_time() - start}
    flagged, new = model.is_novel(task.tested), task.truth < 0
    row |= {"false_alarms": flagged[~new].mean(), "caught": flagged[new].mean()}
    row |= area(task, model.novelty(task.tested)) | accuracy(task, model.predict(task.tested))
    row["repulsion"] = model.repulsion_
    model.predictor_.detector = unrepelled(model.predictor_.detector)
    return [row, {"method": "default, no pool"} | area(task, model.novelty(task.tested))]


def rivals(folder: Path, knobs: dict[str, Any], name: str, split: int) -> list[study.Record]:
    """Each rival at each of its ``knobs``, and at each share."""
    ready, rows = class_rivals.prepared(folder, name, split), []
    tasks = {share: class_splits.task(folder, name, split, share) for share in SHARES}
    for method, (rival, _) in (WITHOUT_POOL | WITH_POOL).items():
        for knob in knobs[method]:
            for share, task in tasks.items():
                if method in WITH_POOL or not share:
                    score = area(task, rival(task, ready, knob))
                rows.append({"method": method, "knob": knob, "share": share} | score)
    if split != TUNING_SPLIT:
        plain = class_rivals.probabilities(ready.plain, ready.scaled(task.tested)).mean(0)
        rows.append({"method": "plain ensemble"} | accuracy(task, plain.argmax(1)))
        rows.append(
            {"method": "scikit-learn", "accuracy": class_rivals.scikit_learn_accuracy(task)}
        )
    return rows


def main() -> None:
    options = study.arguments(__doc__, folder="holds NAME.npz, with arrays x and y")
    run = partial(study.run, only=options.only)
    knobs = {method: values for method, (_, values) in (WITHOUT_POOL | WITH_POOL).items()}
    jobs = [{"name": name, "split": TUNING_SPLIT} for name in SIZES]
    tuning = run("class_tuning", partial(rivals, options.folder, knobs), jobs, {"knobs": knobs})
    means = tuning.groupby(["method", "knob"], sort=False).auroc.mean()
    best = {method: [knobs[method][means[method].argmax()]] for method in knobs}
    jobs = [{"name": name, "split": split} for name in SIZES for split in SPLITS]
    run("class_rivals", partial(rivals, options.folder, best), jobs, {"knobs": best})
    jobs = [job | {"share": share} for job in jobs for share in SHARES]
    run("classes", partial(default, options.folder), jobs + LIVE, {})


if __name__ == "__main__":
    main()
