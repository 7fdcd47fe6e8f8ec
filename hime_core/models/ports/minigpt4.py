"""MiniGPT-4 on LLaMA-2: an EVA vision tower, a linear layer over every four patches, and a stock Llama.

Its folder holds Llama-2-chat's files, `eva_vit_g.pth`, and MiniGPT-4's own `.pth` file.
"""

import math
from typing import Any

import torch
from transformers import Blip2VisionConfig, Blip2VisionModel

from hime_core.common.errors import HimeError
from hime_core.models.checkpoint import Checkpoint, Weights, read_weights
from hime_core.models.ports.llama import IMAGE, Port, SeeingLlama, renamed

_TOWER = "eva_vit_g.pth"
_HEAD_SIZE = 88
_JOINED_PATCHES = 4
_NAMES = {
    r"^cls_token": "embeddings.class_embedding",
    r"^pos_embed": "embeddings.position_embedding",
    r"^patch_embed\.proj": "embeddings.patch_embedding",
    r"^blocks": "encoder.layers",
    r"\.norm(\d)": r".layer_norm\1",
    r"\.attn\.qkv": ".self_attn.qkv",
    r"\.attn\.proj": ".self_attn.projection",
    r"^ln_vision": "post_layernorm",
    r"^(embeddings|encoder|post_layernorm)": r"model.vision_model.\1",
    r"^llama_proj": "model.projection",
}


class _Body(SeeingLlama):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.vision_model = Blip2VisionModel._from_config(Blip2VisionConfig(**config.tower))
        self.vision_model.post_layernorm.eps = 1e-5  # MiniGPT-4's own norm, with torch's default
        self.projection = torch.nn.Linear(_JOINED_PATCHES * config.tower["hidden_size"], config.hidden_size)

    def see(self, pixel_values: torch.Tensor) -> torch.Tensor:
        patches = self.vision_model(pixel_values).last_hidden_state[:, 1:]
        return self.projection(patches.reshape(len(patches), self.config.image_tokens, -1))


class MiniGpt4(Port):
    family = "minigpt4"
    body = _Body
    template = (
        "Give the following image: <Img>ImageContent</Img>. You will be able to see the image once I provide it to "
        f"you. Please answer my questions.<s>[INST] <Img>{IMAGE}</Img> {{prompt}} [/INST] "
    )

    @staticmethod
    def recognises(checkpoint: Checkpoint) -> bool:
        return checkpoint.config.get("model_type") == "llama" and bool(checkpoint.companions)

    @staticmethod
    def translate(checkpoint: Checkpoint) -> tuple[dict[str, Any], Weights]:
        files = {path.name: path for path in checkpoint.companions}
        if _TOWER not in files or len(files) != 2:
            raise HimeError(f"MiniGPT-4 needs {_TOWER} and one more .pth file, its own; found {', '.join(files)}.")
        tower = read_weights(files.pop(_TOWER))
        own = read_weights(*files.values())
        width, _, patch, _ = tower["patch_embed.proj.weight"].shape
        if own["llama_proj.weight"].shape[1] != _JOINED_PATCHES * width:
            raise HimeError(f"{next(iter(files))} is not MiniGPT-4's LLaMA-2 version, the one without a Q-Former.")
        depth = min(39, sum(name.endswith(".attn.q_bias") for name in tower))  # the file's 40th block is not used
        for block in range(depth):
            q, v = (tower.pop(f"blocks.{block}.attn.{part}_bias") for part in "qv")
            tower[f"blocks.{block}.attn.qkv.bias"] = torch.cat([q, torch.zeros_like(v), v])
        # The final norm keeps its initial values unless MiniGPT-4's file has it.
        tower |= {"ln_vision.weight": torch.ones(width), "ln_vision.bias": torch.zeros(width)} | own
        patches = tower["pos_embed"].shape[1] - 1
        size = patch * math.isqrt(patches)
        config = {
            "hidden_size": width,
            "intermediate_size": len(tower["blocks.0.mlp.fc1.weight"]),
            "num_hidden_layers": depth,
            "num_attention_heads": width // _HEAD_SIZE,
            "image_size": size,
            "patch_size": patch,
            "layer_norm_eps": 1e-6,
        }
        extra = {"tower": config, "image_size": size, "image_tokens": patches // _JOINED_PATCHES}
        return extra, checkpoint.weights() | renamed(tower, _NAMES)
