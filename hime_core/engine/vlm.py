"""A loaded vision-language model, and captioning with it."""

import copy
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any, overload

import torch
from transformers import GenerationConfig, StoppingCriteria

from hime_core.common import defaults
from hime_core.common.errors import HimeError, is_out_of_memory
from hime_core.common.keys import work_key
from hime_core.common.progress import batches, heartbeat
from hime_core.data.images import ImageLike
from hime_core.editing.edit import Edit, applied
from hime_core.editing.provenance import ModelIdentity
from hime_core.engine.fast.attention import fastest_attention
from hime_core.engine.fast.drafting import LONGEST_GUESS, drafted_greedy
from hime_core.engine.fast.graphs import Recorder, recorder_for, replaying
from hime_core.engine.fast.packing import PackedLayers
from hime_core.engine.fast.prompts import Prompts
from hime_core.engine.inputs import Encoder, PhotoPrompt, Query
from hime_core.models import families
from hime_core.models.checkpoint import Checkpoint
from hime_core.models.digests import Weights, options, tokenizer_digest
from hime_core.models.hardware import free_bytes, lock_for

_BANS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids")  # tokens that the model must never write


class _Watcher(StoppingCriteria):
    """Never stops anything: a stopping criterion is the one callback that sees every row's tokens."""

    def __init__(self, report: Callable[[torch.Tensor], None]) -> None:
        self._report = report

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        self._report(input_ids)
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


