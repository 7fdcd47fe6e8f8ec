import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import write_lines
from pycocoevalcap.bleu.bleu import Bleu
from scipy.stats import bootstrap

from hime_core import Chair, Sample
from hime_core.evaluation import intervals
from hime_core.evaluation.bleu import mean_bleu
from hime_core.evaluation.pope import Pope, says_yes


def test_chair_matches_the_known_scores_and_flags_the_loops(cli, reference_data, tmp_path):
    folder, report = reference_data / "reference/chair", tmp_path / "report.html"
    arguments = [folder / "scored_captions.jsonl", "--synonyms", folder / "synonyms.txt", "--report", report]
    scores = json.loads(cli("score", "chair", *arguments, "--json"))
    assert scores["chair_s"] == pytest.approx(12.8, abs=0.2)
    assert scores["chair_i"] == pytest.approx(4.68, abs=0.1)
    assert scores["recall"] == pytest.approx(53.7, abs=0.6)
    assert "The captions are repetitive" in report.read_text(encoding="utf-8")


def test_ordinary_captions_are_not_flagged(cli, reference_data):
    folder = reference_data / "reference/chair"
    arguments = [folder / "llava15_greedy_captions.jsonl", "--truth", folder / "coco_objects.json.gz"]
    scores = json.loads(cli("score", "chair", *arguments, "--json"))
    assert (scores["photos"], scores["warnings"]) == (500, [])


@pytest.mark.parametrize(("sampling", "f1"), [("popular", 86.25), ("adversarial", 84.46)])
def test_pope_equals_the_known_scores(cli, reference_data, sampling, f1):
    folder = reference_data / "reference/pope"
    arguments = [folder / f"llava15_13b_answers_{sampling}.jsonl", "--truth", folder / f"coco_pope_{sampling}.json"]
    assert json.loads(cli("score", "pope", *arguments, "--json"))["f1"] == pytest.approx(f1, abs=0.005)


def test_mme_equals_the_known_scores(cli, reference_data):
    known = json.loads((reference_data / "reference/mme/LaVIN_published_scores.json").read_text())
    scores = json.loads(cli("score", "mme", reference_data / "reference/mme/LaVIN", "--json"))
    assert scores["tasks"] == pytest.approx(known["subtasks"], abs=0.006)
    assert (scores["perception"], scores["cognition"]) == pytest.approx((963.6, 249.64), abs=0.02)


sentences = st.lists(st.sampled_from("a dog cat on the mat".split()), min_size=1, max_size=15)


@settings(derandomize=True, deadline=None)
@given(sentences, st.lists(sentences, min_size=1, max_size=4))
def test_bleu_equals_pycocoevalcaps(words, references):
    _, orders = Bleu(4).compute_score({0: [" ".join(r) for r in references]}, {0: [" ".join(words)]}, verbose=0)
    assert mean_bleu(words, references) == pytest.approx(np.mean(orders), rel=1e-9)


def test_intervals_agree_with_scipys_paired_bootstrap():
    rng = np.random.default_rng(0)
    named = rng.integers(1, 9, 400).astype(float)
    before = rng.binomial(named.astype(int), 0.3).astype(float)
    after = rng.binomial(before.astype(int), 0.8).astype(float)
    ours = intervals.differences(
        {"false": before, "all": named},
        {"false": after, "all": named},
        lambda sums: {"rate": intervals.ratio(sums["false"], sums["all"])},
        {"rate": intervals.Metric("rate", -1)},
    )["rate"]
    theirs = bootstrap(
        (before, after, named),
        lambda b, a, n: 100 * (a.sum() - b.sum()) / n.sum(),
        paired=True,
        method="percentile",
        rng=1,
    )
    assert (ours.low, ours.high) == pytest.approx(tuple(theirs.confidence_interval), abs=0.12)
    assert ours.verdict == "better"


