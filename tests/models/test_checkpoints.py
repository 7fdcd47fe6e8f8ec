"""Checkpoints, data and machines as they really come."""

import json
import os
import shutil
import sys
from importlib.metadata import requires

import pytest
import torch
import transformers as tf
from made_up import write_dataset, write_lines
from packaging.requirements import Requirement

import hime_core as hime
from hime_core.engine.fast.engine import working_kernel
from hime_core.engine.forcing import finish_logits
from hime_core.methods.grounded import requirements as grounded
from hime_core.models import loading
from hime_core.models.hardware import lock_for


def test_a_trainers_checkpoint_folder_is_the_same_model(vlm, tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "checkpoint-500")
    torch.save({"python": range(3)}, folder / "rng_state.pth")  # more than tensors
    assert hime.load(folder).identity.fingerprint == vlm.identity.fingerprint


def test_a_checkpoint_that_needs_another_package_says_which(tiny_folder, tmp_path):
    config = (folder := shutil.copytree(tiny_folder, tmp_path / "awq")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "awq"}}))
    with pytest.raises(hime.HimeError, match=r"needs a package that is not installed: .*(awq|gptq)"):
        hime.load(folder)


def test_smolvlm2s_processor_has_what_it_needs():
    assert tf.utils.is_num2words_available()


def test_quantising_without_bitsandbytes_says_why(tiny_folder, monkeypatch):
    monkeypatch.setattr(loading, "find_spec", lambda name: None)
    with pytest.raises(hime.HimeError, match="Intel Macs"):
        hime.load(tiny_folder, quantize="nf4")


@pytest.mark.parametrize(
    ("system", "machine", "version", "python", "expected"),
    [
        ("linux", "x86_64", "#1 SMP", "3.12", {"spaces", "bitsandbytes"}),
        ("linux", "x86_64", "#1 SMP", "3.15", {"bitsandbytes"}),
        ("win32", "AMD64", "10.0.26100", "3.14", {"bitsandbytes"}),
        ("darwin", "arm64", "Darwin Kernel Version 24.1.0: Thu", "3.14", {"bitsandbytes"}),
        ("darwin", "arm64", "Darwin Kernel Version 22.6.0: Thu", "3.14", set()),
        ("darwin", "x86_64", "Darwin Kernel Version 24.1.0: Thu", "3.14", set()),
    ],
)
def test_each_platform_is_asked_only_for_what_it_can_install(system, machine, version, python, expected):
    platform = {
        "sys_platform": system,
        "platform_machine": machine,
        "platform_version": version,
        "python_version": python,
    }
    marked = [requirement for requirement in map(Requirement, requires("hime-studio")) if requirement.marker]
    assert {requirement.name for requirement in marked if requirement.marker.evaluate(platform)} == expected


@pytest.mark.parametrize("family", ["aya_vision", "paligemma", "idefics3"])
def test_logits_are_scaled_and_capped_as_the_family_does_it(family):
    text = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
    text |= {"vocab_size": 50, "num_key_value_heads": 2, "initializer_range": 1.0, "pad_token_id": 0}
    text |= {
        "aya_vision": {"model_type": "cohere2", "logit_scale": 0.25},
        "paligemma": {"model_type": "gemma2", "final_logit_softcapping": 0.1},
        "idefics3": {"model_type": "llama"},
    }[family]
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    model = tf.AutoModelForImageTextToText.from_config(
        tf.AutoConfig.for_model(family, text_config=text, vision_config=vision)
    )
    ids = torch.tensor([[3, 4, 5]])
    with torch.no_grad():
        hidden, expected = model.eval().base_model(input_ids=ids).last_hidden_state, model(input_ids=ids).logits
        raw = model.get_output_embeddings()(hidden)
    logits = finish_logits(model, raw.requires_grad_())
    (slopes,) = torch.autograd.grad(logits.sum(), raw)
    torch.testing.assert_close(logits, expected)
    plain = {"aya_vision": 0.25, "paligemma": 1 - (raw / 0.1).tanh() ** 2, "idefics3": 1}[family]
    torch.testing.assert_close(slopes, torch.ones_like(raw) * plain)


def test_a_fit_that_would_not_fit_in_memory_is_refused_before_it_starts(vlm, samples, tmp_path, monkeypatch):
    monkeypatch.setattr(grounded, "free_bytes", lambda device: 1000)
    monkeypatch.setattr(vlm, "answer", None)
    monkeypatch.delattr("hime_core.analysis.calibration.capture")
    for work in (lambda: hime.fit(vlm, samples), lambda: hime.calibrate(vlm, samples, tmp_path)):
        with pytest.raises(hime.HimeError, match=r"needs about .* --no-grounded"):
            work()


def test_capture_does_without_kernels_that_cannot_run(caplog):
    assert not working_kernel(torch.device("cpu"), torch.float32, 16)
    assert "without the Triton kernels" in caplog.text


def test_all_models_on_apples_gpu_share_one_lock():
    assert lock_for(torch.device("mps")) is lock_for(torch.device("mps"))
    assert lock_for(torch.device("cpu")) is not lock_for(torch.device("cpu"))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such a name")
def test_a_file_name_that_is_not_utf8_is_labelled_fitted_and_evaluated(
    cli, tiny, tiny_folder, detector_folder, held_out_file, tmp_path
):
    (photos := tmp_path / "photos").mkdir()
    shutil.copy(held_out_file.parent / "photo0.png", photos / os.fsdecode(b"caf\xe9.png"))
    (photos / os.fsdecode(b"d\xe9j\xe0.png")).write_text("not a picture")
    cli("label", photos, "--out", tmp_path / "labels.jsonl", "--detector", detector_folder)
    cli("fit", photos, "--out", tmp_path / "p", "--model", tiny_folder, "--detector", detector_folder, "--no-grounded")
    for _ in range(2):
        cli("evaluate", "chair", tmp_path / "labels.jsonl", "--out", tmp_path / "run", *tiny, "--max-new-tokens", 2)
    assert len(hime.Profile.load(tmp_path / "p").provenance.unreadable) == 1


@pytest.mark.parametrize("benchmark", ["chair", "pope", "questions"])
def test_photos_past_the_limit_need_not_exist(cli, tiny, tmp_path, benchmark):
    data = write_dataset(tmp_path, seed=8, count=3)
    if benchmark == "questions":
        lines = [{"question_id": n, "image": f"photo{n}.png", "text": "A dog?", "label": "no"} for n in range(3)]
        benchmark, data = "pope", write_lines(tmp_path / "pope.json", lines)
    (tmp_path / "photo2.png").unlink()
    run = ["evaluate", benchmark, data, "--out", tmp_path / "run", *tiny, "--max-new-tokens", 2, "--json"]
    assert "line 3: the photo photo2.png" in cli(*run, fails=True)
    assert json.loads(cli(*run, "--limit", 2))["photos"] == 2
