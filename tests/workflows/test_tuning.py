import json
from dataclasses import replace
from statistics import median

import pytest
from made_up import write_dataset

import hime_core as hime
from hime_core.analysis.calibration import Calibration
from hime_core.editing.provenance import Measurement
from hime_core.evaluation.results import ArmScores
from hime_core.evaluation.runner import evaluate
from hime_core.judging.detection import Detection
from hime_core.objects.vocabulary import coco_vocabulary
from hime_core.workflows.guards import caption_losses
from hime_core.workflows.screening import Screen, Shift
from hime_core.workflows.trials import Trials
from hime_core.workflows.tune import split
from hime_ui.wording import outcome


def test_a_plain_folder_becomes_a_tuned_profile_and_a_second_run_repeats_nothing(
    cli, tiny_folder, tmp_path, monkeypatch
):
    (tmp_path / "photos").mkdir()
    write_dataset(tmp_path / "photos", seed=4, count=10)
    out = tmp_path / "mine.safetensors"
    command = ["tune", tmp_path / "photos", "--out", out, "--model", tiny_folder, "--detector", "none"]
    first = json.loads(cli(*command, "--finalists", 1, "--json"))
    profile = hime.Profile.load(out)
    assert (len(profile.provenance.photos), first["measured"]["photos"]) == (7, 3)
    assert profile.edit("grounded").setting.model_dump(mode="json") == first["setting"]
    assert profile.edit("grounded").measured.edited == first["measured"]["edited"]
    assert {"denied", "confirmed"} < first["measured"]["edited"].keys()
    assert profile.pair_styles == ["own"]
    monkeypatch.setattr("hime_core.engine.generate.Engine.decode", None)
    monkeypatch.delattr("hime_core.methods.grounded.training.read_log_probs")
    again = cli(*command, "--finalists", 1)
    assert ("No setting beats the original" in again) != first["beats_original"]


@pytest.mark.parametrize("method", ["hime", "nullu"])
def test_the_papers_methods_are_searched_over_their_own_choices(vlm, profile, held_out_file, tmp_path, method):
    tuned = hime.tune(vlm, profile, hime.read_dataset(held_out_file)[:2], tmp_path, method, finalists=1)
    tried = " ".join(
        json.loads(line)["setting"] for line in next(tmp_path.glob("*/screening.jsonl")).read_text().splitlines()
    )
    assert all(choice in tried for choice in ("pairs=given", "pairs=add", "k=1 ", "strength=0.25"))
    assert ("sink=drop" in tried and "target=down" in tried) == (method == "hime")
    assert tuned.setting(method) == tuned.provenance.tuned[method].setting
    assert tuned.setting(method, paper=True) == profile.setting(method)


def test_screening_finds_no_shift_at_strength_zero_and_more_as_it_grows(vlm, profile, samples, tmp_path):
    calibration = Calibration(vlm, samples, "Describe.", coco_vocabulary(), seed=0)
    screen = Screen(calibration, [sample.hallucinated for sample in samples], tmp_path / "journal")
    none, weak, strong = (screen(profile.edit("random", strength=s, weighting="uniform")) for s in (0, 0.3, 1))
    assert none == (1, 1, 1, 0)
    assert 0 < weak.kl < strong.kl


@pytest.mark.parametrize(
    ("change", "kept"),
    [
        ({"recall_without_person": 29.1, "words": 46, "repetition": 2.9, "vague": 1.1}, True),
        ({"recall_without_person": 28.9}, False),
        ({"words": 44}, False),
        ({"words": 56}, False),
        ({"repetition": 3.1}, False),
        ({"vague": 1.2}, False),
    ],
)
def test_a_setting_must_keep_recall_length_and_fluency(change, kept):
    scores = {"recall_without_person": 30, "words": 50, "repetition": 2, "vague": 1}
    assert bool(caption_losses(ArmScores(name="a", scores=scores), ArmScores(name="b", scores=scores | change))) != kept


@pytest.mark.parametrize(
    ("before", "after", "lost", "avoided"),
    [(42, 22, 24, True), (42, 35, 7, False), (9, 0, 9, False), (15, 11, 6, False)],
)
def test_a_setting_must_go_on_naming_each_common_object(before, after, lost, avoided):
    scores = {"confirmed": 700, "words": 50, "repetition": 2, "vague": 1}
    original = ArmScores(name="a", scores=scores, found={"table": before})
    edited = ArmScores(name="b", scores=scores, found={"table": after}, lost={"table": lost})
    assert caption_losses(original, edited) == ['it avoids "table"'] * avoided


