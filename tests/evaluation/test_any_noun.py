import json
from dataclasses import dataclass, replace

import pytest
from tiny_models import save_tiny_model

import hime_core as hime
from hime_core.evaluation.runner import read_answers
from hime_core.judging.verdicts import mark
from hime_core.methods import DECODERS
from hime_core.objects.vocabulary import coco_vocabulary


@dataclass(frozen=True)
class Furnishing:
    """A random model names hardly anything outside COCO's 80, so this decoder adds some."""

    def generate(self, vlm, prompts, edit, max_new_tokens, num_beams):
        written = vlm.generate(vlm.encode_all(prompts), [edit], max_new_tokens, num_beams)
        return [replace(each, text=f"{each.text}. A lamp, a rug, a shelf and two curtains.") for each in written]


@pytest.mark.parametrize("labelled", [True, False])
def test_a_run_counts_the_nouns_that_the_checker_denies_and_confirms(
    cli, tiny, vlm, held_out_file, tmp_path, monkeypatch, labelled
):
    monkeypatch.setitem(DECODERS, "furnishing", Furnishing)
    data = held_out_file if labelled else held_out_file.parent
    printed = json.loads(cli("evaluate", "chair", data, *tiny, "--out", tmp_path, "--edit", "furnishing", "--json"))
    answers, checker = list(read_answers(tmp_path).values()), hime.Checker(vlm, detector=None)
    pairs = [mark(s.image, [arm[s.image_id] for arm in answers], checker) for s in hime.read_dataset(data)]
    listed = set(coco_vocabulary().categories)
    for side, arm in enumerate(printed["arms"]):
        for name, verdict in (("denied", "hallucinated"), ("confirmed", "present")):
            named = [pair[side].named(verdict) for pair in pairs]
            assert arm[f"other_{name}"] == pytest.approx(100 * sum(len(nouns - listed) for nouns in named) / 8)
            assert labelled or arm[name] == pytest.approx(100 * sum(map(len, named)) / 8)
        assert ("chair_s" in arm) == labelled
        assert {"words", "repetition"} <= arm.keys()
    assert any(arm["other_denied"] + arm["other_confirmed"] for arm in printed["arms"])
    assert printed["nouns_judged_by"] == checker.description
    assert "(uncalibrated)" in (tmp_path / "report.html").read_text("utf-8")


def test_a_second_run_asks_nothing_again_unless_the_checker_is_another(cli, tiny, held_out_file, tmp_path, monkeypatch):
    command = ["evaluate", "chair", held_out_file.parent, *tiny, "--out", tmp_path / "run", "--limit", 3, "--json"]
    first = cli(*command)
    other = save_tiny_model("llava", tmp_path / "stronger")
    assert "stronger" in json.loads(cli(*command, "--checker", other))["nouns_judged_by"]
    assert len(list((tmp_path / "run").glob("findings-*.jsonl"))) == 2
    monkeypatch.delattr(hime.Checker, "verify")
    assert cli(*command) == first
