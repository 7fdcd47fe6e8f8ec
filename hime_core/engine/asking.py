"""Putting many short questions and sentences to the unedited model about a photo, which it reads only once."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import takewhile
from typing import Any

import torch

from hime_core.common.defaults import PROMPT
from hime_core.common.progress import heartbeat
from hime_core.data.images import ImageLike
from hime_core.engine.forcing import Prefix, finish_logits, prefill
from hime_core.engine.inputs import Query
from hime_core.engine.token_tree import Row, trees
from hime_core.engine.vlm import VLM


class _DeepEnough(Exception):
    """Ends a pass after the last layer that is wanted."""


class Interview:
    """With `persist`, the photo's features may be cached on disk. In fp32, no question sways another's answer."""

    def __init__(self, vlm: VLM, image: ImageLike, persist: bool = False) -> None:
        self._vlm, self._encode = vlm, partial(vlm.encode, image, persist=persist)
        self._query, ids = self._encode(PROMPT), vlm.encoder.text_ids(PROMPT)
        self._head = ids[: shared_length([ids, vlm.encoder.text_ids("?")])]  # the tokens before a prompt's own words
        self._tail = ids[len(self._head) :]
        self._photo: dict[int | None, Prefix] = {}  # by the deepest layer that has run; None is all of them

    @torch.no_grad()
    def yes_log_odds(self, questions: Sequence[str]) -> list[float]:
        """For each question, the log-odds of "Yes" against "No"."""
        if not questions:
            return []
        vlm, head = self._vlm, self._vlm.model.get_output_embeddings()
        yes, no = (vlm.answer_ids(word) for word in ("Yes", "No"))
        alike = shared_length([yes, no])  # a tokeniser may start both words with a space of its own
        words = [yes[alike], no[alike]]
        states = self._states([(question, yes[:alike]) for question in questions], ())[:, 0]
        with vlm.editing():  # in fp32, since 16 bits would round a logit to the nearest eighth
            raw = states @ head.weight[words].float().T + (0 if head.bias is None else head.bias[words])
            logits = finish_logits(vlm.model, raw[None])[0]
        return (logits[:, 0] - logits[:, 1]).tolist()

    @torch.no_grad()
    def ask(self, questions: Sequence[str], layers: Sequence[int]) -> torch.Tensor:
        """These layers' outputs where the answer to each question would start: (questions, layers, width)."""
        return self._states([(question, []) for question in questions], layers).cpu()

    @torch.no_grad()
    def read(self, openings: Sequence[str], layers: Sequence[int]) -> torch.Tensor:
        """These layers' outputs at the end of each text, were it the start of a caption: (texts, layers, width)."""
        return self._states([(PROMPT, self._vlm.answer_ids(text)) for text in openings], layers).cpu()

    def _states(self, turns: Sequence[tuple[str, list[int]]], layers: Sequence[int]) -> torch.Tensor:
        """The states after each prompt and the tokens of its reply. With no `layers`, the final state."""
        vlm, start, deepest = self._vlm, len(self._head), max(layers, default=None)
        prompts = {prompt: vlm.encoder.text_ids(prompt) for prompt in {prompt for prompt, _ in turns}}
        as_written = self._query.tokens["input_ids"][-len(self._tail) :].tolist() == self._tail
        if as_written and all(ids[:start] == self._head for ids in prompts.values()):
            with vlm.editing():
                if deepest not in self._photo:
                    self._photo[deepest] = self._prefill(self._query.part(slice(-len(self._tail))), layers)
                return self._after(self._photo[deepest], [(*prompts[p][start:], *reply) for p, reply in turns], layers)
        states = []
        for prompt, reply in turns:  # this processor changes its prompts, so it must see each
            query = self._encode(prompt)
            with vlm.editing():
                row = (int(query.tokens["input_ids"][-1]), *reply)
                states.append(self._after(self._prefill(query.part(slice(-1)), layers), [row], layers))
        return torch.cat(states)

    def _prefill(self, query: Query, layers: Sequence[int]) -> Prefix:
        return prefill(self._vlm, [query], lambda mask: self._recording(layers))

    def _after(self, prefix: Prefix, rows: Sequence[Row], layers: Sequence[int]) -> torch.Tensor:
        """The states at the end of each row, as (rows, layers, width)."""
        states: dict[Row, torch.Tensor] = {}
        for tree in trees(rows, prefix):
            heartbeat()
            with self._recording(layers) as outputs:
                outputs.append(tree.run(self._vlm, prefix))
            ends = list(tree.places.keys() & rows)
            states |= zip(ends, torch.stack(outputs, dim=1)[[tree.places[row] for row in ends]], strict=True)
        return torch.stack([states[row] for row in rows]).float()

    @contextmanager
    def _recording(self, layers: Sequence[int]) -> Iterator[list[torch.Tensor]]:
        """Collects these layers' outputs, each as (tokens, width), and ends the block after the last."""
        outputs: list[torch.Tensor] = []

        def keep(module: Any, args: Any, output: torch.Tensor) -> None:
            outputs.append(output[0])
            if len(outputs) == len(layers):
                raise _DeepEnough

        with ExitStack() as hooks, suppress(_DeepEnough):
            for layer in layers:
                hooks.enter_context(self._vlm.layers[layer].register_forward_hook(keep))
            yield outputs


def shared_length(rows: Sequence[Sequence[object]]) -> int:
    """How many tokens all rows start with, leaving each at least one."""
    columns = zip(*(row[:-1] for row in rows), strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))
