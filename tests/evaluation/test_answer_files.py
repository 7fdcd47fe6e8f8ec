"""`hime score` on the layouts that researchers save. The files in cases/ are made up."""

import csv
import gzip
import json
import shutil
from pathlib import Path

import openpyxl
import pytest
from made_up import write_lines

import hime_core as hime

CASES = Path(__file__).with_name("cases")
ASKED = [json.loads(line) for line in (CASES / "questions.jsonl").read_text().splitlines()]


@pytest.fixture
def score(cli, tmp_path, monkeypatch):
    """Scores in a copy of the cases. Keyword arguments are further files, as lists of rows."""
    monkeypatch.chdir(shutil.copytree(CASES, tmp_path / "cases"))

    def run(arguments, fails=False, **files):
        for name, rows in files.items():
            write_lines(Path(f"{name}.jsonl"), rows)
        printed = cli("score", *arguments.split(), "--json", fails=fails)
        return printed if fails else json.loads(printed)

    return run


@pytest.mark.parametrize(
    ("arguments", "name", "value", "warning"),
    [
        ("pope gold_in_answer.jsonl --truth questions.jsonl", "accuracy", 0, None),
        ("pope gold_in_answer.jsonl", "accuracy", 0, None),
        ("pope question_in_text.jsonl", "accuracy", 100, None),
        ("chair row_numbers.jsonl --truth truth.jsonl", "chair_s", 0, None),
        ("pope thinking.jsonl --truth questions.jsonl", "accuracy", 50, "4 of 4 answers open with"),
        ("pope unclear.jsonl --truth questions.jsonl", "accuracy", 50, "2 of 4 answers have neither"),
        ("mme mme_unread", "perception", 0, "4 of 4 answers have neither"),
        ("pope right.jsonl same_again.jsonl --truth questions.jsonl", "accuracy", 100, "All 4 answers are the same"),
        ("pope capital_no.jsonl --truth questions.jsonl", "accuracy", 100, None),
        ("pope all_splits.jsonl --truth questions.jsonl", "accuracy", 100, None),
        ("chair chair_output.json", "chair_s", 50, None),
        ("pope first_half.jsonl --truth questions.jsonl", "accuracy", 100, "2 of 4"),
        ("pope right.jsonl first_half.jsonl --truth questions.jsonl", "accuracy", 100, "2 of 4"),
        ("pope blank_answer.jsonl --truth questions.jsonl", "accuracy", 75, "1 of 4 answers are blank"),
        ("chair blank_caption.jsonl --truth truth.jsonl", "chair_s", 0, "1 of 2 answers are blank"),
        ("mme mme_jpg mme_txt", "perception", 200, "leave out 13"),
        ("mme lmms_samples_mme.jsonl", "perception", 200, "leave out 13"),
        ("pope lmms_samples_pope.jsonl", "accuracy", 100, None),
        ("pope lmms_samples_pope.jsonl sheet.tsv --truth questions.jsonl", "accuracy", 100, "the same"),
        ("pope right.jsonl --truth hub_questions.jsonl", "accuracy", 100, None),
        ("chair amber_style.jsonl --truth truth.jsonl", "chair_s", 0, None),
        ("pope sheet.tsv", "accuracy", 100, None),
        ("chair run_answers.jsonl --truth truth.jsonl", "chair_s", 0, "edit: All 2 answers"),
        ("chair vocabulary.jsonl", "chair_s", 0, None),
        ("chair vocabulary.jsonl", "recall", 100, None),
    ],
)
def test_each_layout_gets_its_right_score(score, arguments, name, value, warning):
    scores = score(arguments)
    assert {arm[name] for arm in scores.get("arms", [scores])} == {value}
    assert warning in " ".join(scores["warnings"]) if warning else not scores["warnings"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"prompt": "Is there a wall in the image?"}, "this answers 'Is there a wall"),
        ({"image": "555.jpg"}, "about the photo 555.jpg"),
        ({"label": "no"}, "one right answer"),
        ({"question_id": 9}, "no question 9"),
        ({"question_id": 2}, "already given"),
        ({"text": ["Yes", "No"]}, "must be one text"),
    ],
)
def test_an_answer_to_another_question_is_refused(score, change, cause):
    rows = [{"question_id": q["question_id"], "text": q["label"]} for q in ASKED]
    assert cause in score("pope a.jsonl --truth questions.jsonl", fails=True, a=[rows[0] | change, *rows[1:]])
    assert "this answers" in score("pope other_split.jsonl --truth questions.jsonl", fails=True)


