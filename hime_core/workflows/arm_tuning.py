"""The same small tuning budget for every arm of a table: its own setting, and two others."""

from collections.abc import Sequence
from pathlib import Path

from hime_core.engine.arms import Arm, traits_of
from hime_core.engine.vlm import VLM
from hime_core.evaluation.chair import Chair
from hime_core.evaluation.intervals import BETTER
from hime_core.evaluation.runner import evaluate, read_answers
from hime_core.profile import Profile

_STRENGTHS = (0.5, 0.75)  # of an edit's own


def candidates(profile: Profile, text: str) -> list[Arm]:
    """The arm itself comes first. A parameter that `text` gives is not tuned."""
    arm, given = profile.arm(text), {word.partition("=")[0] for word in text.split()}
    changes = traits_of(arm.decoder).alternatives
    if arm.edit and not arm.decoder:
        changes = tuple(f"strength={share * arm.edit.setting.strength:g}" for share in _STRENGTHS)
    return [arm, *(profile.arm(f"{text} {change}") for change in changes if change.partition("=")[0] not in given)]


def tuned_arms(
    vlm: VLM, profile: Profile, texts: Sequence[str], chair: Chair, work: Path, tokens: int
) -> dict[Arm, list[Arm]]:
    """Each chosen arm, with all that were tried. A setting changes only for one whose verdict beside it is `better`."""
    tried = [candidates(profile, text) for text in texts]
    evaluate(vlm, profile, chair, work, [arm for own in tried if own[1:] for arm in own], max_new_tokens=tokens)
    answers, chosen = read_answers(work), {}
    readable = chair.only({q.image for q in chair.questions if q.id in answers["original"]})
    for own in tried:
        scored = readable.score({arm.name: answers[arm.name] for arm in own}).arms if own[1:] else []
        better = {arm.name: arm.scores["chair_i"] or 0 for arm in scored if arm.verdict == BETTER}
        chosen[min(own, key=lambda arm: better.get(arm.name, float("inf")))] = own
    return chosen
