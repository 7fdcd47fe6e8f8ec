import json

import numpy as np
import pytest
import torch
from PIL import Image
from plain import Plain
from textblob.en import lexicon
from tiny_models import FAMILIES, save_tiny_model
from toys import Knowing

import hime_core as hime
from hime_core.evaluation.intervals import win_rate

TEXT = "The image shows a dog and a traffic light and a bus"


@pytest.mark.parametrize("family", FAMILIES)
def test_the_probability_is_the_plain_models_and_the_grid_has_the_photos_shape(family, samples, tmp_path):
    vlm, photo = hime.load(save_tiny_model(family, tmp_path), device="cpu"), tmp_path / "wide.png"
    Image.open(samples[0].image).resize((448, 224)).save(photo)
    edit = hime.fit(vlm, samples[:2], methods=["nullu"]).edit(k=2, layers=(0, 3))
    found, plain = (
        hime.explain(vlm, photo, TEXT, "Traffic  light", edit, Knowing()),
        Plain(tmp_path, vlm.identity.image_settings),
    )
    word = vlm.word_ids("traffic light")
    for name, model in (("original", plain), ("edited", plain.edited(edit))):
        logits = model.model(**model.inputs(photo, TEXT[: found.end])).logits[0, -len(word) - 1 : -1].detach()
        expected = logits.log_softmax(-1)[range(len(word)), word].sum().exp()
        assert found.probability[name] == found.layers[name][2] == pytest.approx(float(expected), rel=1e-2)
    rows, columns = np.shape(found.grid)
    assert columns == (rows if family == "idefics3" else 2 * rows)  # SmolVLM squeezes a photo, and LLaVA crops it
    assert (found.word, found.verdict) == ("traffic light", "hallucinated")


def test_the_map_is_the_difference_of_two_plain_attention_maps(vlm, tiny_folder, samples):
    plain, photo = Plain(tiny_folder, vlm.identity.image_settings), samples[0].image
    inputs = plain.inputs(photo, "")
    places = (inputs["input_ids"][0] == plain.model.config.image_token_id).nonzero()[:, 0]
    plain.model.set_attn_implementation("eager")
    maps = []
    for question in ("Is there a dog?", "Is there a thing?"):
        ids = torch.tensor([[*inputs["input_ids"][0, : places[-1] + 2], *vlm.answer_ids(question)]])
        attentions = plain.model(input_ids=ids, pixel_values=inputs["pixel_values"], output_attentions=True).attentions
        maps.append(torch.cat(attentions)[:, :, -2:, places].mean((0, 1, 2)).view(2, 2).detach().numpy())
    neighbours = np.array([[1, 0.25], [0.25, 1]])
    expected = (neighbours @ (maps[0] - maps[1]) @ neighbours).clip(min=0)
    assert expected.max() > 0
    np.testing.assert_allclose(hime.explain(vlm, photo, TEXT, "dog").grid, expected / expected.max(), atol=2e-3)


def test_the_command_gives_what_python_and_check_give(cli, tiny, vlm, profile, samples):
    photo, judge = samples[0].image, hime.Checker(vlm, detector=None)
    arguments = ["explain", photo, "--text", TEXT, "--detector", "none", *tiny]
    found = hime.explain(vlm, photo, TEXT, "bus", profile.edit(), judge)
    assert json.loads(cli(*arguments, "--word", "bus", "--json")) == found.model_dump()
    assert found.confidence == pytest.approx(hime.check(judge, photo, TEXT).mentions[-1].confidence, abs=1e-3)
    assert "The chance of writing" in cli(*arguments, "--word", "shows")
    assert "does not have the word 'do'" in cli(*arguments, "--word", "do", fails=True)


def test_a_win_rate_has_wilsons_interval():
    assert win_rate(8, 2) == pytest.approx((0.8, 0.4902, 0.9433), abs=1e-4)
    assert win_rate(0, 0) is None


def test_a_directions_words_are_whole_and_distinct(vlm):
    for words in hime.direction_words(
        vlm, torch.randn(1, vlm.identity.width, generator=torch.Generator().manual_seed(0))
    )[0]:
        assert len(set(words)) == 6
        assert all(word.isalpha() and word in lexicon for word in words)