@pytest.mark.parametrize("rival", ["response", "my_model"])
def test_two_possible_replies_are_named_and_one_can_be_chosen(score, rival):
    rows = [{"question_id": q["question_id"], "answer": q["label"], rival: "Yes"} for q in ASKED]
    error = score("pope a.jsonl --truth questions.jsonl", fails=True, a=rows)
    assert all(word in error for word in ("`answer`", f"`{rival}`", "--field"))
    assert score(f"pope a.jsonl --truth questions.jsonl --field {rival}")["accuracy"] == 50
    assert "none of the files" in score("pope right.jsonl --truth questions.jsonl --field typo", fails=True)


def test_two_possible_photos_or_captions_are_named_and_one_can_be_chosen(score):
    rows = [{"image_id": 7, "image": "val/COCO_val2014_000000000008.jpg", "caption": "A cat."}]
    assert "`image_id` and `image`" in score("chair a.jsonl --truth truth.jsonl", fails=True, a=rows)
    assert score("chair a.jsonl --truth truth.jsonl --field image")["chair_s"] == 0
    assert score("chair a.jsonl --truth truth.jsonl --field photo=image_id")["chair_s"] == 100
    rows = [{"image_id": 8, "caption": "A cat.", "generated_caption": "A dog."}]
    assert "`caption` or `generated_caption`" in score("chair a.jsonl --truth truth.jsonl", fails=True, a=rows)


def test_a_photo_is_found_by_the_name_that_the_dataset_has_for_it(score):
    truth = [{"image": f"img/{name}.jpg", "image_id": key, "objects": [name]} for key, name in ((3, "cat"), (4, "dog"))]
    assert (
        score("chair a.jsonl --truth t.jsonl", t=truth, a=[{"image": "x\\dog.jpg", "text": "A dog"}])["recall"] == 100
    )
    assert "has no image" in score("chair a.jsonl --truth t.jsonl", fails=True, a=[{"image": "3.jpg", "text": "A cat"}])


def test_llavas_one_file_gets_a_score_for_each_split_and_their_mean(score):
    splits = {"adversarial": ASKED, "random": ASKED[:2], "popular": ASKED[:1:-1]}
    joined, answers = [], []
    Path("coco").mkdir()
    for place, (split, questions) in enumerate(splits.items()):
        questions = [q | {"question_id": n} for n, q in enumerate(questions, start=1)]
        write_lines(Path(f"coco/coco_pope_{split}.json"), questions)
        for q in questions:
            joined.append(q | {"question_id": place * 10**7 + q["question_id"], "category": split})
            prompt, reply = f"{q['text']}\nAnswer with one word.", "Yes" if split == "random" else q["label"]
            answers.append({"question_id": joined[-1]["question_id"], "prompt": prompt, "text": reply})
    bare = [{name: value for name, value in q.items() if name != "label"} for q in joined]
    hub = [q | {"question_id": q["question_id"] % 10**7} for q in joined]
    for truth in ("joined.jsonl", "bare.jsonl", "hub.jsonl", "coco"):
        scores = score(f"pope a.jsonl --truth {truth}", a=answers, joined=joined, bare=bare, hub=hub)
        assert scores["accuracy"] == pytest.approx(250 / 3), truth
        assert [(name, each["accuracy"]) for name, each in scores["splits"].items()] == [
            ("adversarial", 100),
            ("random", 50),
            ("popular", 100),
        ]
    alone = score("pope a.jsonl --truth coco/coco_pope_popular.json")
    assert (alone["accuracy"], len(alone["warnings"])) == (100, 2)