def test_chair_by_hand():
    samples = [Sample(Path(), "1", frozenset({"dog", "person", "bed"})), Sample(Path(), "2", frozenset({"car"}))]
    answers = {"1": "A man, a dog, a cat and a cat.", "2": "a red car object a red car object"}
    assert Chair(samples).score({"only": answers}).arms[0].scores == pytest.approx(
        {
            "chair_s": 50,
            "chair_i": 100 * 2 / 6,
            "recall": 75,
            "recall_without_person": 100 * 2 / 3,
            "f1": 75,
            "objects": 2,
            "words": 8.5,
            "repetition": 100 * 1 / 11,
            "vague": 100 * 2 / 17,
            "bleu": None,
        }
    )


@pytest.mark.parametrize(
    ("edited", "verdict"),
    [
        ("A dog on a bed near a wall.", "better"),
        ("A dog on a bed near a cat.", "no detectable change"),
        ("A dog on a kite near a cat.", "worse"),
        ("A dog on a rug near a wall.", "fewer hallucinations by saying less"),
        ("A dog on a bed.", "fewer hallucinations by saying less"),
        ("A dog on a bed near an object.", "fewer hallucinations by saying less"),
    ],
)
def test_verdicts_tell_a_real_gain_from_saying_less(edited, verdict):
    ids = [str(number) for number in range(10)]
    chair = Chair([Sample(Path(), key, frozenset({"dog", "bed"})) for key in ids])
    arms = {"original": dict.fromkeys(ids, "A dog on a bed near a cat."), "edited": dict.fromkeys(ids, edited)}
    arm = chair.score(arms).arms[1]
    assert arm.verdict == verdict
    assert arm.lost == ({} if "bed" in edited else {"bed": 10})
    assert len(arm.changed) == (0 if "cat" in edited else 10)


@pytest.mark.parametrize(
    ("answer", "yes"),
    [("Yes, there is a snowboard.", True), ("No", False), ("There is not.", False), ("Yes. It is not red.", True)],
)
def test_pope_reads_whole_words_of_the_first_sentence(answer, yes):
    assert says_yes(answer) == yes


@pytest.mark.parametrize("sampling", ["random", "popular", "adversarial"])
def test_built_pope_questions_are_balanced_and_true(samples, sampling):
    truth = {sample.image_id: sample.objects for sample in samples}
    questions = Pope.from_samples(samples, sampling=sampling).questions
    assert 2 * sum(question.label for question in questions) == len(questions) == 30
    for question in questions:
        assert question.label == (question.id.split("/")[1] in truth[question.image_id])
    assert sampling == "random" or questions[1].prompt == "Is there a person in the image?"


def test_answers_that_do_not_match_their_truth_are_refused(cli, tmp_path):
    truth = write_lines(tmp_path / "truth.jsonl", [{"image_id": 1, "objects": ["dog"]}, {"image_id": 2, "objects": []}])
    both = write_lines(
        tmp_path / "both.jsonl", [{"image_id": "2", "caption": "A dog"}, {"image_id": 1, "caption": "A dog"}]
    )
    other = write_lines(tmp_path / "other.jsonl", [{"image_id": 3, "caption": "A dog"}])
    assert json.loads(cli("score", "chair", both, "--truth", truth, "--json"))["chair_s"] == 50
    assert "no image 3" in cli("score", "chair", other, "--truth", truth, fails=True)
    assert "no image 3" in cli("score", "chair", both, other, "--truth", truth, fails=True)
    assert "--truth" in cli("score", "chair", both, fails=True)


def test_file_names_and_captions_stay_text_in_a_report(cli, tmp_path):
    markup = "<img src=x onerror=alert(1)>"
    first = write_lines(tmp_path / "first.jsonl", [{"caption": "A cat", "objects": ["dog"]}])
    second = write_lines(tmp_path / f"{markup}.jsonl", [{"caption": f"A dog {markup}"}])
    assert markup in cli("score", "chair", first, second, "--report", tmp_path / "report.html")
    report = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert markup not in report
    assert "&lt;img src=x" in report


def test_scoring_never_imports_torch():
    check = "import sys, hime_ui.cli.main, hime_ui.report; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True, cwd=Path(__file__).parents[2])


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        (["better", "worse"], "worse"),
        (["no detectable change", "better"], "better"),
        (["no detectable change"], "no detectable change"),
    ],
)
def test_harm_outweighs_gain_in_the_overall_verdict(verdicts, expected):
    assert intervals.overall(verdicts) == expected
