"""Fitting `grounded`: the model captions photos, checks its own nouns, and the gradients of the counts are summed."""

from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from hime_core.analysis import soft_counts
from hime_core.analysis.calibration import Calibration
from hime_core.analysis.soft_counts import SoftCounts
from hime_core.common import distributed
from hime_core.common.errors import HimeError
from hime_core.common.files import staged
from hime_core.common.keys import work_key
from hime_core.common.progress import Bar, portion, slices
from hime_core.data.datasets import Sample
from hime_core.editing.edit import Edit, HeadGains
from hime_core.engine.values import Generation, PhotoPrompt
from hime_core.methods.base import Method
from hime_core.methods.grounded import statistics
from hime_core.methods.grounded.gradients import LONG_TOKENS, TracedReply, gain_shape, working_bytes
from hime_core.methods.grounded.statistics import Statistics

MOST_PHOTOS, PHOTOS_A_ROUND = 1024, 128
TOKENS = {"long": LONG_TOKENS, "short": 64}
# Photos take these in turn. None is the profile's own prompt.
PROMPTS = {
    "long": [None, None, "Write a detailed description of the scene."],
    "short": [
        "What is in this picture?",
        "Describe the photo briefly.",
        None,
        "Give a short description of the scene and the things in it.",
    ],
}
# Each count costs a backward pass. The listed objects are few, and need every photo. Photos take the rest in turn.
_OTHERS = ["false_other", "true_other"]
TURNS = {
    "long": [_OTHERS, ["repeated", "vague"], _OTHERS, ["sampled", "entropy"], ["sampled", "vague"]],
    "short": [["sampled", "ending"], _OTHERS, ["ending"], ["ending", "repeated"], ["sampled"]],
}
CONSTANTS = soft_counts.CONSTANTS | {
    "photos": [MOST_PHOTOS, PHOTOS_A_ROUND],
    "tokens": TOKENS,
    "prompts": PROMPTS,
    "turns": TURNS,
    "kl": statistics.KL,
    "damping": [statistics.DAMPING, statistics.OWN_DAMPING],
    "margins": statistics.MARGINS,
}
_PHOTOS_A_SAVE = 4
_CAPTIONING_SHARE = {"long": 0.25, "short": 0.08}  # of the time

type Replies = dict[str, tuple[PhotoPrompt, Generation]]  # about one photo, by length


def fit_gains(method: Method, calibration: Calibration) -> HeadGains:
    """Rounds take turns under the original and under the edit so far, so the sums hold the slope at both ends."""
    vlm, samples = calibration.vlm, list({s.image: s for s in calibration.samples}.values())[:MOST_PHOTOS]
    asked = {
        length: [
            PhotoPrompt(sample.image, prompt or calibration.prompt, not sample.private)
            for sample, prompt in zip(samples, islice(cycle(prompts), len(samples)), strict=True)
        ]
        for length, prompts in PROMPTS.items()
    }
    progress = _Progress(calibration)
    pairs_of_rounds, setting = -(-len(samples) // (2 * PHOTOS_A_ROUND)), method.default(vlm.identity)
    description = f"Fitting {method.name} in about {sum(working_bytes(vlm)) / 1e9:.1f} GB beside the model"
    with Bar(total=len(samples), initial=progress.done, desc=description, smoothing=0) as bar:
        for number, photos in enumerate(slices(range(len(samples)), -(-len(samples) // (2 * pairs_of_rounds)))):
            if progress.done > photos[-1]:
                continue
            if progress.done == photos[0]:
                progress.start_round(edited=number % 2 == 1)
            factors = method.factors(setting, progress.interim, calibration.his)
            edit = Edit(method.label(setting), setting, vlm.identity, factors)
            captions = {}
            for length, tokens in TOKENS.items():
                with portion(_CAPTIONING_SHARE[length] * len(photos) / len(samples)):
                    captions[length] = calibration.answers([asked[length][p] for p in photos], tokens, edit)
            written = [caption for own in captions.values() for caption in own]
            counts = SoftCounts(vlm, calibration.checker, written, calibration.vocabulary.categories)
            for part in slices(photos[progress.done - photos[0] :], _PHOTOS_A_SAVE * distributed.world_size()):
                new = Statistics(gain_shape(vlm))
                for photo in distributed.shard(part):
                    replies = {n: (asked[n][photo], captions[n][photo - photos[0]]) for n in TOKENS}
                    with portion((1 - sum(_CAPTIONING_SHARE.values())) / len(samples)):
                        _learn(calibration, counts, replies, edit, photo, samples[photo], new)
                progress.add(new, len(part))
                bar.update(len(part))
    return progress.statistics.solve()


def _learn(
    calibration: Calibration,
    counts: SoftCounts,
    replies: Replies,
    edit: Edit,
    number: int,
    sample: Sample,
    sums: Statistics,
) -> None:
    """Add what the photo of this number teaches to `sums`."""
    vlm, known = calibration.vlm, dict[str, float]()
    for length, (asked, caption) in replies.items():
        traced = TracedReply(vlm, vlm.encode_all([asked])[0], caption.tokens, edit)
        judged, log_probs = counts.judge(sample, caption, traced.log_probs, known), traced.log_probs
        with torch.enable_grad():
            for name in ("false_listed", "true_listed", *TURNS[length][number % len(TURNS[length])]):
                if name == "sampled":
                    sampled = _sampled(log_probs, calibration.seed * MOST_PHOTOS + number)
                    sums.add_sampled(traced.gradient(sampled), traced.prompt_tokens)
                elif (count := getattr(counts, name)(judged, log_probs)) > 0:
                    sums.add_count(length, name, count.item(), traced.gradient(count).sum(0))
        del traced, log_probs  # or its activations would stay in memory during the next pass


def _sampled(log_probs: torch.Tensor, seed: int) -> torch.Tensor:
    """The summed log-probability of one token drawn at each place."""
    cumulative = log_probs.detach().exp().cumsum(1)
    draws = torch.rand(len(log_probs), 1, generator=torch.Generator().manual_seed(seed % 2**63)).to(cumulative)
    return log_probs.gather(1, torch.searchsorted(cumulative, draws * cumulative[:, -1:])).sum()


class _Progress:
    """How far a fit has come. With a work folder it is saved as it grows, and read back."""

    def __init__(self, calibration: Calibration) -> None:
        self._shape = gain_shape(calibration.vlm)
        self.statistics, self.done, self._changes = Statistics(self._shape), 0, torch.zeros(self._shape)
        self._path: Path | None = None
        if calibration.work:
            key = work_key(calibration=calibration, constants=CONSTANTS)
            self._path = path = calibration.work / f"gains-{key}.safetensors"
            if saved := distributed.on_main(lambda: load_file(path) if path.exists() else {}):
                self.done, self._changes = int(saved.pop("done")), saved.pop("changes").clone()
                self.statistics.sums = {name: total.clone() for name, total in saved.items()}

    @property
    def interim(self) -> HeadGains:
        """The gains under which this round's captions are written and read."""
        return HeadGains(self._changes, self._changes.norm(dim=1))

    def start_round(self, edited: bool) -> None:
        self._changes = torch.zeros(self._shape)
        if edited:
            with suppress(HimeError):  # the photos so far may teach nothing
                self._changes = self.statistics.solve().changes

    def add(self, new: Statistics, photos: int) -> None:
        self.statistics.absorb(new)
        self.done += photos
        if self._path and distributed.is_main():
            with staged(self._path) as draft:
                save_file(self.statistics.sums | {"done": torch.tensor(self.done), "changes": self._changes}, draft)
