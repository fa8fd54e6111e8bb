"""The parts of the pretrained-model study that need no model."""

import json

from benchmarks import pretrained, study


def test_splits_share_no_rows_and_tuning_shares_no_intents(tmp_path):
    data = {
        key: [[f"{intent} {key} {row}", str(intent)] for intent in range(150) for row in range(50)]
        for key in ("train", "val", "test")
    }
    data |= {key: [[f"{key} 0", "oos"]] for key in ("oos_train", "oos_val", "oos_test")}
    path = tmp_path / "data.json"
    path.write_text(json.dumps(data))

    def collect_intents(seeds):
        intents = set()
        for seed in seeds:
            parts = pretrained.draw_split(path, seed).values()
            texts = [text for groups in parts for group in groups for text in group]
            assert len(texts) == len(set(texts))
            intents |= {text.split()[0] for text in texts}
        return intents

    assert collect_intents(pretrained.TUNING_SEEDS).isdisjoint(collect_intents(pretrained.SEEDS))


def test_stored_comparison_uses_the_settings_that_tuning_selected():
    selected = pretrained.select_settings(study.load("pretrained_tuning"))
    assert study.load("pretrained").attrs["settings"]["selected"] == selected
