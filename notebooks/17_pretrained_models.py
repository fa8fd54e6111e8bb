# %% [markdown]
# # Pretrained models
#
# With `backbone=`, the members are small heads on one frozen model, which is stored once and
# evaluated once for all of them. Here the backbone is the sentence encoder
# [`all-MiniLM-L6-v2`](https://huggingface.co/sentence-transformers/all-MiniLM-L6-v2). The heads
# classify requests by intent, and flag those that are out of scope.
#
# ```python
# from transformers import AutoModel, AutoTokenizer
# ```
#
# *Pasted into a script, this page's code downloads and runs the real model. The notebook downloads
# nothing: the folded cell below replaces that import with a stand-in that has random weights. So
# every result shown here is stored, from a run with the real model.*

# %% tags=["hide-input"]
# To run the real model in this notebook, import these from `transformers` instead.
from support.stand_in import AutoModel, AutoTokenizer

# %% [markdown]
# ## The backbone
#
# A backbone is any module from inputs to features. A tokenizer's batch is a mapping, so its tensors
# arrive as keyword arguments. This one averages the tokens' embeddings, leaving out the padding.

# %% tags=["nbval-ignore-output"]
import torch
from torch import nn


class MeanPooling(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, input_ids, attention_mask, **others):
        tokens = self.encoder(input_ids, attention_mask=attention_mask, **others).last_hidden_state
        mask = attention_mask[..., None]
        return nn.functional.normalize((tokens * mask).sum(1) / mask.sum(1), dim=-1)


MODEL = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(MODEL)
backbone = MeanPooling(AutoModel.from_pretrained(MODEL))


def tokenize(texts):
    return tokenizer(texts, padding=True, truncation=True, return_tensors="pt")


# %% [markdown]
# ## Repelled heads
#
# Train plain heads first. Then train heads whose probabilities are repelled from theirs on a pool
# of unlabelled text. The pool may mix in-scope and out-of-scope requests: on in-scope ones, the
# labels constrain the heads. Each `fit` computes the features once, before its first step.

# %%
from functools import partial

from repulsive import FromPool, Repulsive, fit, mlp


def create_head(class_count):
    return mlp(384, class_count, hidden=[64])


def fit_heads(x, y, pool, backbone, members=10, seed=0, lr=0.003, weight=0.03):
    make = partial(create_head, max(y) + 1)
    options = {"backbone": backbone, "error": nn.functional.cross_entropy, "members": members}
    options |= {"steps": 300, "batch_size": 32, "lr": lr}
    plain = fit(make, x, y, seed=2 * seed, **options)
    repulsion = Repulsive(
        plain, FromPool(pool), weight=weight, bandwidth=0.5, redraw=True, transform=nn.Softmax(-1)
    )
    return plain, fit(make, x, y, repulsion, seed=2 * seed + 1, **options)


# %% [markdown]
# A language model wrote and labelled these example requests.

# %%
intents = {
    "weather": [
        "will it rain tomorrow", "how hot is it outside", "what is the forecast for the weekend",
        "do i need an umbrella today", "is it going to snow tonight", "how windy is it in boston",
    ],
    "alarm": [
        "wake me up at seven", "set an alarm for noon", "cancel my morning alarm",
        "i need an alarm at six tomorrow", "move my alarm to eight", "which alarms are set",
    ],
    "balance": [
        "how much money do i have", "show my account balance", "what is left in my savings",
        "check my bank balance", "is my account overdrawn", "how much is in my checking account",
    ],
}  # fmt: skip
unlabelled = [
    "is it cold outside", "set an alarm for five", "what is my balance", "will it be sunny today",
    "play some jazz", "book a table for two", "who won the match", "how do i bake bread",
    "translate this into french", "find a flight to rome", "tell me a joke", "call my sister",
]  # fmt: skip
x = tokenize([text for texts in intents.values() for text in texts])
y = [label for label, texts in enumerate(intents.values()) for _ in texts]

plain, repelled = fit_heads(x, y, tokenize(unlabelled), backbone)

# %% [markdown]
# ## Flagging out-of-scope text
#
# `scores` has two measures of uncertainty. Predictive entropy is the total, and mutual information
# is the part that comes from disagreement between members. Take the threshold from held-out
# in-scope text: with enough of it, the 0.95 quantile flags about 5% of in-scope requests.

