"""CHAIR, never without the measures that show whether a low score was bought by saying less."""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from hime_core.common import defaults
from hime_core.common.records import refuse_duplicates
from hime_core.data.datasets import Sample, require_labels
from hime_core.evaluation.any_noun import JUDGED_BY, VerifiedNouns
from hime_core.evaluation.benchmark import Answers, Benchmark, KeyedBenchmark, Question
from hime_core.evaluation.bleu import mean_bleu
from hime_core.evaluation.intervals import (
    BETTER,
    NO_CHANGE,
    SAYING_LESS,
    WORSE,
    Array,
    Counts,
    Difference,
    Metric,
    differences,
    overall,
    ratio,
    tabulate,
    totals,
)
from hime_core.evaluation.results import ArmScores, ChangedPhoto
from hime_core.judging.checker import Checker
from hime_core.judging.verdicts import Caption
from hime_core.objects import english
from hime_core.objects.fluency import repeated_fourgrams, vague_terms, without_loops
from hime_core.objects.vocabulary import Verdict, Vocabulary, coco_vocabulary

# How far an edit may move these before a lower CHAIR stops counting as an improvement.
LENGTH_TOLERANCE = 0.05  # of the original's words
VAGUE_TOLERANCE = 0.15  # of the original's vague terms
REPETITION_TOLERANCE = 1.0  # points
REPETITIVE = 10.0  # percent of 4-grams, above which captions are flagged as looping

METRICS = {
    "chair_s": Metric("CHAIRs", -1),
    "chair_i": Metric("CHAIRi", -1),
    "recall": Metric("Recall", 1),
    "recall_without_person": Metric("Recall without person", 1),
    "f1": Metric("F1", 1),
    "objects": Metric("Objects a caption", 0),
    "words": Metric("Words a caption", 0),
    "repetition": Metric("Repeated 4-grams", -1),
    "vague": Metric("Vague terms per 100 words", -1),
    "bleu": Metric("BLEU", 1),
}
_WITHOUT_LABELS = ("words", "repetition", "vague")


