"""Plain and repelled heads on MiniLM, as detectors of out-of-scope requests in CLINC150.

It runs the visible code of the chapter "Pretrained models", and needs the ``pretrained`` extra.
``--only`` takes any of the stages tuning, comparison, example and cost.
"""

import json
import re
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import joblib
import jupytext
import numpy as np
import pandas as pd
import torch
from sklearn.metrics import roc_auc_score
from torch import Tensor

from benchmarks import study
from benchmarks.study import Record
from repulsive import Ensemble, scores

ROOT = Path(__file__).parents[1]
CHAPTER = ROOT / "notebooks" / "17_pretrained_models.py"
FEATURE_CACHE = joblib.Memory(ROOT / "build" / "pretrained", verbose=0)
SIZES = {
    "intents": 20,  # In scope. As many others are out of scope, and occur in the pool.
    "labelled": 25,  # This and the next three are rows of each intent.
    "pool_in_scope": 20,
    "pool_out_of_scope": 5,
    "test": 15,
    "unrelated": 500,  # At most, of CLINC150's own out-of-scope rows.
}
TUNING_SEEDS, SEEDS = range(100, 103), range(10)
LEARNING_RATES, WEIGHTS = (0.001, 0.003, 0.01), (0.03, 0.1, 0.3)
TEST_SETS = ["pool_intents", "unrelated"]
HEAD_COUNTS = (1, 20)


@cache
def run_chapter(until: str | None = "def fit_heads") -> dict[str, Any]:
    """The names that the chapter's visible code defines, up to the cell that contains ``until``."""
    namespace: dict[str, Any] = {"__name__": "chapter"}
    for cell in jupytext.read(CHAPTER, fmt="py:percent").cells:
        if cell.cell_type == "markdown":
            exec("\n".join(re.findall(r"```python\n(.*?)```", cell.source, re.S)), namespace)
        elif not {"hide-input", "remove-input"} & set(cell.metadata.get("tags", ())):
            exec(cell.source, namespace)
            if until and until in cell.source:
                break
    return namespace


def draw_split(path: Path, seed: int) -> dict[str, list[list[str]]]:
    """Each part's texts, by intent. Tuning seeds share no intent and no row with other seeds."""
    data, is_tuning = json.loads(path.read_text("utf-8")), seed in TUNING_SEEDS
    train, test = defaultdict(list), defaultdict(list)
    for texts, key in (train, "train"), (test, "val" if is_tuning else "test"):
        for text, intent in data[key]:
            texts[intent].append(text)
    names = [name for index, name in enumerate(sorted(train)) if (index % 3 == 0) == is_tuning]
    known, others = np.random.default_rng(seed).choice(names, (2, SIZES["intents"]), replace=False)
    unrelated = data["oos_train"] + data["oos_val"] if is_tuning else data["oos_test"]
    start = SIZES["labelled"]
    return {
        "labelled": [train[name][:start] for name in known],
        "pool": [train[name][start : start + SIZES["pool_in_scope"]] for name in known]
        + [train[name][start : start + SIZES["pool_out_of_scope"]] for name in others],
        "in_scope": [test[name][: SIZES["test"]] for name in known],
        "pool_intents": [test[name][: SIZES["test"]] for name in others],
        "unrelated": [[text for text, _ in unrelated[: SIZES["unrelated"]]]],
    }


def list_labels(groups: list[list[str]]) -> list[int]:
    return [label for label, texts in enumerate(groups) for _ in texts]


@FEATURE_CACHE.cache
def compute_features(texts: list[str]) -> np.ndarray:
    chapter = run_chapter()
    with torch.no_grad():
        return chapter["backbone"](**chapter["tokenize"](texts)).numpy()


def compute_scores(logits: Tensor, plain_logits: Tensor) -> dict[str, Any]:
    """Scores of ``(members, rows, classes)`` logits. Higher means more likely out of scope."""
    probabilities = logits.double().softmax(-1)
    offsets = probabilities - plain_logits.double().softmax(-1).mean(0)
    return {
        "predictive entropy": scores.predictive_entropy(probabilities),
        "mutual information": scores.mutual_information(probabilities),
        "maximum probability": -probabilities.mean(0).amax(-1),
        "distance from the plain mean": offsets.square().sum(-1).mean(0),
        "energy": -logits.logsumexp(-1).mean(0),
    }


