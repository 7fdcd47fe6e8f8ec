"""mPLUG-Owl2: CLIP's vision tower, an abstractor, and a Llama with separate keys, values and norms for the image."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from transformers import CLIPVisionConfig, CLIPVisionModel

from hime_core.models.checkpoint import Checkpoint, Weights
from hime_core.models.ports.llama import IMAGE, Port, SeeingLlama, renamed

_TOWER_FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads image_size patch_size".split()
_NAMES = {
    r"embeddings\.cls_token": "embeddings.class_embedding",
    r"embeddings\.patch_embed\.": "embeddings.patch_embedding.",
    r"embeddings\.position_embedding": r"\g<0>.weight",
    r"embeddings\.pre_layernorm": "pre_layrnorm",
    r"(vision_model.*)input_layernorm": r"\1layer_norm1",
    r"(vision_model.*)post_attention_layernorm": r"\1layer_norm2",
    r"self_attn\.dense": "self_attn.out_proj",
    r"visual_abstractor\.encoder": "visual_abstractor",
    r"crossattention\.(attention\.|output\.(mlp\.)?)?": "",
}


class _Multiway(nn.Module):
    """One module for text tokens and a copy of it for image tokens."""

    def __init__(self, module: nn.Module, image_mask: Callable[[], torch.Tensor | None]) -> None:
        super().__init__()
        self.multiway, self._image_mask = nn.ModuleList([module, copy.deepcopy(module)]), image_mask

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        output = self.multiway[0](hidden)
        if (mask := self._image_mask()) is None:
            return output
        return output.index_put((mask,), self.multiway[1](hidden[mask]))


def _waves(positions: torch.Tensor, width: int) -> torch.Tensor:
    angles = positions[:, None] * 10000 ** (-torch.arange(width // 2) / (width // 2))
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def _grid_waves(side: int, width: int) -> torch.Tensor:
    """Zeros for the class token, then each patch's column and row."""
    index = torch.arange(side * side)
    patches = torch.cat([_waves(index % side, width // 2), _waves(index // side, width // 2)], dim=1)
    return functional.pad(patches, (0, 0, 1, 0))


class _AbstractorLayer(nn.Module):
    """The queries attend to themselves and the patches, then pass a gated MLP."""

    def __init__(self, config: dict[str, Any], patches: int) -> None:
        super().__init__()
        width, inner, self._heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
        self.norm1, self.normk, self.norm2 = (nn.LayerNorm(width) for _ in range(3))
        self.query, self.key, self.value, self.out_proj = (nn.Linear(width, width) for _ in range(4))
        self.w1, self.w3, self.w2 = nn.Linear(width, inner), nn.Linear(width, inner), nn.Linear(inner, width)
        self.ffn_ln = nn.LayerNorm(inner, eps=config["layer_norm_eps"])
        self.q_pos_embed = nn.Parameter(torch.empty(config["num_learnable_queries"], width))
        self.k_pos_embed = nn.Parameter(torch.empty(patches + 1, width))

    def forward(self, queries: torch.Tensor, patches: torch.Tensor) -> torch.Tensor:
        queries = self.norm1(queries)  # upstream's residual starts after this norm
        both = torch.cat([queries, self.normk(patches)], dim=1)
        positions = torch.cat([self.q_pos_embed, self.k_pos_embed])
        parts = self.query(queries + self.q_pos_embed), self.key(both + positions), self.value(both)
        q, k, v = (part.unflatten(-1, (self._heads, -1)).transpose(1, 2) for part in parts)
        queries = queries + self.out_proj(functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        normed = self.norm2(queries)
        return queries + self.w2(self.ffn_ln(functional.silu(self.w1(normed)) * self.w3(normed)))


class _Abstractor(nn.Module):
    def __init__(self, config: dict[str, Any], patches: int, out_width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(_AbstractorLayer(config, patches) for _ in range(config["num_hidden_layers"]))
        self.query_embeds = nn.Parameter(torch.empty(1, config["num_learnable_queries"], config["hidden_size"]))
        self.visual_fc = nn.Linear(config["hidden_size"], out_width)
        self.vit_eos = nn.Parameter(torch.empty(1, 1, out_width))

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        queries = self.query_embeds.expand(len(patches), -1, -1)
        for layer in self.layers:
            queries = layer(queries, patches)
        return torch.cat([self.visual_fc(queries), self.vit_eos.expand(len(patches), -1, -1)], dim=1)


class _Body(SeeingLlama):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        tower = config.visual_config["visual_model"]
        fields = {name: tower[name] for name in (*_TOWER_FIELDS, "hidden_act", "layer_norm_eps")}
        self.vision_model = CLIPVisionModel._from_config(CLIPVisionConfig(**fields))
        patches = (tower["image_size"] // tower["patch_size"]) ** 2
        self.visual_abstractor = _Abstractor(config.visual_config["visual_abstractor"], patches, config.hidden_size)
        for layer in self.layers:
            for name in ("input_layernorm", "post_attention_layernorm", "self_attn.k_proj", "self_attn.v_proj"):
                layer.set_submodule(name, _Multiway(layer.get_submodule(name), self._image_mask))

    def _image_mask(self) -> torch.Tensor | None:
        return self.image_mask

    def see(self, pixel_values: torch.Tensor) -> torch.Tensor:
        tower = self.vision_model
        return self.visual_abstractor(tower.post_layernorm(tower(pixel_values).last_hidden_state))


class MplugOwl2(Port):
    family = "mplug_owl2"
    body = _Body
    template = f"USER: {IMAGE}{{prompt}} ASSISTANT:"

    @staticmethod
    def recognises(checkpoint: Checkpoint) -> bool:
        return checkpoint.config.get("model_type") == "mplug_owl2"

    @staticmethod
    def translate(checkpoint: Checkpoint) -> tuple[dict[str, Any], Weights]:
        tower, abstractor = (checkpoint.config["visual_config"][f"visual_{part}"] for part in ("model", "abstractor"))
        weights = renamed(checkpoint.weights(), _NAMES)
        for name in [name for name in weights if ".query_key_value." in name]:
            by_head = weights.pop(name).unflatten(0, (tower["num_attention_heads"], 3, -1))
            for part, rows in zip("qkv", by_head.unbind(1), strict=True):
                weights[name.replace("query_key_value", f"{part}_proj")] = rows.flatten(0, 1)
        for name, dimensions in (("class_embedding", (0, 1)), ("position_embedding.weight", 0)):
            key = f"model.vision_model.embeddings.{name}"
            weights[key] = weights[key].squeeze(dimensions)
        queries, width = abstractor["num_learnable_queries"], abstractor["hidden_size"]
        for index in range(abstractor["num_hidden_layers"]):  # fixed, so a checkpoint may leave them out
            layer = f"model.visual_abstractor.layers.{index}"
            weights.setdefault(f"{layer}.q_pos_embed", _waves(torch.arange(queries), width))
            weights.setdefault(f"{layer}.k_pos_embed", _grid_waves(tower["image_size"] // tower["patch_size"], width))
        return {"image_size": tower["image_size"], "image_tokens": queries + 1}, weights
