"""Trying edits on the tuning photos: long captions, short ones, other prompts, and yes-or-no questions."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from hime_core.common import defaults, distributed
from hime_core.common.keys import work_key
from hime_core.common.progress import portion, remaining
from hime_core.data.datasets import Sample
from hime_core.editing.edit import Edit
from hime_core.editing.provenance import Measurement
from hime_core.engine.arms import ORIGINAL
from hime_core.engine.vlm import VLM
from hime_core.evaluation.any_noun import VerifiedNouns
from hime_core.evaluation.benchmark import Benchmark, Question
from hime_core.evaluation.chair import Chair
from hime_core.evaluation.intervals import TOO_FEW
from hime_core.evaluation.pope import Pope
from hime_core.evaluation.results import ArmScores
from hime_core.evaluation.runner import evaluate, read_answers
from hime_core.judging.checker import Checker
from hime_core.judging.verdicts import Caption
from hime_core.objects.english import is_there
from hime_core.objects.lexicon import visible_noun
from hime_core.objects.vocabulary import Vocabulary
from hime_core.profile import Profile
from hime_core.workflows.guards import caption_losses, question_losses

LONG_TOKENS = 256  # most inventions come late in a caption
OTHER_PROMPTS = ("What can you see in this photo? Answer in a few sentences.", "Tell me about this image.")
_QUESTIONS_OF_A_KIND = 3  # about one photo
_INVENTED_NOUNS = 100


class Trials:
    """Each trial is a run folder in `work`, so none is repeated. Unless all photos have labels, the checker judges."""

    def __init__(
        self, vlm: VLM, profile: Profile, samples: Sequence[Sample], work: Path, vocabulary: Vocabulary
    ) -> None:
        self.profile, self._vlm, self._work, self._vocabulary = profile, vlm, work, vocabulary
        self._labelled = all(sample.objects is not None for sample in samples)
        self._samples = samples if self._labelled else [replace(sample, objects=None) for sample in samples]
        self._done: set[tuple] = set()
        self._long = self._chair(profile.provenance.prompt, any_noun=True)
        self.folder = self._folder(self._long, LONG_TOKENS)

    @cached_property
    def originals(self) -> dict[str, str]:
        """The original's long captions by image id. Nothing is judged yet, so the marks can be calibrated first."""
        bare = [replace(sample, objects=frozenset()) for sample in self._samples]
        self._run(Chair(bare, prompt=self.profile.provenance.prompt, any_noun=False), [], LONG_TOKENS)
        distributed.on_main((self.folder / "scores.json").unlink)  # against empty labels, they mean nothing
        return read_answers(self.folder)[ORIGINAL.name]

    def measure(self, edit: Edit) -> Measurement:
        original, edited = self._run(self._long, [edit], LONG_TOKENS)
        return Measurement(
            photos=len(self._samples),
            tokens=LONG_TOKENS,
            vocabulary=self._vocabulary.name,
            original=original.scores,
            edited=edited.scores,
            verdict=edited.verdict or TOO_FEW,
        )

    def losses(self, edit: Edit, question_photos: int) -> list[str]:
        """What an edit loses in the first trial in which it loses anything."""
        own, short = self.profile.provenance.prompt, defaults.NEW_TOKENS
        trials = {"in long captions": (self._long, LONG_TOKENS), "in short captions": (self._chair(own), short)}
        trials |= {f'when asked "{prompt}"': (self._chair(prompt), short) for prompt in OTHER_PROMPTS}
        for where, (chair, tokens) in trials.items():
            if lost := caption_losses(*self._run(chair, [edit], tokens)):
                return [f"{loss} {where}" for loss in lost]
        pope = self._pope(question_photos)
        return question_losses(self._run(pope, [edit], pope.max_new_tokens)[1]) if pope else []

    def invented(self) -> list[str]:
        """The nouns that the checker denies in most of the original's captions, as they are written but singular."""
        counts: Counter[str] = Counter()
        for caption in self._marked:
            nouns = (caption.text[m.start : m.end].lower() for m in caption.mentions if m.verdict == "hallucinated")
            counts.update(sorted({visible_noun(noun) or noun for noun in nouns}))
        return [noun for noun, _ in counts.most_common(_INVENTED_NOUNS)]

    @cached_property
    def _marked(self) -> list[Caption]:
        questions, persist = self._long.questions, not any(sample.private for sample in self._samples)
        checker = Checker(self._vlm, self.profile.provenance.marks, None, persist=persist)
        nouns = VerifiedNouns(checker, questions, {ORIGINAL.name: self.originals}, self.folder, labelled=False)
        return [nouns.caption(question, self.originals) for question in questions]

    def _pope(self, photos: int) -> Pope | None:
        """Without labels, it asks about as many confirmed nouns of the original's captions as denied ones."""
        if any(sample.objects for sample in self._samples[:photos]):
            return Pope.from_samples(self._samples[:photos])
        questions: list[Question] = []
        for asked, caption in zip(self._long.questions[:photos], self._marked, strict=False):
            there, absent = (sorted(caption.named(v))[:_QUESTIONS_OF_A_KIND] for v in ("present", "hallucinated"))
            questions += [
                replace(asked, id=f"{asked.id}/{name}", prompt=is_there(name), label=name == yes)
                for yes, no in zip(there, absent, strict=False)
                for name in (yes, no)
            ]
        return Pope(questions, "tuning photos") if questions else None

    def _chair(self, prompt: str, any_noun: bool = False) -> Chair:
        judged = any_noun or not self._labelled
        return Chair(self._samples, "tuning photos", vocabulary=self._vocabulary, prompt=prompt, any_noun=judged)

    def _folder(self, benchmark: Benchmark, tokens: int) -> Path:
        key = work_key(model=self._vlm, profile=self.profile, questions=benchmark.questions, tokens=tokens)
        return self._work / f"{benchmark.name}-{key}"

    def _run(self, benchmark: Benchmark, edits: Sequence[Edit], tokens: int) -> list[ArmScores]:
        """The scores of the original and of each edit."""
        folder = self._folder(benchmark, tokens)
        # How many trials there will be is not known, so each new one takes a share of the time that is left.
        key = folder, *(edit.digest for edit in edits)
        with portion(
            0 if key in self._done else remaining() * (0.3 if tokens == LONG_TOKENS else 0.15) if edits else 1
        ):
            arms = evaluate(self._vlm, self.profile, benchmark, folder, edits, max_new_tokens=tokens).arms
        self._done.add(key)
        return [arms[0], *(arm for edit in edits for arm in arms if arm.name == edit.label)]
