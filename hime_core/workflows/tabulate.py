"""Running the paper's whole comparison on one model."""

from collections import Counter
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from hime_core.common import defaults
from hime_core.common.errors import HimeError
from hime_core.common.files import PathLike
from hime_core.common.keys import file_digest
from hime_core.data.datasets import Sample, require_labels
from hime_core.engine.arms import Arm, traits_of
from hime_core.engine.vlm import VLM
from hime_core.evaluation.chair import Chair
from hime_core.evaluation.costs import costs, hardware
from hime_core.evaluation.runner import evaluate, named_arms, read_answers
from hime_core.evaluation.table import SAMPLES, Row, Table, draw_samples, spreads
from hime_core.judging.checker import Checker
from hime_core.methods import METHODS, table_arms
from hime_core.methods.naming import ADAPTED
from hime_core.models.known import preset
from hime_core.objects.vocabulary import Vocabulary
from hime_core.profile import Profile
from hime_core.workflows.arm_tuning import tuned_arms


def tabulate(
    vlm: VLM,
    profile: Profile,
    photos: Sequence[Sample],
    out: PathLike,
    arms: Sequence[str] | None = None,
    *,
    data: str = "photos",
    samples: int = SAMPLES,
    sample_size: int | None = None,
    seed: int = 0,
    tuning_photos: Sequence[Sample] = (),
    timed_photos: int = defaults.TIMED_PHOTOS,
    prompt: str = defaults.PROMPT,
    max_new_tokens: int = defaults.NEW_TOKENS,
    batch_size: int = defaults.BATCH_SIZE,
    vocabulary: Vocabulary | None = None,
    any_noun: bool = True,
    checker: Checker | None = None,
) -> Table:
    """Score each arm on several random samples of photos, and measure what it costs.

    Args:
        vlm: The model.
        profile: Its profile.
        photos: Labelled photos, from which the samples are drawn.
        out: A run folder, as for `evaluate`. The same call resumes.
        arms: Written as for `Profile.arm`. By default those of the paper's Table 1, and ours.
        data: What the table calls the photos.
        samples: How many samples. They share no photo.
        sample_size: By default 500, or as many as the photos allow.
        seed: For drawing the samples.
        tuning_photos: Other labelled photos, on which each arm tries two more settings. That run goes beside `out`.
        timed_photos: How many photos each arm captions one at a time, for its cost. With 0 there are no costs.
        prompt: What the model is asked.
        max_new_tokens: The longest caption.
        batch_size: The most photos that are captioned between two saves.
        vocabulary: What counts as a mention. By default ours.
        any_noun: Have the checker judge the nouns outside COCO's 80.
        checker: By default the unedited model, with no detector.
    """
    out, texts = Path(out), arms or table_arms(profile.methods, preset(vlm.identity.family).beams)
    drawn = draw_samples(photos, samples, sample_size, seed)
    ids = {photo.image_id for sample in drawn for photo in sample}
    used = [photo for photo in photos if photo.image_id in ids]
    require_labels(used, "The table")
    chair = Chair(used, data, vocabulary=vocabulary, prompt=prompt, any_noun=any_noun)
    chosen = {profile.arm(text): list[Arm]() for text in texts}
    if tuning_photos:
        _require_apart(used, tuning_photos)
        tuning = Chair(tuning_photos, "tuning photos", vocabulary=vocabulary, prompt=prompt, any_noun=False)
        chosen = tuned_arms(vlm, profile, texts, tuning, Path(f"{out.resolve()}-tuning"), max_new_tokens)
    checker = checker or Checker(vlm, profile.provenance.marks, None, persist=not any(p.private for p in used))
    results = evaluate(
        vlm, profile, chair, out, list(chosen), max_new_tokens=max_new_tokens, batch_size=batch_size, checker=checker
    )

    shown, saved = named_arms(list(chosen), 1), read_answers(out)
    answers, titles = {name: saved[name] for name in shown}, _titles(shown)
    readable = chair.only({q.image for q in chair.questions if q.id in saved["original"]}).verified(
        answers, checker, out
    )
    places = {question.id: place for place, question in enumerate(readable.questions)}
    kept = [[photo.image_id for photo in sample if photo.image_id in places] for sample in drawn]
    if not all(kept):
        raise HimeError("No photo of one of the samples can be read.")
    counts, scored = readable.count(answers), {arm.name: arm for arm in results.arms}
    rows = [
        Row(
            title=titles[name],
            arm=name,
            baseline=titles[results.baseline(scored[name]).name] if scored[name].differences else None,
            verdict=scored[name].verdict,
            scores=spreads(counts[name][0], readable.formula, [[places[key] for key in own] for own in kept]),
        )
        for name in shown
    ]
    details = {name: value for name, value in results.details.items() if name != "beams"} | {"seed": seed}
    details["tuning photos"] = len(tuning_photos)
    if timed := [question.photo_prompt for question in readable.questions[:timed_photos]]:
        details |= {"timed photos": len(timed), "timed on": hardware(vlm)}
        for row, cost in zip(
            rows, costs(vlm, [*shown.values()], timed, max_new_tokens, out / "costs.jsonl"), strict=True
        ):
            row.seconds, row.gigabytes = cost
    tried = {arm.name: [other.name for other in others] for arm, others in chosen.items() if others[1:]}
    return Table(
        model=vlm.name, data=data, rows=rows, samples=kept, details=details, tuning=tried, versions=_versions()
    )


def _require_apart(photos: Sequence[Sample], tuning_photos: Sequence[Sample]) -> None:
    digests = {file_digest(photo.image) for photo in tuning_photos}
    if shared := [photo.image.name for photo in photos if file_digest(photo.image) in digests]:
        raise HimeError(
            f"{len(shared)} of the table's photos, such as {shared[0]}, are also tuning photos; use others."
        )


def _titles(arms: dict[str, Arm]) -> dict[str, str]:
    """Arms that differ only in their parameters keep their whole names."""
    titles = {}
    for name, arm in arms.items():
        traits = traits_of(arm.decoder)
        parts = [METHODS[arm.edit.setting.method].title] if arm.edit else []
        parts += [(traits.title or type(arm.decoder).__name__) + f" {ADAPTED}" * traits.adapted] if arm.decoder else []
        title = " + ".join(parts) or ("Beam search" if (arm.beams or 1) > 1 else "Greedy")
        titles[name] = f"{title}, {arm.beams} beams" if (arm.beams or 1) > 1 else title
    uses = Counter(titles.values())
    return {name: title if uses[title] == 1 else name for name, title in titles.items()}


def _versions() -> dict[str, str]:
    found = {name: version(name) for name in ("torch", "transformers")}
    try:
        return found | {"hime-studio": version("hime-studio")}
    except PackageNotFoundError:  # it is run from a checkout
        return found
