import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

import hime_core as hime
from hime_core.common.files import ASSETS
from hime_core.engine.forcing import teacher_force
from hime_core.engine.values import Generation
from hime_core.workflows import export


def test_an_export_never_overwrites(cli, tiny, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert "already holds something" in cli("export", "--out", tmp_path, *tiny, fails=True)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_failed_export_leaves_nothing(vlm, profile, tmp_path, monkeypatch):
    def full_disk(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(export, "model_card", full_disk)
    with pytest.raises(OSError, match="No space"):
        hime.export(vlm, profile.edit(), tmp_path / "out", format="merged")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("quantize", ["nf4", "int8"])
def test_a_quantised_model_fits_takes_edits_and_exports_from_the_full_weights(
    vlm, profile, tiny_folder, samples, tmp_path, quantize, monkeypatch
):
    small = hime.load(tiny_folder, quantize=quantize)
    assert not small.layers[0].mlp.down_proj.weight.is_floating_point()
    # Random weights write quite different captions after any rounding, so both models read the same ones.
    caption = Generation.of(vlm.answer_ids(samples[3].truthful), vlm.tokenizer, ())
    monkeypatch.setattr("hime_core.analysis.calibration.Calibration.answers", lambda *given: [caption])
    monkeypatch.setattr(
        hime.Checker, "ask", lambda self, image, claims, known=None: [c.object == "pizza" for c in claims]
    )
    fitted, full = (hime.fit(model, samples[:1]) for model in (small, vlm))
    first_values = [each.subspaces["grounded"].values[0, 0] for each in (fitted, full)]
    assert 0.5 < first_values[0] / first_values[1] < 2  # gradients reach the first layer through the quantised ones
    edit = fitted.edit("random", k=24, layers=range(3), weighting="uniform")
    photo = samples[0].image
    assert small.caption(photo, edit=edit, max_new_tokens=8) != small.caption(photo, max_new_tokens=8)
    adapters = [hime.export(model, profile.edit(), tmp_path / name) for name, model in [("a", small), ("b", vlm)]]
    torch.testing.assert_close(*(load_file(folder / "adapter_model.safetensors") for folder in adapters))
    assert profile.edit().label in (adapters[0] / "README.md").read_text(encoding="utf-8")


_WITHOUT_OUR_CODE = """
import sys, torch
from peft import PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

base, folder, photo, caption = sys.argv[1:]
content = [{"type": "image"}, {"type": "text", "text": "Please describe this image in detail."}]
results = []
for format, weights in (("adapter", base), ("merged", f"{folder}/merged")):
    model = AutoModelForImageTextToText.from_pretrained(weights, dtype=torch.float32)
    model = PeftModel.from_pretrained(model, f"{folder}/adapter") if format == "adapter" else model
    processor = AutoProcessor.from_pretrained(f"{folder}/{format}")
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    texts = prompt, f"{prompt} {caption}"
    asked, answered = (processor(text=text, images=Image.open(photo), return_tensors="pt") for text in texts)
    with torch.no_grad():
        results.append((model(**answered).logits[0], processor.decode(model.generate(**asked, max_new_tokens=12)[0])))
assert "hime_core" not in sys.modules
torch.save(results, f"{folder}/results.pt")
"""


@pytest.mark.real
def test_real_exports_give_the_edited_logits_in_a_process_without_our_code(tmp_path):
    vlm = hime.load("HuggingFaceTB/SmolVLM-256M-Instruct", device="cpu")
    photo, caption = ASSETS / "examples" / "cat.jpg", "The image shows a cat on a table."
    edit = hime.shipped_profile(vlm.identity).edit()
    for format in ("adapter", "merged"):
        hime.export(vlm, edit, tmp_path / format, format=format)
    assert (tmp_path / "adapter" / "adapter_model.safetensors").stat().st_size < 10**6
    subprocess.run([sys.executable, "-c", _WITHOUT_OUR_CODE, vlm.name, tmp_path, photo, caption], check=True)

    def logits(edit):
        with vlm.editing([edit]):
            return vlm.model.lm_head(teacher_force(vlm, [vlm.encode(photo)], [caption]).hidden)[0]

    original, edited = logits(None), logits(edit)
    # The merged weights are rounded to the checkpoint's 16 bits.
    for (theirs, text), share in zip(torch.load(tmp_path / "results.pt"), (0.001, 0.1), strict=True):
        assert (theirs[-len(edited) :] - edited).norm() < share * (original - edited).norm()
        assert "cat" in text
    shutil.rmtree(tmp_path / "merged")
