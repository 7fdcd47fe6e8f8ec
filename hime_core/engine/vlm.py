"""A loaded vision-language model, and captioning with it."""

import copy
import os
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers

from hime_core.common import defaults
from hime_core.common.errors import explained, first_line, is_out_of_memory, log
from hime_core.common.files import PathLike
from hime_core.common.keys import work_key
from hime_core.common.progress import advance, batches, slices
from hime_core.data.images import ImageLike
from hime_core.editing.edit import Edit
from hime_core.editing.provenance import ModelIdentity
from hime_core.engine.generate import Adjust, Edits, Engine, OnText
from hime_core.engine.hooks import applied
from hime_core.engine.inputs import Distort, Encoder, Query
from hime_core.engine.values import Generation, PhotoPrompt, check_decoding
from hime_core.models import families
from hime_core.models.checkpoint import Checkpoint
from hime_core.models.digests import Weights, options, tokenizer_digest
from hime_core.models.hardware import free_bytes, lock_for
from hime_core.models.loading import load_model

_BANS = ("suppress_tokens", "begin_suppress_tokens", "bad_words_ids")  # tokens that the model must never write


def load(
    model: PathLike = defaults.MODEL,
    *,
    quantize: str | None = None,
    tiled: bool = False,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
) -> "VLM":
    """Load a vision-language model, downloading it if need be.

    Args:
        model: A Hub name or a folder.
        quantize: "nf4" or "int8".
        tiled: Show SmolVLM each photo in tiles. That needs a profile which was fitted so.
        device: By default the best that there is.
        dtype: By default the one that is fast on that device.
    """
    return VLM(*load_model(model, quantize, device, dtype, narrow=_wants_speed()), quantize, tiled)


