"""How far each way of holding the weights is from plain fp32, and what a caption takes under it."""

from pathlib import Path

import torch
import typer

import hime_core as hime
from benchmarks.plain_route import load_plain
from benchmarks.speed import timed
from hime_core.common import defaults
from hime_core.engine.values import Generation


def forced(vlm: hime.VLM, photo: Path, caption: Generation) -> torch.Tensor:
    """The log-probabilities at each step of decoding, when the model is made to write `caption`."""
    steps: list[torch.Tensor] = []

    def follow(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        steps.append(scores[0].log_softmax(-1))
        only = torch.full_like(scores, -torch.inf)
        only[:, caption.tokens[len(steps) - 1]] = 0
        return only

    vlm.generate([vlm.encode(photo)], [None], len(caption.tokens), adjust=follow)
    return torch.stack(steps).cpu()


def main(data: Path, model: str = defaults.MODEL, photos: int = 4, tokens: int = defaults.NEW_TOKENS) -> None:
    paths = [sample.image for sample in hime.read_dataset(data, limit=photos)]
    plain = load_plain(model, torch.float32)
    captions = plain.generate([plain.encode(path) for path in paths], [None], tokens)
    truth = torch.cat([forced(plain, *pair) for pair in zip(paths, captions, strict=True)])
    print("| weights | KL a token | same best token | seconds a photo |\n|---|---|---|---|")
    for quantize in (None, "int8", "nf4"):
        vlm = hime.load(model, quantize=quantize)
        vlm.caption(paths[0], max_new_tokens=2)  # a model's first call is slower
        vlm.encoder.forget()
        seconds, rows = timed(lambda vlm: [forced(vlm, *pair) for pair in zip(paths, captions, strict=True)], vlm)
        own = torch.cat(rows)
        kl = (truth.exp() * (truth - own)).nansum(1).mean()
        same = (truth.argmax(1) == own.argmax(1)).float().mean()
        print(f"| {vlm.precision} | {kl:.1e} | {same:.1%} | {seconds / len(paths):.1f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
