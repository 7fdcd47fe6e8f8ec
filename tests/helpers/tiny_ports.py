"""Tiny MiniGPT-4 and mPLUG-Owl2 with random weights, in the files and under the names of their releases."""

import json

import torch
import transformers as tf
from tiny_models import VOCABULARY_TEXT, WIDTH, text_config
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers


def _tokenizer():
    """Like Llama's, it puts a space before whatever it is given."""
    core = Tokenizer(models.BPE(unk_token="<unk>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    alphabet = [chr(code) for code in range(33, 127)]
    special = ["<unk>", "<s>", "</s>"]
    trainer = trainers.BpeTrainer(
        vocab_size=600, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    core.train_from_iterator([VOCABULARY_TEXT + " A"], trainer)
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>", bos_token="<s>", eos_token="</s>")


def _layers(prefix, **shapes):
    """A weight and a bias for each linear layer or norm; `__` in a name stands for a dot."""
    weights = {}
    for name, shape in shapes.items():
        name = prefix + name.replace("__", ".")
        weights[f"{name}.weight"] = 0.2 * torch.randn(shape) + (len(shape) == 1)
        weights[f"{name}.bias"] = 0.2 * torch.randn(shape[0])
    return weights


def _minigpt4(llama, folder):
    llama.save_pretrained(folder)
    width = 176
    tower = {"cls_token": torch.randn(1, 1, width), "pos_embed": torch.randn(1, 17, width)}
    tower |= _layers("", patch_embed__proj=(width, 3, 14, 14), norm=(width,))
    for block in range(2):
        prefix = f"blocks.{block}."
        tower |= _layers(prefix, norm1=(width,), norm2=(width,), attn__proj=(width, width))
        tower |= _layers(prefix, mlp__fc1=(32, width), mlp__fc2=(width, 32))
        tower |= {f"{prefix}attn.{part}_bias": torch.randn(width) for part in "qv"}
        tower[f"{prefix}attn.qkv.weight"] = 0.1 * torch.randn(3 * width, width)
    torch.save(tower, folder / "eva_vit_g.pth")
    own = {name: 0.05 * tensor for name, tensor in _layers("", llama_proj=(WIDTH, 4 * width)).items()}
    torch.save({"model": own, "epoch": 4}, folder / "pretrained_minigpt4_llama2_7b.pth")


def _mplug_owl2(llama, folder):
    weights = {}
    for name, tensor in llama.state_dict().items():
        if name.endswith(("k_proj.weight", "v_proj.weight", "layernorm.weight")):
            for way in (0, 1):
                weights[name.replace("weight", f"multiway.{way}.weight")] = tensor + 0.1 * torch.randn_like(tensor)
        else:
            weights[name] = tensor
    norm, square, tower, abstractor = (16,), (16, 16), "model.vision_model.", "model.visual_abstractor."
    loose = {
        f"{tower}embeddings.cls_token": (1, 1, 16),
        f"{tower}embeddings.position_embedding": (1, 17, 16),
        f"{tower}embeddings.patch_embed.weight": (16, 3, 8, 8),
        f"{abstractor}query_embeds": (1, 4, 16),
        f"{abstractor}vit_eos": (1, 1, WIDTH),
    }
    weights |= {name: 0.3 * torch.randn(shape) for name, shape in loose.items()}
    weights |= _layers(tower, embeddings__pre_layernorm=norm, post_layernorm=norm)
    weights |= _layers(abstractor, visual_fc=(WIDTH, 16))
    for layer in range(2):
        block, cross = f"{tower}encoder.layers.{layer}.", f"{abstractor}encoder.layers.{layer}.crossattention."
        weights |= _layers(block, self_attn__query_key_value=(48, 16), self_attn__dense=square)
        weights |= _layers(block, mlp__fc1=(32, 16), mlp__fc2=(16, 32))
        weights |= _layers(block, input_layernorm=norm, post_attention_layernorm=norm)
        weights |= _layers(cross, norm1=norm, normk=norm, output__norm2=norm, output__out_proj=square)
        weights |= _layers(f"{cross}attention.", query=square, key=square, value=square)
        weights |= _layers(f"{cross}output.mlp.", w1=(32, 16), w2=(16, 32), w3=(32, 16), ffn_ln=(32,))
    torch.save(weights, folder / "pytorch_model.bin")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes["layer_norm_eps"] = 1e-6
    visual = {
        "visual_model": {**sizes, "image_size": 32, "patch_size": 8, "hidden_act": "quick_gelu"},
        "visual_abstractor": {**sizes, "num_learnable_queries": 4, "encoder_hidden_size": 16, "grid_size": 4},
    }
    config = llama.config.to_diff_dict() | {"model_type": "mplug_owl2", "visual_config": visual}
    (folder / "config.json").write_text(json.dumps(config))


PORTS = {"minigpt4": _minigpt4, "mplug_owl2": _mplug_owl2}


def save_tiny_port(family, folder):
    tokenizer = _tokenizer()
    torch.manual_seed(0)
    PORTS[family](tf.LlamaForCausalLM(tf.LlamaConfig(**text_config(tokenizer, num_key_value_heads=4))), folder)
    tokenizer.save_pretrained(folder)
    return folder