class VLM:
    """A model with its processor. Threads may share one: they take turns, and none sees another's edit."""

    def __init__(
        self, model: Any, processor: Any, checkpoint: Checkpoint, quantize: str | None = None, tiled: bool = False
    ) -> None:
        self.model = model.eval().requires_grad_(False)
        self.processor, self.tokenizer = processor, processor.tokenizer
        self.checkpoint, self.quantize = checkpoint, quantize
        self.name = checkpoint.name
        self.decoder = model.get_decoder()
        self.layers = self.decoder.layers
        self.identity = ModelIdentity(
            name=checkpoint.name,
            revision=checkpoint.revision,
            fingerprint=checkpoint.fingerprint,
            family=families.family(model),
            image_settings=families.image_settings(families.family(model), tiled),
            depth=len(self.layers),
            width=self.decoder.config.hidden_size,
        )
        self.ignored_generation_settings = _keep_to_plain_decoding(model)
        self._weights = Weights(model)
        self.encoder = Encoder(model, processor, self.identity.image_settings, self._weights)
        self._lock, self._packed = lock_for(model.device), PackedLayers(model)
        self._reply_tokenizer = copy.deepcopy(self.tokenizer)  # its options would else reach another thread's prompt

    @property
    def device(self) -> torch.device:
        return self.model.device

    @property
    def precision(self) -> str:
        dtype = str(self.model.dtype).removeprefix("torch.")
        return f"{self.quantize}, computing in {dtype}" if self.quantize else dtype

    @property
    def digest(self) -> str:
        """Equal for models that give the same answers: by weights, precision, generation settings and processor."""
        with self._lock:
            return work_key(
                weights=self._weights,
                precision=self.precision,
                generation=[options(self.model.generation_config), self.ignored_generation_settings],
                chat_template=self.processor.chat_template,
                tokenizer=self._tokenizer_digest,
                processor=options(self.processor),
                image_settings=self.identity.image_settings,
            )

    @cached_property
    def _tokenizer_digest(self) -> str:
        return tokenizer_digest(self.tokenizer)

    @overload
    def caption(  # type: ignore[overload-overlap]  # a path is one photo, though a str is a sequence
        self,
        image: ImageLike,
        prompt: str = ...,
        *,
        edit: Edit | None = ...,
        max_new_tokens: int = ...,
        num_beams: int = ...,
    ) -> str: ...
    @overload
    def caption(
        self,
        image: Sequence[ImageLike],
        prompt: str = ...,
        *,
        edit: Edit | None = ...,
        max_new_tokens: int = ...,
        num_beams: int = ...,
    ) -> list[str]: ...
    def caption(
        self,
        image: ImageLike | Sequence[ImageLike],
        prompt: str = defaults.PROMPT,
        *,
        edit: Edit | None = None,
        max_new_tokens: int = defaults.NEW_TOKENS,
        num_beams: int = 1,
    ) -> str | list[str]:
        """Caption one photo, or a list of them in batches, greedily or with beam search."""
        if isinstance(image, str) or not isinstance(image, Sequence):
            return self.generate([self.encode(image, prompt)], [edit], max_new_tokens, num_beams)[0]
        return [
            text
            for batch in batches(image, defaults.BATCH_SIZE, "Captioning")
            for text in self.answer(
                self.encode_all([PhotoPrompt(p, prompt) for p in batch]), edit, max_new_tokens, num_beams
            )
        ]

    def encode(self, image: ImageLike, prompt: str = defaults.PROMPT, *, persist: bool = False) -> Query:
        """Run the vision tower, or take its output from the cache. With `persist`, the cache is also on disk."""
        return self.encode_all([PhotoPrompt(image, prompt, persist)])[0]

    def encode_all(self, shown: Sequence[PhotoPrompt]) -> list[Query]:
        return list(self.encode_each(shown))

    def encode_each(self, shown: Sequence[PhotoPrompt]) -> Generator[Query, None, None]:
        return self.encoder.encode(shown, self.editing)

    def answer(self, queries: Sequence[Query], edit: Edit | None, max_new_tokens: int, num_beams: int = 1) -> list[str]:
        """Answer any number of queries under one edit, in batches that fit in memory."""
        rows = self._rows_to_decode(queries, max_new_tokens, num_beams)
        texts: list[str] = []
        while len(texts) < len(queries):
            try:
                texts += self.generate(queries[len(texts) : len(texts) + rows], [edit], max_new_tokens, num_beams)
            except (RuntimeError, MemoryError) as error:
                if rows == 1 or not is_out_of_memory(error):
                    raise
                rows //= 2
        return texts

    def answer_under_each(
        self, queries: Sequence[Query], edits: Sequence[Edit | None], max_new_tokens: int, num_beams: int = 1
    ) -> Iterator[list[str]]:
        """The answers under one edit after another. In one batch, the layers that none edits read the prompts once."""
        left = list(edits)
        if 0 < len(queries) <= self._rows_to_decode(queries, max_new_tokens, num_beams):
            unedited = min((site.layer for edit in edits if edit for site in edit.factors), default=0)
            prompts = Prompts(self.model, self.encoder, queries, max_new_tokens, num_beams, unedited)
            try:
                while left:
                    yield self._decode(prompts, left[:1])
                    del left[0]
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
            del prompts
        yield from (self.answer(queries, edit, max_new_tokens, num_beams) for edit in left)

    def _rows_to_decode(self, queries: Sequence[Query], max_new_tokens: int, num_beams: int) -> int:
        return self.rows_that_fit(max(map(len, queries), default=0) + max_new_tokens, copies=num_beams)

    def generate(
        self,
        queries: Sequence[Query],
        edits: Sequence[Edit | None],
        max_new_tokens: int = defaults.NEW_TOKENS,
        num_beams: int = 1,
        on_text: Callable[[list[str]], None] | None = None,
        drafts: Sequence[str] = (),
    ) -> list[str]:
        """Decode one batch, under one edit or one for each row.

        `on_text` sees the texts grow, and may raise. A lone greedy row is faster where it repeats one of `drafts`.
        """
        prompts = Prompts(self.model, self.encoder, queries, max_new_tokens, num_beams)
        return self._decode(prompts, edits, on_text, drafts)

    def _decode(
        self,
        prompts: Prompts,
        edits: Sequence[Edit | None],
        on_text: Callable[[list[str]], None] | None = None,
        drafts: Sequence[str] = (),
    ) -> list[str]:
        queries, max_new_tokens, num_beams = prompts.queries, prompts.new_tokens, prompts.beams
        check_decoding(max_new_tokens, num_beams)
        with self.editing(edits), torch.no_grad():
            inputs = prompts.read() if len(edits) == 1 else prompts.whole()
            start = inputs["input_ids"].shape[1]

            def texts(ids: torch.Tensor) -> list[str]:
                return [text.strip() for text in self.tokenizer.batch_decode(ids[:, start:], skip_special_tokens=True)]

            def report(ids: torch.Tensor) -> None:
                if on_text:  # under beam search, each row's best candidate so far
                    on_text(texts(ids[:: len(ids) // len(queries)]))
                else:
                    heartbeat()

            drafted, windowed = None, any(inputs["cache"].is_sliding)
            if drafts and len(queries) == num_beams == 1 and not windowed:
                drafted = partial(drafted_greedy, [self.answer_ids(draft) for draft in drafts], inputs)
            recorder, width = None if windowed else self._recorder, 1 + LONGEST_GUESS * bool(drafted)
            with replaying(recorder, self.model, inputs, width) if recorder else nullcontext():
                ids = self.model.generate(
                    **inputs,
                    custom_generate=drafted,
                    max_new_tokens=max_new_tokens,
                    num_beams=num_beams,
                    do_sample=False,
                    stopping_criteria=[_Watcher(report)],
                )
            return texts(ids)

    @contextmanager
    def editing(self, edits: Sequence[Edit | None] = ()) -> Iterator[None]:
        """Have the model to this thread alone, under `edits`, until the block ends."""
        for edit in edits:
            if edit is not None:
                edit.model.require_same(self.identity)
        with self._lock, self._packed.in_use(), fastest_attention(self.model), applied(self.layers, edits):
            yield

    def answer_ids(self, text: str) -> list[int]:
        """The tokens of `text` as the start of the model's reply."""
        reply = self._reply_lead + text
        return self._reply_tokenizer(reply, add_special_tokens=False, split_special_tokens=True).input_ids

    def save_processor(self, folder: Path) -> None:
        """With the image settings in use as its defaults."""
        processor = copy.deepcopy(self.processor)
        images = processor.image_processor
        processor.image_processor = images.from_dict(images.to_dict() | self.identity.image_settings)
        processor.save_pretrained(folder)
        if not (folder / "preprocessor_config.json").exists():  # other runtimes look for it
            processor.image_processor.save_pretrained(folder)

    def rows_that_fit(self, tokens: int, copies: int = 1) -> int:
        """How many sequences to batch, if each holds `copies` times the memory that decoding it takes."""
        config = self.decoder.config
        kv_width = config.hidden_size * getattr(config, "num_key_value_heads", 1) // config.num_attention_heads
        per_token = 2 * len(self.layers) * kv_width + 4 * config.intermediate_size + 8 * config.hidden_size
        per_row = copies * tokens * per_token * self.model.dtype.itemsize
        return max(1, min(defaults.BATCH_SIZE, int(0.4 * free_bytes(self.device) / per_row)))

    @cached_property
    def _recorder(self) -> Recorder | None:
        """Not before it is needed: on ZeroGPU, a model is loaded where there is no GPU."""
        return recorder_for(self.model, self.quantize)

    @cached_property
    def _reply_lead(self) -> str:
        """After "Assistant:" a reply opens with a space, unless the tokeniser adds that space itself."""
        message = {"role": "user", "content": [{"type": "text", "text": "?"}]}
        opening = self.processor.apply_chat_template([message], add_generation_prompt=True)
        adds_space = self.tokenizer.tokenize("A")[0].startswith(("▁", "Ġ"))
        return "" if opening[-1].isspace() or adds_space else " "


def _keep_to_plain_decoding(model: Any) -> dict[str, Any]:
    """Drop the checkpoint's penalties and sampling settings, so that greedy means greedy. Returns what was dropped."""
    settings = options(model.generation_config)
    kept = {name: value for name, value in settings.items() if name.endswith("_token_id") or name in _BANS}
    model.generation_config = GenerationConfig(**kept)
    return {name: value for name, value in settings.items() if name not in kept}


def check_decoding(max_new_tokens: int, num_beams: int) -> None:
    if not 1 <= max_new_tokens <= defaults.MAX_NEW_TOKENS:
        raise HimeError(f"The token limit must be from 1 to {defaults.MAX_NEW_TOKENS}, not {max_new_tokens}.")
    if not 1 <= num_beams <= defaults.MAX_BEAMS:
        raise HimeError(f"The number of beams must be from 1 to {defaults.MAX_BEAMS}, not {num_beams}.")