def evaluate_heads(path: Path, seed: int, lr: float, weight: float) -> list[Record]:
    """The accuracy, and the AUROC of each score, of both ensembles and of a nearest neighbour."""
    split = draw_split(path, seed)
    features = {
        part: torch.from_numpy(np.concatenate([compute_features(texts) for texts in groups]))
        for part, groups in split.items()
    }
    y, test_y = (torch.tensor(list_labels(split[part])) for part in ("labelled", "in_scope"))
    plain, repelled = run_chapter()["fit_heads"](
        features["labelled"], y.tolist(), features["pool"], None, seed=seed, lr=lr, weight=weight
    )
    parts = ["in_scope", *TEST_SETS]
    x = torch.cat([features[part] for part in parts])
    part_of_row = np.repeat(parts, [len(features[part]) for part in parts])
    similarity, nearest = (x @ features["labelled"].T).max(1)
    results = {"nearest neighbour": (y[nearest], {"cosine distance": 1 - similarity})}
    plain_logits = plain(x)
    for method, logits in ("plain heads", plain_logits), ("repulsive heads", repelled(x)):
        results[method] = (
            logits.softmax(-1).mean(0).argmax(-1),
            compute_scores(logits, plain_logits),
        )
    rows = []
    for method, (labels, named_scores) in results.items():
        accuracy = (labels[: len(test_y)] == test_y).double().mean().item()
        for score, values in named_scores.items():
            row = {"method": method, "score": score, "accuracy": accuracy}
            for part in TEST_SETS:
                is_used = np.isin(part_of_row, ["in_scope", part])
                row[part] = roc_auc_score(part_of_row[is_used] == part, np.asarray(values)[is_used])
            rows.append(row)
    return rows


def select_settings(tuning: pd.DataFrame) -> dict[str, Record]:
    """Each method's settings and score with the highest mean AUROC over both test sets."""
    means = tuning.groupby(["method", "lr", "weight", "score"])[TEST_SETS].mean().mean(axis=1)
    return {
        method: {"lr": float(lr), "weight": float(weight), "score": score}
        for method, lr, weight, score in means.groupby("method").idxmax()
    }


def evaluate_tuned_heads(path: Path, settings: dict[str, Record], seed: int) -> list[Record]:
    evaluate = cache(partial(evaluate_heads, path, seed))
    return [
        row
        for method, own in settings.items()
        for row in evaluate(own["lr"], own["weight"])
        if row["method"] == method
    ]


def run_example() -> list[Record]:
    """The chapter's results with the real model."""
    chapter = run_chapter(until=None)
    requests, intents = chapter["requests"], list(chapter["intents"])
    expected = chapter["repelled"](chapter["tokenize"](requests))
    columns = {
        "request": requests,
        "intent": [intents[label] for label in chapter["labels"]],
        "uncertainty": chapter["compute_uncertainty"](requests),
        "threshold": chapter["threshold"],
        "is_out_of_scope": chapter["is_out_of_scope"],
        "export_error": (chapter["logits"] - expected).abs().amax((0, 2)).tolist(),
    }
    return pd.DataFrame(columns).to_dict("records")


def measure_operation(path: Path, file: Path, operation: str, head_count: int) -> Record:
    """Time ``"fit"``, which writes ``file``, or ``"predict"``. Call it in a new Linux process."""
    torch.set_num_threads(1)
    chapter, split = run_chapter(), draw_split(path, SEEDS[0])
    backbone = chapter["backbone"]
    x, pool = (
        chapter["tokenize"]([text for texts in split[part] for text in texts])
        for part in ("labelled", "pool")
    )
    if operation == "fit":
        y = list_labels(split["labelled"])
        call = partial(chapter["fit_heads"], x, y, pool, backbone, members=head_count)
    else:
        make = partial(chapter["create_head"], SIZES["intents"])
        call = partial(Ensemble.load(file, make, backbone=backbone), pool)
    Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM, the peak resident set size.
    start = time.perf_counter()
    result = call()
    seconds = time.perf_counter() - start
    peak_kib = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
    if operation == "fit":
        result[1].save(file)
    return {"seconds": seconds, "peak_mb": int(peak_kib) * 1024 / 1e6}


def measure_cost(path: Path, heads: int) -> list[Record]:
    rows = []
    with TemporaryDirectory() as directory:
        file = Path(directory, "heads.safetensors")
        for operation in "fit", "predict":
            with ProcessPoolExecutor(1, get_context("spawn")) as executor:
                row = executor.submit(measure_operation, path, file, operation, heads).result()
            rows.append({"operation": operation, "file_mb": file.stat().st_size / 1e6} | row)
    return rows


def main() -> None:
    options = study.arguments(__doc__, path="data/data_full.json of github.com/clinc/oos-eval")
    stages, path = options.only or ("tuning", "comparison", "example", "cost"), options.path
    settings = {"sizes": SIZES, "transformers": version("transformers")}
    if "tuning" in stages:
        jobs = [
            {"seed": seed, "lr": lr, "weight": weight}
            for seed in TUNING_SEEDS
            for lr in LEARNING_RATES
            for weight in WEIGHTS
        ]
        study.run("pretrained_tuning", partial(evaluate_heads, path), jobs, settings)
    if "comparison" in stages:
        selected = select_settings(study.load("pretrained_tuning"))
        evaluate, jobs = partial(evaluate_tuned_heads, path, selected), [{"seed": s} for s in SEEDS]
        study.run("pretrained", evaluate, jobs, settings | {"selected": selected})
    if "example" in stages:
        study.store("pretrained_example", run_example(), settings)
    if "cost" in stages:
        with joblib.parallel_config("sequential"):  # Timings need an idle machine.
            jobs = [{"heads": count} for count in HEAD_COUNTS]
            study.run("pretrained_cost", partial(measure_cost, path), jobs, settings)


if __name__ == "__main__":
    from benchmarks import pretrained  # Workers cannot unpickle cached functions of __main__.

    pretrained.main()
