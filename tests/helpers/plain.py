"""The paper written out plainly in float64, on transformers alone.

It shares no code with hime_core, but for the classes of the two models that transformers lacks.
"""

import copy

import numpy as np
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

from hime_core.models.checkpoint import find_checkpoint
from hime_core.models.ports import find_port

PROMPT = "Please describe this image in detail."


class Plain:
    def __init__(self, folder, image_settings):
        options, checkpoint = {"dtype": torch.float64, "attn_implementation": "eager"}, find_checkpoint(folder)
        self.port, self.image_settings = find_port(checkpoint), image_settings
        if self.port:
            self.model, self.processor = self.port.open(checkpoint, **options)
        else:
            self.model = AutoModelForImageTextToText.from_pretrained(folder, **options)
            self.processor = AutoProcessor.from_pretrained(folder)

    def inputs(self, photo, caption="", prompt=PROMPT):
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
        text = self.processor.apply_chat_template([message], add_generation_prompt=True)
        text += f" {caption}" if caption and not self.port else ""
        images = [[Image.open(photo).convert("RGB")]]
        inputs = self.processor(text=[text], images=images, return_tensors="pt", **self.image_settings)
        if caption and self.port:  # they were trained on answers that are tokenised apart
            answer = self.processor.tokenizer(caption, add_special_tokens=False, return_tensors="pt")
            inputs.update({key: torch.cat([inputs[key], answer[key]], 1) for key in ("input_ids", "attention_mask")})
        return inputs.to(torch.float64)

    @torch.no_grad()
    def run(self, photo, caption):
        """Head-averaged attention (layers, J, J) and block outputs (layers, J, D)."""
        states = []
        layers = self.model.get_decoder().layers
        hooks = [layer.register_forward_hook(lambda m, a, out: states.append(out[0].clone())) for layer in layers]
        output = self.model(**self.inputs(photo, caption), output_attentions=True)
        for hook in hooks:
            hook.remove()
        return np.stack([a[0].mean(0).numpy() for a in output.attentions]), torch.stack(states).numpy()

    def algorithm_1(self, samples):
        """HIS by layer, and the (layers, pairs, D) difference matrix under each pooling."""
        histograms, features = [], []
        for side in ("truthful", "hallucinated"):
            runs = [self.run(sample.image, getattr(sample, side)) for sample in samples]
            counts = sum(np.stack([np.histogram(a, bins=100, range=(0, 1))[0] for a in maps]) for maps, _ in runs) + 1
            histograms.append(counts / counts.sum(1, keepdims=True))
            features.append(
                {
                    "hime": np.stack([np.einsum("lj,ljd->ld", a.mean(1), e) for a, e in runs], 1),
                    "nullu": np.stack([e.mean(1) for _, e in runs], 1),
                    "without-sink": np.stack(
                        [
                            np.einsum("lj,ljd->ld", a.mean(1)[:, 1:], e[:, 1:]) / a.mean(1)[:, 1:].sum(1, keepdims=True)
                            for a, e in runs
                        ],
                        1,
                    ),
                }
            )
        p, q = histograms
        return (p * np.log(p / q)).sum(1), {name: features[0][name] - features[1][name] for name in features[0]}

    def edited(self, edit):
        """A copy with `W @ N` or `N @ W` for each of an edit's maps, where N is dense."""
        other = copy.copy(self)
        other.model = copy.deepcopy(self.model)
        for (index, matrix), (*tensors, side) in edit.factors.items():
            layer = other.model.get_decoder().layers[index]
            weight = getattr(layer.self_attn if matrix in ("q_proj", "o_proj") else layer.mlp, matrix).weight
            identity = torch.eye(weight.shape[side == "input"], dtype=torch.float64)
            if len(tensors) == 2:
                n = identity - tensors[1].double().T @ tensors[0].double()
            else:  # a gain for each group of channels
                n = torch.kron(tensors[0].double().diag(), torch.eye(len(identity) // len(tensors[0])).double())
            weight.data = weight.data @ n if side == "input" else n @ weight.data
        return other

    def caption(self, photo, max_new_tokens, num_beams=1):
        inputs = self.inputs(photo)
        ids = self.model.generate(**inputs, max_new_tokens=max_new_tokens, num_beams=num_beams, do_sample=False)
        new = ids[0, inputs["input_ids"].shape[1] :]
        return self.processor.tokenizer.decode(new, skip_special_tokens=True).strip()
