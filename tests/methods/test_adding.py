"""A new method or decoder is one file and one entry, and then works with every command."""

import json
import re
from pathlib import Path

import torch
from toys import Brief, Knowing, Mute

import hime_core as hime
from hime_core.evaluation.runner import read_answers
from hime_core.methods import DECODERS, METHODS
from hime_core.models.checkpoint import find_checkpoint


def test_a_toy_method_is_fitted_tuned_evaluated_and_exported(
    cli, vlm, tiny_folder, calibration_file, held_out_file, tmp_path, monkeypatch
):
    monkeypatch.setitem(METHODS, "mute", Mute())
    model, profile = ["--model", tiny_folder], tmp_path / "profile"
    cli("fit", calibration_file, *model, "--out", profile, "--no-grounded")
    chosen = [*model, "--profile", profile, "--method", "mute"]
    tuned = json.loads(cli("tune", held_out_file, "--limit", 2, *chosen, "--out", profile, "--finalists", 1, "--json"))
    edit = hime.Profile.load(profile).edit("mute")
    assert edit.setting.model_dump(mode="json") == tuned["setting"]

    cli("evaluate", "chair", held_out_file, *chosen, "--out", tmp_path / "run", "--max-new-tokens", 8)
    cli("export", *chosen, "--format", "merged", "--out", tmp_path / "merged")
    photos, answers = [sample.image for sample in hime.read_dataset(held_out_file)], read_answers(tmp_path / "run")
    assert answers[edit.label] != answers["original"]
    assert list(answers[edit.label].values()) == hime.load(tmp_path / "merged").caption(photos, max_new_tokens=8)

    before, after = (find_checkpoint(folder).weights() for folder in (tiny_folder, tmp_path / "merged"))
    name = next(name for name in before if name.endswith("layers.2.self_attn.o_proj.weight"))
    gains = 1 - edit.setting.strength * (torch.arange(before[name].shape[1]) < edit.setting.k)
    torch.testing.assert_close(after[name], before[name] * gains)


def test_a_toy_decoder_is_an_arm_alone_or_with_an_edit(cli, tiny, vlm, profile, held_out_file, tmp_path, monkeypatch):
    monkeypatch.setitem(DECODERS, "brief", Brief)
    run = ["evaluate", "chair", held_out_file, *tiny, "--out", tmp_path, "--max-new-tokens", 8]
    cli(*run, "--edit", "brief", "--edit", "nullu k=3 brief tokens=5", "--edit", "nullu k=3")
    photo, edit = hime.read_dataset(held_out_file)[0], profile.edit("nullu", k=3)
    expected = {
        name: vlm.caption(photo.image, edit=used, max_new_tokens=tokens)
        for name, used, tokens in [
            ("original", None, 8),
            ("brief tokens=2", None, 2),
            (f"{edit.label} brief tokens=5", edit, 5),
            (edit.label, edit, 8),
        ]
    }
    assert {name: answers[photo.image_id] for name, answers in read_answers(tmp_path).items()} == expected
    arms = [hime.Arm("a", None, Brief()), hime.Arm("b", edit, Brief(5)), edit]
    compared = hime.compare(vlm, photo.image, arms, Knowing(), max_new_tokens=8)
    assert [caption.text for caption in compared.captions] == list(expected.values())
    assert len({hime.Arm("a", None, decoder).digest for decoder in (None, Brief(2), Brief(2), Brief(3))}) == 3
    assert "Bad parameter of brief" in cli(*run, "--edit", "brief tokens=few", fails=True)


def test_nothing_outside_the_methods_spells_a_methods_name_as_a_value():
    root, quoted = Path(__file__).parents[2], re.compile(r"""(==|!=| in) [(\[{]?["'](grounded|hime|nullu)["']""")
    sources = [path for kind in ("py", "jinja") for path in root.glob(f"hime_*/**/*.{kind}")]
    assert len(sources) > 50
    assert not [path for path in sources if "methods" not in path.parts and quoted.search(path.read_text("utf-8"))]