class VLM:
    """A model with its processor. Threads may share one: they take turns, and none sees another's edit."""

    def __init__(self, model: Any, processor: Any, checkpoint: Checkpoint, quantize: str | None, tiled: bool) -> None:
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
        self._lock, self.engine = lock_for(model.device), _best_engine(self)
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

    def caption(
        self,
        image: ImageLike | Sequence[ImageLike],
        prompt: str = defaults.PROMPT,
        *,
        edit: Edit | None = None,
        max_new_tokens: int = defaults.NEW_TOKENS,
        num_beams: int = 1,
    ) -> Any:
        """Caption one photo, giving a string, or a list of photos in batches, giving a list of strings.

        Args:
            image: A path or a PIL image, or a list of them.
            prompt: What the model is asked about each.
            edit: By default none, which is the original model.
            max_new_tokens: The longest caption.
            num_beams: 1 is greedy decoding.
        """
        if isinstance(image, str) or not isinstance(image, Sequence):
            return self.generate([self.encode(image, prompt)], [edit], max_new_tokens, num_beams)[0].text
        texts = []
        for batch in batches(image, defaults.BATCH_SIZE, "Captioning"):
            queries = self.encode_all([PhotoPrompt(photo, prompt) for photo in batch])
            texts += [generation.text for generation in next(self.answer(queries, [edit], max_new_tokens, num_beams))]
        return texts

    def encode(self, image: ImageLike, prompt: str = defaults.PROMPT, *, persist: bool = False) -> Query:
        """Run the vision tower, or take its output from the cache. With `persist`, the cache is also on disk."""
        return self.encode_all([PhotoPrompt(image, prompt, persist)])[0]

    def encode_all(self, prompts: Sequence[PhotoPrompt], distort: Distort = None) -> list[Query]:
        queries = []
        for query in self.encode_each(prompts, distort):
            queries.append(query)
            if len(prompts) > 1:
                advance(len(queries) / len(prompts))
        return queries

    def encode_each(self, prompts: Sequence[PhotoPrompt], distort: Distort = None) -> Generator[Query]:
        return self.encoder.encode(prompts, self.editing, distort)

    def generate(
        self,
        queries: Sequence[Query],
        edits: Edits,
        max_new_tokens: int = defaults.NEW_TOKENS,
        num_beams: int = 1,
        on_text: OnText = None,
        drafts: Sequence[Generation] = (),
        adjust: Adjust = None,
    ) -> list[Generation]:
        """Decode one batch, under one edit or one for each row.

        `on_text` sees the texts grow, and may raise. A lone greedy row is faster where it repeats one of `drafts`.
        `adjust` changes the logits at each step, as one of transformers' logits processors does.
        """
        check_decoding(max_new_tokens, num_beams)
        try:
            return self.engine.generate(queries, edits, max_new_tokens, num_beams, on_text, drafts, adjust)
        except Exception as error:
            self._fall_back(error)
        return self.engine.generate(queries, edits, max_new_tokens, num_beams, on_text, adjust=adjust)

    def answer(
        self, queries: Sequence[Query], edits: Edits, max_new_tokens: int, num_beams: int = 1
    ) -> Iterator[list[Generation]]:
        """The answers to any number of queries under one edit after another, in batches that fit in memory."""
        check_decoding(max_new_tokens, num_beams)
        rows, left = self._queries_that_fit(queries, max_new_tokens, num_beams), list(edits)
        while left:
            try:
                if len(parts := slices(queries, rows)) == 1:
                    answers = self.engine.generate_each(queries, tuple(left), max_new_tokens, num_beams)
                else:
                    answers = iter([[g for p in parts for g in self.generate(p, left[:1], max_new_tokens, num_beams)]])
                for generations in answers:
                    del left[0]
                    yield generations
            except Exception as error:
                answers = iter(())  # its cache would stay in memory
                if is_out_of_memory(error) and (rows := min(rows, len(queries)) // 2):
                    continue
                self._fall_back(error)

    def _fall_back(self, error: Exception) -> None:
        """Change to the plain engine, or raise `error` if that cannot help."""
        if type(self.engine) is Engine or explained(error):
            raise error
        log.warning("Using the plain engine from now on, since the fast one failed: %s", first_line(error))
        self.engine = Engine(self)

    @contextmanager
    def editing(self, edits: Edits = ()) -> Iterator[None]:
        """Have the model to this thread alone, under `edits`, until the block ends."""
        for edit in edits:
            if edit is not None:
                edit.model.require_same(self.identity)
        with self._lock, self.engine.running(), applied(self.layers, edits):
            yield

    def answer_ids(self, text: str) -> list[int]:
        """The tokens of `text` as the start of the model's reply."""
        reply = self._reply_lead + text
        return self._reply_tokenizer(reply, add_special_tokens=False, split_special_tokens=True).input_ids

    def word_ids(self, word: str) -> list[int]:
        """The tokens of a word in the middle of a sentence."""
        return self.answer_ids(f"a {word}")[len(self.answer_ids("a")) :]

    @property
    def end_tokens(self) -> list[int]:
        end = self.model.generation_config.eos_token_id
        return end if isinstance(end, list) else [] if end is None else [end]

    def bans(self) -> Any:
        """What keeps out the tokens that the model must never write. Its ids start at the prompt's last token."""
        config, bans = self.model.generation_config, transformers.LogitsProcessorList()
        if config.suppress_tokens:
            bans.append(transformers.SuppressTokensLogitsProcessor(config.suppress_tokens))
        if config.begin_suppress_tokens:
            bans.append(transformers.SuppressTokensAtBeginLogitsProcessor(config.begin_suppress_tokens, 1))
        if config.bad_words_ids:
            bans.append(transformers.NoBadWordsLogitsProcessor(config.bad_words_ids, self.end_tokens))
        return bans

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

    def batches_that_fit(self, queries: Sequence[Query], max_new_tokens: int, num_beams: int) -> list[slice]:
        rows = self._queries_that_fit(queries, max_new_tokens, num_beams)
        return [slice(part[0], part[-1] + 1) for part in slices(range(len(queries)), rows)]

    def _queries_that_fit(self, queries: Sequence[Query], max_new_tokens: int, num_beams: int) -> int:
        return self.rows_that_fit(max(map(len, queries), default=0) + max_new_tokens, num_beams)

    @cached_property
    def _reply_lead(self) -> str:
        """After "Assistant:" a reply opens with a space, unless the tokeniser adds that space itself."""
        message = {"role": "user", "content": [{"type": "text", "text": "?"}]}
        opening = self.processor.apply_chat_template([message], add_generation_prompt=True)
        adds_space = self.tokenizer.tokenize("A")[0].startswith(("▁", "Ġ"))
        return "" if opening[-1].isspace() or adds_space else " "


def _wants_speed() -> bool:
    return os.environ.get("HIME_FAST") != "0"


def _best_engine(vlm: VLM) -> Engine:
    if _wants_speed():
        try:
            from hime_core.engine.fast.engine import FastEngine

            return FastEngine(vlm)
        except Exception as error:  # it relies on the insides of torch and transformers
            log.warning("Using the plain engine, since the fast one cannot start: %s", first_line(error))
    return Engine(vlm)


def _keep_to_plain_decoding(model: Any) -> dict[str, Any]:
    """Drop the checkpoint's penalties and sampling settings, so that greedy means greedy. Returns what was dropped."""
    settings = options(model.generation_config)
    kept = {name: value for name, value in settings.items() if name.endswith("_token_id") or name in _BANS}
    model.generation_config = transformers.GenerationConfig(**kept)
    return {name: value for name, value in settings.items() if name not in kept}