def test_copies_of_a_photo_never_land_on_both_sides_of_the_split(samples):
    fitting, tuning = split([*samples, *(replace(s, image_id=f"copy of {s.image_id}") for s in samples)])
    assert (len(fitting), len(tuning)) == (12, 2)
    assert not {sample.image for sample in fitting} & {sample.image for sample in tuning}


@pytest.mark.parametrize("harm", [{"absent": 1.2}, {"present": 0.9}, {"vague": 1.5}, {"kl": 0.5}])
def test_screening_prefers_the_edit_that_does_less_harm(harm):
    shift = Shift(absent=0.8, present=1, vague=1, kl=0.1)
    assert shift.loss < shift._replace(**harm).loss


@pytest.mark.parametrize(("chair_s", "accuracy", "wins"), [(10, 0, True), (30, 0, False), (10, -5, False)])
def test_a_winner_hallucinates_less_and_answers_questions_as_well(
    vlm, profile, held_out_file, tmp_path, monkeypatch, one_candidate, chair_s, accuracy, wins
):
    def with_these_scores(*arguments, **options):
        """A model with random weights says nothing that could decide the matter."""
        results = evaluate(*arguments, **options)
        original = results.arms[0]
        original.scores |= {"chair_s": 20}
        for arm in results.arms[1:]:
            arm.scores = original.scores | {"chair_s": chair_s}
            results.arms[0].found = {}
            if "accuracy" in arm.differences:
                arm.differences["accuracy"].change = accuracy
        return results

    monkeypatch.setattr("hime_core.workflows.trials.evaluate", with_these_scores)
    tuned = hime.tune(vlm, profile, hime.read_dataset(held_out_file)[:2], tmp_path, "nullu", finalists=1)
    assert tuned.provenance.tuned["nullu"].beats_original == wins
    assert tuned.default_method == ("nullu" if wins else "grounded")
    assert bool(tuned.provenance.tuned["nullu"].losses) == bool(accuracy)


def test_grounded_is_weakened_until_it_loses_nothing(vlm, profile, held_out_file, tmp_path, monkeypatch):
    monkeypatch.setattr(Measurement, "invented_share", 0.5)
    monkeypatch.setattr(Trials, "losses", lambda self, edit, photos: ["it loops"] * (edit.setting.strength > 0.8))
    photos = hime.read_dataset(held_out_file)[:1]
    tuned = hime.tune(vlm, profile, photos, tmp_path).provenance.tuned["grounded"]
    assert (tuned.setting.strength, tuned.beats_original) == (0.7, True)
    closest = hime.tune(vlm, profile, photos, tmp_path, finalists=1).provenance.tuned["grounded"]
    assert outcome(closest).startswith("No setting beats") and outcome(closest).endswith("Its cost: it loops.")


def test_tuning_calibrates_the_marks_of_a_model_that_has_no_calibration(
    vlm, profile, held_out_file, tmp_path, monkeypatch, one_candidate
):
    photos = hime.read_dataset(held_out_file)[:3]
    captions, marked = vlm.caption([photo.image for photo in photos], max_new_tokens=256), []
    for photo, text in zip(photos, captions, strict=True):  # labels that agree with the model's answers
        mentions = hime.check(hime.Checker(vlm, detector=None), photo.image, text).mentions
        marked.append({m.object: m.confidence for m in mentions if m.object in coco_vocabulary().categories})
    middle = median(confidence for known in marked for confidence in known.values())
    labels = [frozenset(name for name, confidence in known.items() if confidence > middle) for known in marked]
    photos = [replace(photo, objects=objects) for photo, objects in zip(photos, labels, strict=True)]
    hime.tune(vlm, profile, photos, tmp_path, "nullu").save(tmp_path / "tuned")
    tuned = hime.Profile.load(tmp_path / "tuned")
    assert tuned.provenance.marks.claims == sum(map(len, marked))
    compared = hime.compare(vlm, photos[0].image, tuned.edit(), Detection({}), max_new_tokens=256)
    assert not any("uncalibrated" in mention.reason for mention in compared.original.mentions)
    assert compared.original.named("present") & labels[0]
    monkeypatch.delattr("hime_core.judging.signals.answers")
    assert hime.tune(vlm, profile, photos, tmp_path, "nullu").provenance.marks == tuned.provenance.marks
