"""`opera` (Huang et al., 2024): beam search that penalises leaning on one summary token, and can go back."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple

import numpy as np
from pydantic import Field

from hime_core.common.errors import HimeError
from hime_core.common.progress import advance, portion, slices
from hime_core.editing.edit import Edit
from hime_core.engine.arms import Traits
from hime_core.engine.values import Generation, PhotoPrompt

if TYPE_CHECKING:
    from hime_core.engine.inputs import Query
    from hime_core.engine.vlm import VLM

# These two are from the authors' code, and are not in the paper.
OPENING = 10  # tokens, for which attention to the photo is rewarded instead, and to which no rollback goes
UNIT = 1e-7  # of the penalty
_TOKENS_A_STEP = 512  # at most; a larger batch is no faster, and waits longer for its last rollback
_NEVER = -1e9  # the score of a beam or a candidate that is not to be chosen
_LARGEST_LOG = 600.0  # of a product of weights, which could else pass the largest float


@dataclass(frozen=True)
class Opera:
    traits: ClassVar = Traits(
        "OPERA",
        "is beam search that penalises over-trust in one token, and rolls back",
        adapted=True,
        beams=3,
        alternatives=("penalty=0.1", "scale=20"),
    )

    penalty: Annotated[float, Field(ge=0, le=100)] = 1.0
    scale: Annotated[float, Field(gt=0, le=1000)] = 50.0  # of the attention weights
    candidates: Annotated[int, Field(ge=1, le=32)] = 5  # that are tried after each beam
    threshold: Annotated[int, Field(ge=1)] = 15  # the most steps at which one token may be the summary token
    rollbacks: Annotated[int, Field(ge=0, le=100)] = 5  # of one answer

    def prepare(self, vlm: "VLM") -> None:
        from hime_core.engine.forest import can_branch

        if not can_branch(vlm) or getattr(vlm.model.config, "image_token_id", None) is None:
            raise HimeError(f"`opera` needs an image token and full attention in every layer, which {vlm.name} lacks.")

    def generate(
        self, vlm: "VLM", prompts: Sequence[PhotoPrompt], edit: Edit | None, max_new_tokens: int, num_beams: int
    ) -> list[Generation]:
        import torch

        self.prepare(vlm)
        queries, written = vlm.encode_all(prompts), []
        slots = num_beams * (max_new_tokens + self.candidates)
        fit = vlm.rows_that_fit(max(map(len, queries), default=0) + slots * (1 + self.rollbacks))
        for batch in slices(queries, max(1, min(fit, _TOKENS_A_STEP // (num_beams * self.candidates)))):
            searches = [_Search(self, num_beams, max_new_tokens, vlm.end_tokens) for _ in batch]
            with portion(len(searches) / len(queries)), vlm.editing([edit]), torch.no_grad():
                _run(vlm, batch, searches, slots)
            written += [Generation.of(search.best, vlm.tokenizer, vlm.end_tokens) for search in searches]
        return written


class _Beams(NamedTuple):
    """One photo's beams before a token is chosen. All have the same length."""

    tokens: list[tuple[int, ...]]
    branches: list[tuple[int, ...]]  # in the forest
    scores: np.ndarray  # (beams,)
    columns: np.ndarray  # (beams, length): the log of the product of the scaled attention that each token has had
    candidates: np.ndarray  # (beams, candidates)
    log_probs: np.ndarray  # of those
    finished: list[tuple[float, tuple[int, ...]]]  # the best first


