"""What goes into the engine and what comes out of it, as plain values."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple

from hime_core.common import defaults
from hime_core.common.errors import HimeError
from hime_core.data.images import ImageLike

_TOKENS_A_STRETCH = 16


class PhotoPrompt(NamedTuple):
    image: ImageLike
    prompt: str
    persist: bool = False  # whether the photo's features may be cached on disk


class Decoding(NamedTuple):
    prompt: str = defaults.PROMPT
    max_new_tokens: int = defaults.NEW_TOKENS
    num_beams: int = 1


def check_decoding(max_new_tokens: int = 1, num_beams: int = 1) -> None:
    if not 1 <= max_new_tokens <= defaults.MAX_NEW_TOKENS:
        raise HimeError(f"The token limit must be from 1 to {defaults.MAX_NEW_TOKENS}, not {max_new_tokens}.")
    if not 1 <= num_beams <= defaults.MAX_BEAMS:
        raise HimeError(f"The number of beams must be from 1 to {defaults.MAX_BEAMS}, not {num_beams}.")


def check_prompt(prompt: str) -> None:
    """What can be checked without the model's tokeniser."""
    if not prompt.strip():
        raise HimeError("The prompt is empty.")
    if len(prompt) > defaults.MAX_PROMPT_CHARACTERS:
        raise HimeError(f"The prompt has {len(prompt):,} characters; the limit is {defaults.MAX_PROMPT_CHARACTERS:,}.")


@dataclass(frozen=True)
class Generation:
    """One answer of a model."""

    text: str
    tokens: tuple[int, ...]  # without the end token
    offsets: tuple[tuple[int, int], ...]  # each token's span in `text`; a character goes to the last of its tokens
    stop: Literal["end", "limit"]  # the model wrote its end token, or reached the token limit

    def token_at(self, character: int) -> int:
        """The place of the first token that helps to spell this character of the text."""
        place = bisect_right(self.offsets, character, key=lambda span: span[1])
        return bisect_left(self.offsets, self.offsets[place][0], key=lambda span: span[0])

    @classmethod
    def of(cls, ids: Sequence[int], tokenizer: Any, end_tokens: Sequence[int]) -> "Generation":
        """From the ids after a prompt, which may go on past an end token with padding."""
        length = next((index for index, token in enumerate(ids) if token in end_tokens), len(ids))
        decode = partial(tokenizer.decode, skip_special_tokens=True)
        whole = decode(ids[:length])
        text, ends = whole.strip(), []
        for start in range(0, length, _TOKENS_A_STRETCH):  # decoding every opening whole would take quadratic time
            back = max(0, start - _TOKENS_A_STRETCH)
            skipped = len(decode(ids[:start])) - len(decode(ids[back:start])) - (len(whole) - len(whole.lstrip()))
            for end in range(start, min(start + _TOKENS_A_STRETCH, length)):
                ends.append(min(max(0, skipped + len(decode(ids[back:end]).rstrip("\ufffd"))), len(text)))
        offsets = tuple(pairwise(accumulate([*ends, len(text)], max)))
        return cls(text, tuple(ids[:length]), offsets, "end" if length < len(ids) else "limit")
