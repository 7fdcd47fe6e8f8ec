from functools import cache
from types import SimpleNamespace

import pytest
import torch
import transformers as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from hime_core.engine.forcing import Prefix
from hime_core.engine.token_tree import trees

DECODERS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 8},
}
rows = st.lists(st.lists(st.integers(3, 5), min_size=1, max_size=5).map(tuple), min_size=1, max_size=5)


@cache
def decoder(kind, attention):
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": 10}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5}
    torch.manual_seed(0)
    config = tf.AutoConfig.for_model(kind, **sizes, **heads, **DECODERS[kind])
    return tf.AutoModel.from_config(config, attn_implementation=attention).eval().requires_grad_(False)


@pytest.mark.parametrize("kind, attention", [*((kind, "sdpa") for kind in DECODERS), ("llama", "eager")])
@settings(derandomize=True, deadline=None, max_examples=15)
@given(rows)
def test_a_tree_gives_each_row_the_state_that_it_has_alone(kind, attention, rows):
    model, start = decoder(kind, attention), [6, 7, 8]
    prefix = Prefix(model(torch.tensor([start]), use_cache=True).cache, torch.ones(1, 3).bool(), torch.tensor([[2]]))
    found = {}
    for tree in trees(rows, prefix):
        found |= zip(tree.places, tree.run(SimpleNamespace(model=model, device=model.device), prefix), strict=True)
    for row in rows:
        alone = model(torch.tensor([[*start, *row]])).last_hidden_state[0, -1]
        torch.testing.assert_close(found[row], alone, atol=1e-4, rtol=1e-4)