@dataclass
class _Search:
    """One photo's search. Without penalty and rollback, it chooses as transformers' beam search does."""

    opera: Opera
    width: int
    limit: int
    ends: Sequence[int]
    history: list[_Beams] = field(default_factory=list)  # by length
    summaries: list[np.ndarray] = field(default_factory=list)  # each beam's summary token, at each earlier step
    taken: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))  # the choices so far, by length
    returns: Counter[int] = field(default_factory=Counter)  # by length
    best: tuple[int, ...] = ()  # once it has ended
    _coming: _Beams | None = None  # chosen, but without their slots and candidates

    def __post_init__(self) -> None:
        scores, nothing = np.where(np.arange(self.width), _NEVER, 0.0), np.zeros((self.width, 0))
        self._coming = _Beams([()] * self.width, [()] * self.width, scores, nothing, nothing, nothing, [])

    def choose(self, to_photo: np.ndarray, to_slots: np.ndarray, to_self: np.ndarray) -> list[int]:
        """From the attention of each (beam, candidate), the places of those that go on."""
        beams, length, opera = self.history[-1], len(self.history), self.opera
        earlier = np.take_along_axis(to_slots, np.array(beams.branches)[:, None, 1:], 2)
        columns = np.log(opera.scale * np.concatenate([earlier, to_self[..., None]], 2).clip(min=1e-30))
        columns[..., :-1] += beams.columns[:, None]
        if self._rolls_back(columns.argmax(2)):
            return [0] * self.width
        penalties = -to_photo if length <= OPENING else UNIT * np.exp(columns.max(2).clip(max=_LARGEST_LOG))
        lowered = beams.log_probs - opera.penalty * (penalties - penalties.min(1, keepdims=True))
        lowered += _log_sum(beams.log_probs) - _log_sum(lowered)  # the candidates keep their joint probability
        totals = (beams.scores[:, None] + lowered.clip(min=_NEVER)).ravel()
        totals[list(self.taken[length])] += _NEVER
        places = np.argsort(-totals, kind="stable")
        texts = [
            (*tokens, token)
            for tokens, own in zip(beams.tokens, beams.candidates.tolist(), strict=True)
            for token in own
        ]
        ending = np.isin(beams.candidates.ravel(), self.ends)
        ended = [place for place in places[: self.width] if ending[place] or length == self.limit]
        finished = sorted([*beams.finished, *((totals[p] / length, texts[p]) for p in ended)], reverse=True)
        totals[ending] += _NEVER
        going, finished = np.argsort(-totals, kind="stable")[: self.width], finished[: self.width]
        self.taken[length].update(going.tolist())
        hopeless = totals[going[0]] <= _NEVER / 2 or length == self.limit
        if hopeless or (len(finished) == self.width and totals[going[0]] / length <= finished[-1][0]):
            self.best = finished[0][1] if finished else texts[going[0]]
        self._coming = beams._replace(
            tokens=[texts[place] for place in going],
            branches=[beams.branches[place // opera.candidates] for place in going],
            scores=totals[going],
            columns=columns.reshape(len(totals), -1)[going],
            finished=finished,
        )
        return going.tolist()

    def take_in(self, slot: int, logits: Any, bans: Any, root: int) -> None:
        """The chosen tokens now have the slots from `slot` on, and these logits follow them."""
        import torch

        if (beams := self._coming) is not None:
            ids = torch.tensor([(root, *tokens) for tokens in beams.tokens])
            log_probs, candidates = bans(ids, logits.log_softmax(-1)).topk(self.opera.candidates)
            branches = [(*branch, slot + index) for index, branch in enumerate(beams.branches)]
            log_probs = log_probs.double().clamp(min=_NEVER).numpy()
            self.history.append(beams._replace(branches=branches, candidates=candidates.numpy(), log_probs=log_probs))
        self._coming = None

    def _rolls_back(self, summaries: np.ndarray) -> bool:
        """If every beam has long leant on one token, go back to choose the token after it anew."""
        own = np.array([_commonest(row) for row in summaries])
        summary, seen = _commonest(own), np.array([*self.summaries, own])
        kept = summary + 1 if self.returns[summary + 1] < self.opera.candidates - 1 else summary
        lasting = ((seen == summary).sum(0) > self.opera.threshold).all() and summary >= OPENING
        allowed = self.returns.total() < self.opera.rollbacks and self.returns[kept] < self.opera.candidates - 1
        if not (lasting and allowed):
            self.summaries.append(own)
            return False
        self.returns[kept] += 1
        del self.history[kept + 1 :], self.summaries[kept:]
        for length in [length for length in self.taken if length > kept + 1]:
            del self.taken[length]
        return True


def _run(vlm: "VLM", queries: Sequence["Query"], searches: list[_Search], slots: int) -> None:
    import torch

    from hime_core.engine.forest import Forest

    forest, bans = Forest(vlm, queries, slots), vlm.bans()
    roots = [int(query.tokens["input_ids"][-1]) for query in queries]
    width = searches[0].width
    forest.try_tokens([[()]] * len(roots), torch.tensor(roots).view(-1, 1, 1).expand(-1, -1, width))
    chosen = [list(range(width))] * len(roots)
    while going := [row for row, search in enumerate(searches) if not search.best]:
        slot, logits = forest.slots, forest.keep(torch.tensor(chosen)).cpu()
        for row in going:
            searches[row].take_in(slot, logits[row], bans, roots[row])
        if len(going) < len(searches):
            forest.keep_rows(going)
            searches, roots = [searches[row] for row in going], [roots[row] for row in going]
        now = [search.history[-1] for search in searches]
        tried = torch.from_numpy(np.stack([beams.candidates for beams in now]))
        attention = [part.double().numpy() for part in forest.try_tokens([beams.branches for beams in now], tried)]
        chosen = [search.choose(*own) for search, *own in zip(searches, *attention, strict=True)]
        advance(min(len(search.history) / search.limit for search in searches))


def _log_sum(values: np.ndarray) -> np.ndarray:
    return np.logaddexp.reduce(values, axis=1, keepdims=True)


def _commonest(places: np.ndarray) -> int:
    return int(np.bincount(places).argmax())
