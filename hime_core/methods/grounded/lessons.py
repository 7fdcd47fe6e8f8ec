"""What `grounded` learns from: the original's replies, its probabilities along them, and its checks of its nouns."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from pydantic import TypeAdapter
from safetensors import safe_open
from safetensors.torch import save_file

from hime_core.analysis import near_misses
from hime_core.analysis.calibration import Calibration
from hime_core.analysis.near_misses import Judged, NounJudge
from hime_core.common import distributed
from hime_core.common.errors import HimeError
from hime_core.common.files import staged
from hime_core.common.progress import batches, portion
from hime_core.editing.edit import Edit
from hime_core.engine.forcing import log_probabilities, read_reply
from hime_core.engine.values import Generation, PhotoPrompt
from hime_core.engine.vlm import VLM
from hime_core.methods.grounded import prompts

MOST_PHOTOS, PHOTOS_A_ROUND = 1024, 96
LONG_TOKENS, SHORT_TOKENS = 224, 64
KEPT_TOKENS = 32  # of each place, with their probabilities
CONSTANTS = (
    near_misses.CONSTANTS
    | prompts.CONSTANTS
    | {
        "photos": [MOST_PHOTOS, PHOTOS_A_ROUND],
        "tokens": [LONG_TOKENS, SHORT_TOKENS],
        "kept_tokens": KEPT_TOKENS,
    }
)

_PHOTOS_A_SAVE = 4
_CAPTIONING_SHARE = {LONG_TOKENS: 0.4, SHORT_TOKENS: 0.1}  # of the time
_JUDGED = TypeAdapter(Judged)
_NEVER = -30.0  # the log-probability of a token that was not kept


class Lesson(NamedTuple):
    """One reply of the original."""

    judged: Judged
    likely: torch.Tensor  # (tokens + 1, kept): the likeliest tokens at each place
    log_probs: torch.Tensor  # theirs

    def original(self, vocabulary: int) -> torch.Tensor:
        """The original's log-probabilities, as (tokens + 1, vocabulary)."""
        return self.log_probs.new_full((len(self.likely), vocabulary), _NEVER).scatter(1, self.likely, self.log_probs)

    def divergence(self, log_probs: torch.Tensor) -> torch.Tensor:
        """The KL divergence of `log_probs` from the original's at each place. The tokens not kept count as one."""
        kept = self.log_probs.to(log_probs), log_probs.gather(1, self.likely.to(log_probs.device))
        before, after = (torch.cat([k, (1 - k.exp().sum(1, keepdim=True)).clamp(min=1e-5).log()], 1) for k in kept)
        return (before.exp() * (before - after)).sum(1)


class Request(NamedTuple):
    photo: int
    asked: PhotoPrompt
    tokens: int  # the most


class Lessons:
    """They are kept in `folder`, so that memory does not grow with the photos and a stopped fit goes on."""

    def __init__(self, calibration: Calibration, folder: Path) -> None:
        self._calibration, self._folder = calibration, folder
        self._samples = list({sample.image: sample for sample in calibration.samples}.values())[:MOST_PHOTOS]
        self.by_photo = [self._requests(photo) for photo in range(len(self._samples))]
        self.requests = [request for own in self.by_photo for request in own]

    def _requests(self, photo: int) -> list[Request]:
        sample, own = self._samples[photo], self._calibration.prompt
        asked = {LONG_TOKENS: prompts.long_prompt(photo, own), SHORT_TOKENS: prompts.short_prompt(photo)}
        return [
            Request(photo, PhotoPrompt(sample.image, text, not sample.private), most) for most, text in asked.items()
        ]

    def read(self, requests: Sequence[Request]) -> list[Lesson]:
        return distributed.on_main(lambda: [_load(self._path(request)) for request in requests])

    def __iter__(self) -> Iterator[Lesson]:
        return (self.read([request])[0] for request in self.requests)

    def prepare(self, description: str) -> None:
        """Make those that the folder lacks. `description` shows at once, since a round takes minutes."""
        for photos in batches(range(len(self._samples)), PHOTOS_A_ROUND, description, delay=0):
            requests = [request for photo in photos for request in self.by_photo[photo]]
            if missing := self._missing(requests):
                self._make(missing, self._replies(requests))

    def _missing(self, requests: Sequence[Request]) -> list[Request]:
        """Each process gets its own requests back, since the machines may keep the photos in different places."""
        found = distributed.on_main(lambda: [self._path(request).exists() for request in requests])
        return [request for request, exists in zip(requests, found, strict=True) if not exists]

    def _replies(self, requests: Sequence[Request]) -> dict[Request, Generation]:
        replies: dict[Request, Generation] = {}
        for tokens, share in _CAPTIONING_SHARE.items():
            if alike := [request for request in requests if request.tokens == tokens]:
                with portion(share):
                    replies |= zip(alike, self._calibration.answers([r.asked for r in alike], tokens), strict=True)
        return replies

    def _make(self, requests: Sequence[Request], replies: dict[Request, Generation]) -> None:
        vlm, checker = self._calibration.vlm, self._calibration.checker
        judge = NounJudge(vlm, checker, replies.values(), self._calibration.vocabulary.categories)
        photos, share = sorted({request.photo for request in requests}), 1 - sum(_CAPTIONING_SHARE.values())
        for part in batches(photos, _PHOTOS_A_SAVE * distributed.world_size(), "Checking their nouns", share):
            made = []
            for photo in distributed.shard(part):
                known: dict[str, float] = {}
                for request in (request for request in requests if request.photo == photo):
                    with torch.no_grad():
                        log_probs = read_log_probs(vlm, request.asked, replies[request].tokens)
                    judged = judge(self._samples[photo], replies[request], log_probs, known)
                    kept, likely = log_probs.topk(min(KEPT_TOKENS, log_probs.shape[1]))
                    made.append((request, Lesson(judged, likely.cpu(), kept.clamp(min=_NEVER).cpu())))
            for request, lesson in distributed.gather(made):
                if distributed.is_main():
                    _save(lesson, self._path(request))

    def _path(self, request: Request) -> Path:
        return self._folder / f"{request.photo}-{request.tokens}.safetensors"


def read_log_probs(vlm: VLM, asked: PhotoPrompt, reply: Sequence[int], edit: Edit | None = None) -> torch.Tensor:
    """At each token of a reply and the one after it, as (tokens + 1, vocabulary)."""
    (query,) = vlm.encode_all([asked])
    with vlm.editing([edit]):
        states = read_reply(vlm, query, reply)
    with vlm.editing():
        log_probs = log_probabilities(vlm, states)
    if log_probs.isnan().any():
        raise HimeError("The model gave probabilities that are not finite; load it in bf16 or fp32.")
    return log_probs


def _save(lesson: Lesson, path: Path) -> None:
    with staged(path) as draft:
        tensors = {"likely": lesson.likely, "log_probs": lesson.log_probs}
        save_file(tensors, draft, {"judged": _JUDGED.dump_json(lesson.judged).decode()})


def _load(path: Path) -> Lesson:
    with safe_open(path, "pt") as file:
        judged = _JUDGED.validate_json(file.metadata()["judged"])
        return Lesson(judged, file.get_tensor("likely").clone(), file.get_tensor("log_probs").clone())