# %%
import numpy as np

from repulsive import scores


def compute_uncertainty(texts):
    probabilities = repelled(tokenize(texts)).softmax(-1)  # (members, rows, classes)
    return scores.predictive_entropy(probabilities)


held_out = [
    "is a storm coming", "what is the temperature now", "turn off the alarm",
    "get me up at dawn", "how much have i saved", "tell me my current balance",
]  # fmt: skip
threshold = np.quantile(compute_uncertainty(held_out), 0.95)

requests = [
    "will it be foggy on monday", "set an alarm for nine", "how much money is in my account",
    "play the next song", "order a large pizza", "who painted the mona lisa",
]  # fmt: skip
labels = repelled(tokenize(requests)).softmax(-1).mean(0).argmax(-1)
is_out_of_scope = compute_uncertainty(requests) > threshold

# %% tags=["remove-input", "nbval-ignore-output"]
from benchmarks import study
from support.page import say, stored, table

example = study.load("pretrained_example")
say(f"With the real model, the threshold is {example.threshold[0]:.2f} nats:")
table(
    {
        row.request: {
            "entropy": f"{row.uncertainty:.3f}",
            "result": "out of scope" if row.is_out_of_scope else row.intent,
        }
        for row in example.itertuples()
    },
    "request",
)

# %% [markdown]
# ## Saving and exporting
#
# The file holds the heads and one copy of the backbone. Loading needs both architectures, and takes
# all weights from the file. An exported program needs neither this library nor the model's code.
# It takes a plain `dict`, with any number of rows and up to 512 tokens.

# %%
from pathlib import Path
from tempfile import TemporaryDirectory

from repulsive import Ensemble

with TemporaryDirectory() as directory:
    path = Path(directory, "intents.safetensors")
    repelled.save(path)
    loaded = Ensemble.load(path, partial(create_head, len(intents)), backbone=backbone)

axes = {0: torch.export.Dim("rows"), 1: torch.export.Dim("tokens", max=512)}
program = torch.export.export(loaded, (dict(x),), dynamic_shapes=[dict.fromkeys(x, axes)])
logits = program.module()(dict(tokenize(requests)))  # (members, rows, classes)

# %% [markdown]
# `torch.export.save` writes the program to a file, and `torch.onnx.export(program)` converts it to
# ONNX, if `onnxscript` is installed. The tokenizer is part of neither, so ship it separately.
#
# ## What repulsion adds

# %% tags=["remove-input", "nbval-ignore-output"]
from support import intervals, style
from support.page import figure

results, tuning = study.load("pretrained"), study.load("pretrained_tuning")
sizes, selected = (results.attrs["settings"][key] for key in ("sizes", "selected"))
by_method = {
    method: results[(results.method == method) & (results.score == selected[method]["score"])]
    .set_index("seed")
    .sort_index()
    for method in ("plain heads", "repulsive heads", "nearest neighbour")
}
test_sets = {"pool_intents": "intents in the pool", "unrelated": "unrelated requests"}
pool_fraction = sizes["pool_out_of_scope"] / (sizes["pool_in_scope"] + sizes["pool_out_of_scope"])
say(f"""
    We ran `fit_heads` on [CLINC150](../book/bibliography.md), whose requests crowd workers wrote
    and labelled. Each of {results.seed.nunique()} seeds draws {sizes["intents"]} in-scope intents,
    with {sizes["labelled"]} labelled requests each. Another {sizes["intents"]} intents make up
    {pool_fraction:.0%} of the pool. The test is to tell new in-scope requests from new requests of
    those other intents, and from {sizes["unrelated"]} unrelated ones that belong to no intent.

    Each ensemble got its best of {tuning.lr.nunique()} learning rates and
    {tuning[tuning.method == "plain heads"].score.nunique()} scores, and repulsion its best of
    {tuning.weight.nunique()} weights, on {tuning.seed.nunique()} other seeds with other intents and
    rows. The code above has the selected settings. The third method needs no training: its
    score is the cosine distance to the nearest labelled request.
""")

drawing, axes = style.panels(1, 2, height=2.2, sharex=True, sharey=True)
for ax, (column, title) in zip(axes, test_sets.items(), strict=True):
    intervals.forest(ax, {method: rows[column] for method, rows in by_method.items()})
    ax.set(title=title, xlabel="AUROC")