def test_a_question_of_several_splits_counts_in_each(score):
    rows = [
        {"index": 0, "answer": "Yes", "prediction": "Yes", "category": "random,popular"},
        {"index": 1, "answer": "No", "prediction": "Yes", "category": "popular"},
    ]
    assert {name: each["accuracy"] for name, each in score("pope a.jsonl", a=rows)["splits"].items()} == {
        "random": 100,
        "popular": 50,
    }


@pytest.mark.parametrize("form", ["csv", "semicolons", "utf-16", "xlsx"])
def test_a_table_scores_the_same_however_it_is_saved(score, form):
    rows = [line.split("\t") for line in Path("sheet.tsv").read_text().splitlines()]
    rows[0], rows[1][3], rows[2][3] = [name.title() for name in rows[0]], 'Yes, a "red" one;\nit flies.', "Yes"
    rows = [["Results of run 3"], [], *rows, ["", "", "", ""]]
    name = "saved.xlsx" if form == "xlsx" else "saved.csv"
    if form == "xlsx":
        book = openpyxl.Workbook()
        for row in rows:
            book.active.append([int(cell) if cell.isdigit() else cell for cell in row])
        book.save(name)
    else:
        with Path(name).open("w", newline="", encoding="utf-16" if form == "utf-16" else "utf-8-sig") as file:
            csv.writer(file, delimiter={"csv": ",", "semicolons": ";"}.get(form, "\t")).writerows(rows)
    assert score(f"pope {name}")["accuracy"] == score(f"pope {name} --truth questions.jsonl")["accuracy"] == 75


def test_mme_from_other_tools_is_checked_against_its_questions(score):
    lines = [line.split("\t") for line in Path("mme_jpg/existence.txt").read_text().splitlines()][::-1]
    kit = [{"image_path": f"existence/{p}", "question": q, "answer": a, "prediction": "Yes"} for p, q, a, _ in lines]
    assert [arm["perception"] for arm in score("mme mme_jpg a.jsonl", a=kit)["arms"]] == [200, 50]
    short = "Answer the question using a single word."
    llava = [
        {"question_id": f"existence/{p}", "prompt": q.partition("Please")[0] + short, "text": a} for p, q, a, _ in lines
    ]
    assert score("mme a.jsonl --truth mme_jpg", a=llava)["perception"] == 200
    assert "--truth" in score("mme a.jsonl", fails=True)
    assert "are not those of" in score("mme mme_jpg a.jsonl", fails=True, a=[r | {"question": "A bus?"} for r in kit])


@pytest.mark.parametrize("benchmark", ["chair", "pope"])
def test_a_runs_own_answers_score_as_the_run_did(cli, tiny, held_out_file, tmp_path, benchmark):
    options = ["--max-new-tokens", 8, "--no-any-noun", "--json"]  # scoring runs no model, so it judges no nouns
    ran = cli("evaluate", benchmark, held_out_file, "--out", tmp_path, *tiny, *options)
    assert (
        json.loads(cli("score", benchmark, tmp_path, "--truth", held_out_file, "--json"))["arms"]
        == json.loads(ran)["arms"]
    )


@pytest.mark.parametrize(
    ("files", "verdict"),
    [("before.jsonl verdict/finds_more", "better"), ("loops.jsonl verdict/no_loops", "no detectable change")],
)
def test_more_recall_and_an_end_to_looping_are_never_held_against_an_arm(score, files, verdict):
    assert score(f"chair verdict/{files}.jsonl --truth verdict/truth.jsonl")["arms"][1]["verdict"] == verdict


