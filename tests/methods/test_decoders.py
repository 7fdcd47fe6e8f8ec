import json

import pytest
from plain import Plain

import hime_core as hime
from hime_core.engine.values import PhotoPrompt
from hime_core.evaluation.runner import read_answers
from hime_core.methods.decoders.blocklist import Blocklist
from hime_core.methods.decoders.checked import Checked
from hime_core.objects.claims import find_claims

PROMPT, TOKENS = "Please describe this image in detail.", 32


def written(decoder, vlm, samples, beams=1, edit=None):
    prompts = [PhotoPrompt(sample.image, PROMPT) for sample in samples]
    return [generation.text for generation in decoder.generate(vlm, prompts, edit, TOKENS, beams)]


@pytest.fixture(scope="module")
def originals(vlm, samples):
    return vlm.caption([sample.image for sample in samples], max_new_tokens=TOKENS)


@pytest.fixture(scope="module")
def nouns(vlm, originals):
    named = {claim.object for text in originals for claim in find_claims(text) if f" {claim.object} " in text}
    return tuple(sorted(noun for noun in named if len(vlm.word_ids(noun)) == 1))


@pytest.mark.parametrize("beams", [1, 2])
@pytest.mark.parametrize("decoder", [Blocklist(strength=0, invented=("dog",)), Checked(threshold=0)])
def test_neutral_parameters_change_no_caption(vlm, profile, samples, decoder, beams):
    photos, edit = [sample.image for sample in samples[:3]], profile.edit()
    expected = vlm.caption(photos, edit=edit, max_new_tokens=TOKENS, num_beams=beams)
    assert written(decoder, vlm, samples[:3], beams, edit) == expected


def test_a_strong_blocklist_writes_what_transformers_does_without_those_words(
    vlm, tiny_folder, samples, originals, nouns
):
    plain = Plain(tiny_folder, vlm.identity.image_settings)
    forms = [form for noun in nouns for form in (noun, f"{noun}s")]
    plain.model.generation_config.bad_words_ids = [plain.processor.tokenizer(f" {form}").input_ids for form in forms]
    ours = written(Blocklist(100, len(nouns), (*nouns, "kite")), vlm, samples)
    assert ours == [plain.caption(sample.image, TOKENS) for sample in samples] != originals


@pytest.mark.parametrize("beams", [1, 2])
def test_checked_rewrites_from_the_first_denied_noun_alike_alone_and_in_a_batch(
    vlm, samples, originals, nouns, monkeypatch, beams
):
    denied = nouns[::2]
    monkeypatch.setattr(
        hime.Checker, "ask", lambda self, image, claims, known: [c.object not in denied for c in claims]
    )
    texts = written(Checked(rewrites=30), vlm, samples[:4], beams)
    assert not [claim for text in texts for claim in find_claims(text) if claim.object in denied]
    assert texts != written(Checked(rewrites=0), vlm, samples[:4], beams)
    if beams == 1:
        assert texts == [written(Checked(rewrites=30), vlm, [sample])[0] for sample in samples[:4]]
        for once, original in zip(written(Checked(rewrites=1), vlm, samples), originals, strict=True):
            first = next((claim.start for claim in find_claims(original) if claim.object in denied), None)
            assert once.startswith(original[:first].rpartition(" ")[0])


def test_the_command_takes_the_blocklist_from_a_tuned_profile(
    cli, tiny, tiny_folder, profile, held_out_file, nouns, tmp_path
):
    run = ["evaluate", "chair", held_out_file, "--limit", 2, "--out", tmp_path / "run", "--max-new-tokens", 8, "--json"]
    assert "`hime tune` records" in cli(*run, *tiny, "--edit", "blocklist", fails=True)
    profile.recording(invented=list(nouns)).save(tmp_path / "tuned")
    run += ["--model", tiny_folder, "--profile", tmp_path / "tuned"]
    assert "Bad parameter of checked" in cli(*run, "--edit", "checked threshold=2", fails=True)
    arms = json.loads(cli(*run, "--edit", "blocklist strength=9", "--edit", "grounded checked"))["arms"]
    names = ["original", "blocklist strength=9.0 words=30", f"{profile.edit().label} checked threshold=0.6 rewrites=8"]
    assert [arm["name"] for arm in arms] == list(read_answers(tmp_path / "run")) == names