figure(
    drawing,
    "pretrained",
    "Detection of out-of-scope requests: means and 95% intervals over seeds. Higher is better.",
    "Plain and repulsive heads are level on both test sets. The nearest neighbour is lower.",
)

columns = {column: f"AUROC, {title}" for column, title in test_sets.items()}
columns["accuracy"] = "in-scope accuracy"
gain = by_method["repulsive heads"][list(columns)] - by_method["plain heads"][list(columns)]
summary = {
    method: {title: intervals.plus_minus(rows[column], ".3f") for column, title in columns.items()}
    for method, rows in by_method.items()
}
summary["repulsive − plain, paired"] = {
    title: intervals.plus_minus(gain[column], "+.4f") for column, title in columns.items()
}
table(summary, "method")
results.attrs["settings"]["processor_seconds"] += tuning.attrs["settings"]["processor_seconds"]
stored(results, "pretrained FILE")

same_lr = tuning[(tuning.lr == selected["repulsive heads"]["lr"])]
by_weight = same_lr[same_lr.method == "repulsive heads"].groupby("weight").accuracy.mean()
say(f"""
    **Repulsion adds almost nothing here.** On these features, the predictive entropy of plain heads
    already detects most out-of-scope requests. Tuning chose the smallest weight,
    {by_weight.index[0]:g}. At {by_weight.index[-1]:g}, in-scope accuracy on the tuning seeds fell
    from {by_weight.iloc[0]:.1%} to {by_weight.iloc[-1]:.1%}. So start with plain heads, and keep
    repulsion only if it wins on held-out data. The [study of novel classes](15_new_classes.ipynb)
    has image tasks on which it does.
""")

# %% [markdown]
# `FILE` is `data/data_full.json` in [the data's repository](https://github.com/clinc/oos-eval).
#
# ## What more heads cost

# %% tags=["remove-input", "nbval-ignore-output"]
cost = study.load("pretrained_cost")
measures = {
    "`fit_heads`, seconds": ("fit", "seconds", ".1f"),
    "`fit_heads`, peak MB": ("fit", "peak_mb", ".0f"),
    "prediction, seconds": ("predict", "seconds", ".2f"),
    "prediction, peak MB": ("predict", "peak_mb", ".0f"),
    "file, MB": ("fit", "file_mb", ".1f"),
}
cost_rows, head_count = {}, cost.heads.max()
for title, (operation, column, spec) in measures.items():
    one, many = cost[cost.operation == operation].sort_values("heads")[column]
    cost_rows[title] = {
        "1 head": f"{one:{spec}}",
        f"{head_count} heads": f"{many:{spec}}",
        "ratio": many / one,
    }
table(cost_rows)
pool_size = sizes["intents"] * (sizes["pool_in_scope"] + sizes["pool_out_of_scope"])
say(f"""
    These are single runs on one thread, with {sizes["intents"] * sizes["labelled"]} labelled
    requests and a pool of {pool_size}, which is also the input of the prediction. Memory is the
    peak resident size of a whole process, including PyTorch. The backbone's time grows with the
    rows, and the heads' training time with `steps` and `members`.
""")

# %% tags=["hide-input"]
import inspect

from support.page import checks

defaults = inspect.signature(fit_heads).parameters
with checks():
    assert torch.equal(loaded(x), repelled(x))
    assert torch.allclose(logits, repelled(tokenize(requests)), atol=1e-4)
    assert repelled(x).mean(0).argmax(-1).tolist() == y
    assert example.request.tolist() == requests
    assert example.export_error.max() < 1e-4
    assert all(
        defaults[key].default == selected["repulsive heads"][key] for key in ("lr", "weight")
    )
    assert selected["plain heads"]["lr"] == defaults["lr"].default
    assert {selected[name]["score"] for name in list(by_method)[:2]} == {"predictive entropy"}
    assert selected["repulsive heads"]["weight"] == tuning.weight.min()
    assert gain[list(test_sets)].mean().abs().max() < 0.002
    assert by_method["plain heads"][list(test_sets)].mean().min() > 0.95
    assert by_weight.iloc[-1] < by_weight.iloc[0]

# %% [markdown]
# ## Something to try
#
# With the real model, score the requests with `scores.mutual_information`, or with `plain` in place
# of `repelled`. Are the same ones flagged?
