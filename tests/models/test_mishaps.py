"""Broken photos, no network, no room: each gets a line that says what to do, and costs no finished work."""

import errno
import json
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import huggingface_hub
import pytest
import torch
from huggingface_hub.errors import GatedRepoError, LocalEntryNotFoundError
from made_up import write_dataset
from safetensors.torch import load_file, save_file

import hime_core as hime
from hime_core.models import loading


def test_broken_photos_in_a_long_run_are_named_and_counted(cli, tiny, tiny_folder, detector_folder, tmp_path):
    (tmp_path / "photos").mkdir()
    data = write_dataset(tmp_path / "photos", seed=6, count=5)
    (data.parent / "photo1.png").write_bytes((data.parent / "photo1.png").read_bytes()[:200])
    (data.parent / "photo3.png").write_text("not a picture")
    scores = json.loads(cli("evaluate", "chair", data, "--out", tmp_path / "run", *tiny, "--json"))
    assert scores["photos"] == 3
    assert all(f"photo{n}.png" in " ".join(scores["arms"][0]["warnings"]) for n in (1, 3))
    models = ["--model", tiny_folder, "--detector", detector_folder]
    assert "from 3 photos. Photos left out: 2." in cli("fit", data.parent, "--out", tmp_path / "profile", *models)
    cli("label", data.parent, "--out", tmp_path / "labels.jsonl", "--detector", detector_folder)
    assert len(hime.read_dataset(tmp_path / "labels.jsonl")) == 3


@pytest.mark.parametrize(
    ("failure", "advice"),
    [
        (LocalEntryNotFoundError("offline"), "check the name and the network"),
        (GatedRepoError("", response=httpx.Response(403, request=httpx.Request("GET", "http://hub"))), "accept its"),
        (OSError(errno.ENOSPC, "No space left on device"), "The disk is full"),
    ],
)
def test_a_failed_download_says_what_to_do(cli, samples, monkeypatch, failure, advice):
    def download(*arguments, **options):
        raise failure

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert advice in cli("compare", samples[0].image, "--model", "someone/model", fails=True)


def test_a_model_too_large_is_refused_before_it_is_downloaded(monkeypatch, tiny_folder):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    monkeypatch.setattr(loading, "free_bytes", lambda device: 1000)
    for model in ("llava-hf/llava-1.5-7b-hf", tiny_folder):
        with pytest.raises(hime.HimeError, match=r"needs about .* try --quantize nf4"):
            hime.load(model)


def test_missing_or_non_finite_weights_are_refused(tiny_folder, samples, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    weights = load_file(tiny_folder / "model.safetensors")
    name = next(name for name in weights if name.endswith("layers.1.mlp.down_proj.weight"))
    save_file(weights | {name: weights[name] * torch.inf}, folder / "model.safetensors")
    with pytest.raises(hime.HimeError, match="not finite"):
        hime.fit(hime.load(folder), samples[:2])
    save_file({key: tensor for key, tensor in weights.items() if key != name}, folder / "model.safetensors")
    with pytest.raises(hime.HimeError, match="lacks 1 of its weights"):
        hime.load(folder)


def test_a_process_killed_while_writing_leaves_the_old_file_whole(tmp_path):
    (tmp_path / "profile").write_text("whole")
    script = """
import os, sys
from hime_core.common.files import staged
with staged(sys.argv[1]) as draft:
    draft.write_text("half")
    os._exit(9)
"""
    killed = subprocess.run([sys.executable, "-c", script, tmp_path / "profile"], cwd=Path(__file__).parents[2])
    assert (killed.returncode, (tmp_path / "profile").read_text()) == (9, "whole")
