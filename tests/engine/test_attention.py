"""The attention that a CPU uses in bf16, against torch's own."""

import pytest
import torch

import hime_core as hime
from hime_core.engine.fast import attention
from hime_core.engine.forcing import teacher_force


@pytest.mark.parametrize("seed", range(12))
def test_products_equal_sdpa_for_any_shape_mask_and_chunk(seed, monkeypatch):
    torch.manual_seed(seed)
    rows, groups, sharing, tokens = torch.randint(1, 4, (4,)).tolist()
    query, (key, value) = torch.randn(rows, groups * sharing, tokens, 8), torch.randn(2, rows, groups, 9, 8)
    allowed = (torch.rand(rows, 1, tokens, 9) < 0.5).index_fill(3, torch.tensor(4), True) if seed % 3 else None
    monkeypatch.setattr(attention, "_SCORES_AT_ONCE", 10 * seed)
    expected = torch.nn.functional.scaled_dot_product_attention(query, key, value, allowed, scale=1.0, enable_gqa=True)
    torch.testing.assert_close(attention.attend_by_products(query, key, value, allowed), expected)


@pytest.mark.parametrize("prompts", [["Say"], ["Say", "Say a lot more"]])
def test_in_bf16_a_model_is_as_near_to_fp32_by_products_as_by_sdpa(vlm, tiny_folder, samples, monkeypatch, prompts):
    def hidden(model):
        queries = [model.encode(samples[0].image, prompt) for prompt in prompts]
        with model.editing(), torch.no_grad():
            return teacher_force(model, queries, ["a dog"] * len(prompts)).hidden.float().cpu()

    errors = []
    for threshold in (torch.inf, 0):
        monkeypatch.setattr(attention, "_PRODUCTS_FROM", threshold)
        errors.append((hidden(hime.load(tiny_folder, device="cpu", dtype=torch.bfloat16)) - hidden(vlm)).norm())
    assert errors[0] != errors[1] < 2 * errors[0]
