import pytest
import torch
from safetensors.torch import load_file

import hime_core as hime
from hime_core.editing import export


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
    vlm, profile, tiny_folder, samples, tmp_path, quantize
):
    small = hime.load(tiny_folder, quantize=quantize)
    assert not small.layers[0].mlp.down_proj.weight.is_floating_point()
    edit = hime.fit(small, samples[:2]).edit("random", k=24, layers=range(3), weighting="uniform")
    photo = samples[0].image
    assert small.caption(photo, edit=edit, max_new_tokens=8) != small.caption(photo, max_new_tokens=8)
    adapters = [hime.export(model, profile.edit(), tmp_path / name) for name, model in [("a", small), ("b", vlm)]]
    torch.testing.assert_close(*(load_file(folder / "adapter_model.safetensors") for folder in adapters))
    assert profile.edit().setting.label in (adapters[0] / "README.md").read_text(encoding="utf-8")
