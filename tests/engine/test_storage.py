"""A 16-bit checkpoint that computes in fp32 keeps its 16 bits, and must answer as if it had been converted."""

import pytest
import torch
from tiny_models import FAMILIES, save_tiny_model

import hime_core as hime
from hime_core.engine.fast import finishing
from hime_core.models.hardware import multiplies_halves
from hime_core.models.storage import MappedPages

pytestmark = pytest.mark.skipif(not multiplies_halves(torch.device("cpu")), reason="this processor has no such kernel")


@pytest.mark.parametrize(("family", "dtype"), [*((name, torch.bfloat16) for name in FAMILIES), ("llava", torch.half)])
def test_it_gives_the_plain_fp32_models_digest_captions_and_fit(family, dtype, samples, tmp_path, monkeypatch):
    folder, photos = save_tiny_model(family, tmp_path / "model", dtype=dtype), [s.image for s in samples[:3]]
    narrow = hime.load(folder, device="cpu")
    monkeypatch.setenv("HIME_FAST", "0")
    monkeypatch.setenv("HIME_CACHE", str(tmp_path / "cache"))
    plain = hime.load(folder, device="cpu")
    assert [model.layers[0].mlp.up_proj.weight.dtype for model in (narrow, plain)] == [dtype, torch.float32]
    assert narrow.digest == plain.digest
    methods = ["hime", "grounded"][: 1 + (family == "idefics3")]
    ours, theirs = (hime.fit(model, samples[:4], methods=methods) for model in (narrow, plain))
    for method in methods:
        values = [profile.subspace(profile.setting(method)).values for profile in (ours, theirs)]
        torch.testing.assert_close(*values, atol=1e-3, rtol=1e-2)
        options = {"edit": theirs.edit(method), "max_new_tokens": 12}
        assert narrow.caption(photos, **options) == plain.caption(photos, **options)


def test_releasing_pages_loses_no_change_to_the_weights(tmp_path, samples):
    model = hime.load(save_tiny_model("idefics3", tmp_path, dtype=torch.bfloat16), device="cpu")
    before, weight = model.caption(samples[0].image, max_new_tokens=8), model.layers[0].mlp.down_proj.weight
    changed = weight.neg_().clone()
    MappedPages().release(model.model.parameters())
    assert model.caption(samples[0].image, max_new_tokens=8) != before
    assert torch.equal(weight, changed)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_vl"])
def test_rows_that_finish_early_leave_the_batch_and_change_no_answer(family, samples, tmp_path, monkeypatch):
    model, copies = hime.load(save_tiny_model(family, tmp_path), device="cpu"), []
    model.model.generation_config.eos_token_id = list(range(10, 70))
    monkeypatch.setattr(
        finishing, "cache_of_rows", lambda *a, real=finishing.cache_of_rows: copies.append(a) or real(*a)
    )
    queries = [model.encode(sample.image, "Say " + "more " * n) for n, sample in enumerate(samples)]
    alone = [model.generate([query], [None], 30)[0] for query in queries]
    assert list(model.answer(queries, [None, None], 30)) == [alone, alone]
    assert len(copies) > 2


def test_an_int8_step_is_the_product_with_the_dequantised_weights(tiny_folder, vlm):
    small = hime.load(tiny_folder, quantize="int8", device="cpu")
    linear, full = (model.layers[1].mlp.up_proj.weight for model in (small, vlm))
    scales = full.abs().amax(1, keepdim=True) / 127
    for rows in (2, 100, 3):  # bitsandbytes takes the second, and then keeps its scales elsewhere
        x = torch.randn(rows, 1, full.shape[1], generator=torch.Generator().manual_seed(rows))
        with small.editing():
            ours = small.layers[1].mlp.up_proj(x)
        torch.testing.assert_close(ours, x @ (linear.data * scales).T, atol=0.1 if rows > 32 else 0.02, rtol=0.01)