class Chair(KeyedBenchmark):
    """Caption each photo of `samples` under `prompt`, and count mentions by `vocabulary` against the labels.

    With `any_noun`, a run also has a verifier judge the nouns outside COCO's 80. If no photo has labels, the verifier
    judges every noun, and its counts take the place of CHAIR and recall.
    """

    name = "chair"
    metrics = METRICS
    headline: tuple[str, ...] = ("chair_s", "chair_i")

    def __init__(
        self,
        samples: Sequence[Sample],
        data: str = "photos",
        *,
        vocabulary: Vocabulary | None = None,
        prompt: str = defaults.PROMPT,
        any_noun: bool = True,
    ) -> None:
        self._labelled = not any_noun or any(sample.objects is not None for sample in samples)
        if self._labelled:
            require_labels(samples, "CHAIR")
        refuse_duplicates(((sample.image_id, sample.where) for sample in samples), "image id")
        super().__init__([Question(s.image_id, s.image, s.image_id, prompt, private=s.private) for s in samples], data)
        self._samples, self._vocabulary = {s.image_id: s for s in samples}, vocabulary or coco_vocabulary()
        self._captions: dict[tuple[str, str], Caption] = {}
        self.details = {"vocabulary": self._vocabulary.name, "unfinished last sentence": "kept"}
        if detectors := sorted({sample.labelled_by for sample in samples if sample.labelled_by}):
            self.details["labels"] = f"not people's, but made by {' and '.join(detectors)}"
        self._any_noun = any_noun
        self._nouns: VerifiedNouns | None = None

    def verified(self, arms: Mapping[str, Answers], checker: Checker, folder: Path) -> Benchmark:
        if not self._any_noun:
            return self
        whole = copy.copy(self)
        whole._nouns = VerifiedNouns(checker, self.questions, arms, folder, self._labelled)
        whole.details = self.details | {JUDGED_BY: checker.description}
        if self._labelled:
            whole.metrics = METRICS | whole._nouns.metrics
        else:
            whole.metrics = whole._nouns.metrics | {name: METRICS[name] for name in _WITHOUT_LABELS}
            whole.headline = ("denied",)
        return whole

    def count(self, arms: Mapping[str, Answers]) -> dict[str, tuple[Counts, Counts]]:
        counts = super().count(arms)
        if not self._nouns:
            return counts
        joined = {name: {**counts[name][0], **self._nouns.count(answers)} for name, answers in arms.items()}
        return {name: (own, next(iter(joined.values()))) for name, own in joined.items()}

    def count_one(self, answers: Answers) -> Counts:
        rows = []
        for sample in self._asked():
            caption, truth = self._caption(sample, answers), sample.objects or frozenset()
            verdicts = Counter(mention.verdict for mention in caption.mentions)
            found, words = caption.named("present"), english.words(caption.text)
            repeated, fourgrams = repeated_fourgrams(words)
            references = [english.words(text) for text in sample.captions]
            rows.append(
                {
                    "captions": 1,
                    "false_captions": verdicts["hallucinated"] > 0,
                    "mentions": verdicts["hallucinated"] + verdicts["present"],
                    "false_mentions": verdicts["hallucinated"],
                    "named": len(found | caption.named("hallucinated")),
                    "found": len(found),
                    "true": len(truth),
                    "found_things": len(found - {"person"}),
                    "true_things": len(truth - {"person"}),
                    "words": len(words),
                    "repeated": repeated,
                    "fourgrams": fourgrams,
                    "vague": vague_terms(words),
                    "bleu": mean_bleu(words, references) if references else 0.0,
                    "referenced": bool(references),
                }
            )
        return tabulate(rows)

    def formula(self, sums: Counts) -> dict[str, Array]:
        scores = {
            "chair_s": ratio(sums["false_captions"], sums["captions"]),
            "chair_i": ratio(sums["false_mentions"], sums["mentions"].clip(min=1)),
            "recall": ratio(sums["found"], sums["true"]),
            "recall_without_person": ratio(sums["found_things"], sums["true_things"]),
            "f1": ratio(2 * sums["found"], sums["named"] + sums["true"]),
            "objects": ratio(sums["named"], sums["captions"], 1),
            "words": ratio(sums["words"], sums["captions"], 1),
            "repetition": ratio(sums["repeated"], sums["fourgrams"].clip(min=1)),
            "vague": ratio(sums["vague"], sums["words"].clip(min=1)),
            "bleu": ratio(sums["bleu"], sums["referenced"]),
        } | (self._nouns.formula(sums) if self._nouns else {})
        return {name: scores[name] for name in self.metrics if name in scores}

    def annotate(self, arm: ArmScores, answers: Answers, original: Answers) -> None:
        invented: Counter[str] = Counter()
        found: Counter[str] = Counter()
        lost: Counter[str] = Counter()
        for question, sample in zip(self.questions, self._asked(), strict=True):
            if self._nouns and not self._labelled:
                before, after = (self._nouns.caption(question, texts) for texts in (original, answers))
            else:
                before, after = self._caption(sample, original), self._caption(sample, answers)
            invented.update(sorted(after.named("hallucinated")))
            found.update(sorted(after.named("present")))
            lost.update(sorted(before.named("present") - after.named("present")))
            if bool(before.named("hallucinated")) != bool(after.named("hallucinated")):
                arm.changed.append(
                    ChangedPhoto(
                        image_id=sample.image_id,
                        outcome="broken" if after.named("hallucinated") else "fixed",
                        original=before,
                        edited=after,
                    )
                )
        arm.invented, arm.found, arm.lost = (dict(counts.most_common()) for counts in (invented, found, lost))
        if (repetition := arm.scores["repetition"] or 0) > REPETITIVE:
            arm.warnings.append(
                f"The captions are repetitive: {repetition:.0f}% of their 4-grams repeat an earlier one."
            )
        if arm.differences:
            self._weigh(arm, answers, original)

    def _weigh(self, arm: ArmScores, answers: Answers, original: Answers) -> None:
        """Settle the verdict in the light of what the arm gave up."""
        found, scores = arm.differences, arm.scores
        if found["repetition"].change < 0:
            # Loops pad a caption's length and dilute its errors, so an arm that loops less is judged without them.
            before, after = (self.count_one({k: without_loops(t) for k, t in s.items()}) for s in (original, answers))
            scores = totals(after, self.formula)
            unlooped = differences(before, after, self.formula, {name: self.metrics[name] for name in scores})
            found = found | {name: unlooped[name] for name in ("words", "vague")}
            if self._labelled and found["chair_i"].verdict == WORSE and unlooped["chair_i"].verdict != WORSE:
                found["chair_i"].verdict = NO_CHANGE
                arm.verdict = overall([found[name].verdict for name in self.headline])
                arm.warnings.append("CHAIRi is higher only because the baseline's loops repeat true objects.")
        if _says_less(found, scores):
            for name in self.headline:
                if found[name].verdict == BETTER:
                    found[name].verdict = SAYING_LESS
            arm.verdict = SAYING_LESS if arm.verdict == BETTER else WORSE  # else it gains nothing by saying less

    def _asked(self) -> list[Sample]:
        return [self._samples[question.id] for question in self.questions]

    def _caption(self, sample: Sample, answers: Answers) -> Caption:
        key = (sample.image_id, answers[sample.image_id])
        if key not in self._captions:
            verdicts: dict[str, Verdict] = dict.fromkeys(sample.unsure, "unsure")
            verdicts |= dict.fromkeys(sample.objects or (), "present")
            mentions = [
                replace(m, verdict=verdicts.get(m.object, "hallucinated")) for m in self._vocabulary.find(key[1])
            ]
            self._captions[key] = Caption(text=key[1], mentions=mentions)
        return self._captions[key]


def _says_less(found: Mapping[str, Difference], scores: Mapping[str, float | None]) -> bool:
    """Whether an arm detectably finds less, or finds no more and is shorter, vaguer or more repetitive."""
    recalls = [found[name] for name in ("recall", "recall_without_person", "confirmed") if name in found]
    if any(recall.verdict == WORSE for recall in recalls):
        return True
    if any(recall.change > 0 for recall in recalls) and all(recall.change >= 0 for recall in recalls):
        return False
    words, vague, repetition = found["words"], found["vague"], found["repetition"]
    return (
        (words.high < 0 and -words.change > LENGTH_TOLERANCE * ((scores["words"] or 0) - words.change))
        or (vague.low > 0 and vague.change > VAGUE_TOLERANCE * ((scores["vague"] or 0) - vague.change))
        or (repetition.low > 0 and repetition.change > REPETITION_TOLERANCE)
    )
