"""A Llama layer's decoding step in a third of the operations, since on a CPU each costs as much as a small product."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.linalg import vector_norm
from transformers.models.llama import modeling_llama as llama

from hime_core.engine.fast.attention import GROUPED, grouped_attention
from hime_core.engine.fast.drafting import LONGEST_GUESS
from hime_core.engine.fast.overriding import overridden

_PARTS = {
    "self_attn": llama.LlamaAttention,
    "mlp": llama.LlamaMLP,
    "input_layernorm": llama.LlamaRMSNorm,
    "post_attention_layernorm": llama.LlamaRMSNorm,
}


@contextmanager
def lean_steps(decoder: Any) -> Iterator[None]:
    """Enter this once the edits are applied. Hooks on a layer and on its linear maps go on working."""
    rotation = _Rotation()
    with ExitStack() as undo:
        if decoder.config._attn_implementation == GROUPED:
            for layer in filter(_is_plain_llama, decoder.layers):
                undo.enter_context(overridden(layer, _Step(layer, rotation)))
        yield


def _is_plain_llama(layer: Any) -> bool:
    return (
        type(layer) is llama.LlamaDecoderLayer
        and all(type(getattr(layer, name)) is kind for name, kind in _PARTS.items())
        and not any(_is_hooked(part) or "forward" in vars(part) for part in layer.children())
    )


def _is_hooked(module: Any) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


class _Rotation:
    """A step's rotary embedding as matrices (rows * tokens, head size, head size), which all layers share."""

    _cos: torch.Tensor | None = None

    def of(self, cos: torch.Tensor, sin: torch.Tensor, rows: int) -> torch.Tensor:
        if cos is not self._cos:
            identity = torch.eye(cos.shape[-1], dtype=cos.dtype)
            rotated, _ = llama.apply_rotary_pos_emb(identity, identity[:1], cos, sin, unsqueeze_dim=2)
            self._cos, self._matrices = cos, rotated.expand(rows, -1, -1, -1).flatten(0, 1)
        return self._matrices


def _lean_norm(norm: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """RMSNorm in four operations, where torch's own takes seven."""
    root = len(norm.weight) ** 0.5
    weight, floor = root * norm.weight.float(), root * torch.tensor(norm.variance_epsilon).sqrt()
    return lambda x: (x * weight).div_(vector_norm(x, 2, -1, True, dtype=torch.float32).hypot_(floor)).to(x.dtype)


class _Step:
    def __init__(self, layer: Any, rotation: _Rotation) -> None:
        self._usual, self._rotation, self._attention = layer.forward, rotation, layer.self_attn
        linears = [getattr(layer.self_attn, f"{name}_proj") for name in "qkvo"]
        linears += [getattr(layer.mlp, f"{name}_proj") for name in ("gate", "up", "down")]
        self._maps = [module if _is_hooked(module) else module.forward for module in linears]
        self._activation = layer.mlp.act_fn.forward
        self._norms = [_lean_norm(norm) for norm in (layer.input_layernorm, layer.post_attention_layernorm)]

    def __call__(self, hidden: torch.Tensor, **given: Any) -> torch.Tensor:
        (rows, tokens, _), attention = hidden.shape, self._attention
        if tokens > 1 + LONGEST_GUESS or given["cache"] is None:
            return self._usual(hidden, **given)
        (q, k, v, o, gate, up, down), size = self._maps, attention.head_dim
        cos, sin = given["position_embeddings"]
        turn = self._rotation.of(cos, sin, rows)
        x = self._norms[0](hidden)
        query, key = (torch.bmm(project(x).view(rows * tokens, -1, size), turn) for project in (q, k))
        query, key, value = (part.view(rows, tokens, -1, size).transpose(1, 2) for part in (query, key, v(x)))
        keys, values = given["cache"].layers[attention.layer_idx].update(key, value)
        seen, _ = grouped_attention(attention, query, keys, values, given["attention_mask"], attention.scaling)
        hidden = o(seen.view(rows, tokens, -1)).add_(hidden)
        x = self._norms[1](hidden)
        return down(self._activation(gate(x)).mul_(up(x))).add_(hidden)
