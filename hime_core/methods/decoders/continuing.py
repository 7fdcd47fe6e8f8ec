"""Going on with answers from their first tokens, with some tokens banned."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

from hime_core.editing.edit import Edit
from hime_core.engine.values import Generation
from hime_core.objects.claims import Claim

if TYPE_CHECKING:
    from torch import Tensor

    from hime_core.engine.inputs import Query
    from hime_core.engine.vlm import VLM


@dataclass
class Opening:
    query: "Query"
    kept: tuple[int, ...] = ()  # the tokens that the answer starts with
    banned: dict[int | None, set[int]] = field(default_factory=lambda: defaultdict(set))  # by place; None is anywhere

    def ban_noun(self, caption: Generation, claim: Claim) -> None:
        """Anywhere, if the noun is one token. The first token of a longer one starts other words too."""
        if (first := caption.token_at(claim.start)) == caption.token_at(claim.end - 1):
            self.banned[None].add(caption.tokens[first])


def continued(
    vlm: "VLM", openings: Sequence[Opening], edit: Edit | None, limit: int, beams: int, most: int | None = None
) -> list[Generation]:
    """Each opening with what the model writes after it: at `most` so many tokens more, and `limit` in all."""
    order = sorted(range(len(openings)), key=lambda index: len(openings[index].kept))  # for less padding
    wholes: dict[int, list[int]] = {}
    for batch in vlm.batches_that_fit([openings[index].query for index in order], 2 * limit, beams):
        own = [openings[index] for index in order[batch]]
        queries = [opening.query.followed_by(opening.kept) for opening in own]
        room = max(1, min(limit - len(own[0].kept), most or limit))
        new = vlm.generate(queries, [edit], room, beams, adjust=partial(_ban, own, max(map(len, queries))))
        for index, opening, more in zip(order[batch], own, new, strict=True):
            wholes[index] = [*opening.kept, *more.tokens, *vlm.end_tokens[: more.stop == "end"]][:limit]
    return [Generation.of(wholes[index], vlm.tokenizer, vlm.end_tokens) for index in range(len(openings))]


def _ban(openings: Sequence[Opening], start: int, ids: "Tensor", scores: "Tensor") -> "Tensor":
    beams, written = len(scores) // len(openings), ids.shape[1] - start
    for row, opening in enumerate(openings):
        if tokens := [*opening.banned[None], *opening.banned.get(len(opening.kept) + written, ())]:
            scores[row * beams : (row + 1) * beams, tokens] = -float("inf")
    return scores