@pytest.mark.parametrize(("photos", "verdict"), [(9, None), (10, "no detectable change")])
def test_loops_that_diluted_an_error_do_not_make_their_end_worse(score, photos, verdict):
    text, loop = "A cat is by an object. ", "The dog sits on the bench. "
    a, b = ([{"caption": text + loop * times, "objects": ["dog", "bench"]}] * photos for times in (6, 1))
    arm = score("chair a.jsonl b.jsonl", a=a, b=b)["arms"][1]
    assert arm["differences"]["chair_i"]["change"] > 0
    assert arm["verdict"] == verdict


def test_lures_other_pair_file(tmp_path):
    (tmp_path / "COCO_train2014_000000000007.jpg").touch()
    (sample,) = hime.read_dataset(CASES / "filter_cap.json", tmp_path)
    assert (sample.image_id, sample.truthful, sample.hallucinated) == ("7", "A kite.", "A kite and a dog.")


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.jsonl.gz", gzip.compress(b"{}" * 999)[:12] + bytes(range(200, 255)), "Cannot read"),
        ("a.jsonl.gz", gzip.compress(b" " * 2**21), "more than 1 MB"),
        ("a.jsonl", b" " * 2**21, "more than 1 MB"),
        ("a.jsonl", b"[" * 500_000, "nested too deeply"),
        ("a.jsonl", b'{"caption": "A", "image_id": %s}' % (b"1" * 5000), "too many digits"),
        ("a.jsonl", b'{"caption": "A", "question_id": "%s"}' % (b"1" * 5000), "at most 1,000 characters"),
        ("a.jsonl", b'{"caption": "A"}\n{"caption": "caf\xe9"}', "line 2: this is not Unicode"),
        ("a.xlsx", b"no workbook", "cannot be read as a workbook"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_or_oversized_file_ends_in_one_line(score, monkeypatch, name, data, cause):
    monkeypatch.setattr("hime_core.common.records.MAX_FILE_MB", 1)
    Path(name).write_bytes(data)
    assert cause in score(f"chair {name} --truth truth.jsonl", fails=True)


def test_escape_sequences_never_reach_the_terminal(cli, tmp_path):
    rows = [{"arm": f"{arm}\x1b]0;title\x07", "id": 1, "text": "\x1b[2JMaybe", "label": "no"} for arm in "ab"]
    printed = cli("score", "pope", write_lines(tmp_path / "a.jsonl", rows))
    printed += cli("score", "pope", tmp_path / "\x1b[2J.jsonl", fails=True)
    assert "\x1b" not in printed
    assert r"b\x1b]0;title\x07" in printed


@pytest.mark.parametrize("field", ["coco_url", "images", "metadata"])
def test_a_photos_file_name_counts_in_a_field_of_any_name(score, field):
    name = "val2014/COCO_val2014_000000000008.jpg"
    value = {"images": [name], "metadata": {"source": name}}.get(field, name)
    rows = [{"question_id": 7, field: value, "text": "A cat."}]
    assert score("chair a.jsonl --truth truth.jsonl", a=rows)["chair_s"] == 0


def test_what_may_be_the_truth_is_never_scored_in_silence(score):
    assert "looks like a file of questions" in score("pope hub_questions.jsonl --truth questions.jsonl", fails=True)
    rows = [
        {"image_id": key, "caption": "A human wrote this.", "llava": f"A {name}."}
        for key, name in ((7, "dog"), (8, "cat"))
    ]
    assert "`caption` or `llava`" in score("chair a.jsonl --truth truth.jsonl", fails=True, a=rows)


def test_one_object_from_id_to_text_and_replies_that_echo_their_question(score):
    echoes = {q["question_id"]: f"USER: {q['text']} ASSISTANT: {q['label']}" for q in ASKED}
    scores = score("pope a.jsonl --truth questions.jsonl --field text", a=[echoes])
    assert scores["accuracy"] == 100
    assert "4 of 4 answers repeat their question" in scores["warnings"][0]
