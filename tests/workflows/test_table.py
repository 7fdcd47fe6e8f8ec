import csv
import shlex
import shutil
import statistics
import subprocess
from dataclasses import dataclass, replace
from functools import cache, partial
from html import escape
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import write_dataset
from markdown_it import MarkdownIt

import hime_core as hime
from hime_core.engine.arms import Traits
from hime_core.engine.values import Generation
from hime_core.evaluation.answers.chair import score_chair
from hime_core.evaluation.pope import Pope
from hime_core.evaluation.results import Results
from hime_core.evaluation.runner import read_answers
from hime_core.evaluation.table import Table, draw_samples
from hime_core.methods import DECODERS
from hime_core.objects.vocabulary import coco_vocabulary
from hime_ui.table_files import latex, write_table_files


@pytest.fixture(scope="module")
def photos(held_out_file):
    return hime.read_dataset(held_out_file)


def test_the_command_for_the_papers_column_writes_every_file_and_resumes(
    cli, tiny, held_out_file, photos, detector_folder, tmp_path, monkeypatch
):
    from hime_core.judging import grounding

    load = grounding.load_any_detector
    monkeypatch.setattr(grounding, "load_any_detector", cache(lambda name: load(str(detector_folder))))
    command = ["table", held_out_file, *tiny, "--out", tmp_path, "--sample-size", 2, "--max-new-tokens", 12]
    printed = cli(*command, "--timed-photos", 1)
    table, answers = Table.model_validate_json((tmp_path / "table.json").read_text("utf-8")), read_answers(tmp_path)
    assert [row.title for row in table.rows] == [
        "Greedy", "Beam search, 3 beams", "DoLa (adapted)", "OPERA (adapted), 3 beams", "VCD", "Woodpecker (adapted)",
        "LURE (adapted)", "HALC (adapted)", "nullu", "hime (the paper)", "grounded (ours)", "checked (ours)",
    ]  # fmt: skip
    assert [row.baseline for row in table.rows[:5]] == [None, "Greedy", "Greedy", "Beam search, 3 beams", "Greedy"]
    assert printed.strip() == (tmp_path / "table.md").read_text("utf-8").strip()
    cells = list(csv.DictReader((tmp_path / "table.csv").read_text("utf-8-sig").splitlines()))
    for row, own in zip(table.rows, cells, strict=True):
        scores = [
            hime.Chair([p for p in photos if p.image_id in ids]).score({"": answers[row.arm]}).arms[0].scores
            for ids in table.samples
        ]
        for name in ("chair_s", "chair_i", "words"):
            expected = [f([one[name] for one in scores]) for f in (statistics.mean, statistics.stdev)]
            assert [float(own[name]), float(own[f"{name}_sd"])] == pytest.approx(expected, abs=1e-3)
        assert row.seconds > 0 and row.gigabytes > 0 and "other_denied" in row.scores
    assert len(ElementTree.parse(tmp_path / "table.svg").findall(".//{*}circle")) == 3 * len(table.rows)

    monkeypatch.setattr("hime_core.engine.generate.Engine.decode", None)
    assert cli(*shlex.split(table.command)[1:]) == printed


def test_any_name_stays_text_and_the_latex_compiles(vlm, profile, photos, tmp_path):
    table = hime.tabulate(vlm, profile, photos[:3], tmp_path, ["vcd"], max_new_tokens=4, any_noun=False, timed_photos=0)
    table.model = table.rows[1].title = name = r"=[1]|<b>&_%$#^~{}\input *猫*"
    write_table_files(table, tmp_path)
    assert name in "".join(ElementTree.parse(tmp_path / "table.svg").getroot().itertext())
    assert list(csv.reader((tmp_path / "table.csv").read_text("utf-8-sig").splitlines()))[2][0] == f"'{name}"
    html = MarkdownIt().enable("table").render((tmp_path / "table.md").read_text("utf-8"))
    assert f"<td>{escape(name)}</td>" in html
    assert r"\input" not in latex(table)
    if shutil.which("pdflatex"):
        subprocess.run(["pdflatex", "-halt-on-error", "table.tex"], cwd=tmp_path, check=True, capture_output=True)


@settings(derandomize=True, deadline=None)
@given(count=st.integers(2, 5), size=st.none() | st.integers(1, 4), spare=st.integers(0, 9), seed=st.integers(0, 9))
def test_samples_are_even_and_apart_whatever_the_order(count, size, spare, seed):
    photos = [hime.Sample(None, str(n)) for n in range(count * (size or 1) + spare)]
    drawn = draw_samples(photos, count, size, seed)
    sizes = [len(sample) for sample in drawn]
    assert drawn == draw_samples(photos[::-1], count, size, seed)
    assert len({photo for sample in drawn for photo in sample}) == sum(sizes) == (count * size if size else len(photos))
    assert len(sizes) == count and max(sizes) - min(sizes) <= 1


def test_tuning_takes_a_better_setting_on_other_photos_and_leaves_a_given_one(
    vlm, profile, photos, tmp_path, monkeypatch
):
    @dataclass(frozen=True)
    class Liar:
        traits = Traits(alternatives=("lie=cat", "lie=the"))
        lie: str = "zebra"

        def generate(self, vlm, prompts, *unused):
            return [Generation(f"We see {self.lie} here", (), (), "end") for _ in prompts]

    monkeypatch.setitem(DECODERS, "liar", Liar)
    tuning = [
        replace(p, objects=frozenset({"cat"})) for p in hime.read_dataset(write_dataset(tmp_path, seed=5, count=10))
    ]
    run = partial(hime.tabulate, vlm, profile, photos[:3], tmp_path / "run", max_new_tokens=4, timed_photos=0)
    table = run(["liar", "liar lie=dog", "nullu paper"], tuning_photos=tuning, any_noun=False)
    assert [row.arm for row in table.rows[1:3]] == ["liar lie=cat", "liar lie=dog"]
    assert [len(tried) for tried in table.tuning.values()] == [3, 3]
    with pytest.raises(hime.HimeError, match="also tuning photos"):
        run(["liar"], tuning_photos=photos[2:])


def test_an_arm_with_its_own_beams_is_compared_with_the_original_under_them(
    vlm, profile, photos, held_out_file, tmp_path
):
    chair, run = hime.Chair(photos, any_noun=False), partial(hime.evaluate, vlm, profile, max_new_tokens=8)
    mixed = run(chair, tmp_path / "mixed", [profile.arm("nullu beams=2"), profile.arm("nullu")])
    alike = run(chair, tmp_path / "alike", [profile.arm("nullu")], num_beams=2)
    assert [arm.baseline for arm in mixed.arms] == [None, None, "original beams=2", None]
    assert (mixed.arms[2].scores, mixed.arms[2].differences) == (alike.arms[1].scores, alike.arms[1].differences)
    assert Results.load(tmp_path / "mixed").baseline(mixed.arms[2]).scores == alike.arms[0].scores
    for saved in (tmp_path / "mixed", tmp_path / "mixed" / "answers.jsonl"):
        again = score_chair([saved], held_out_file, coco_vocabulary(), {}).arms
        assert [(a.baseline, a.differences) for a in again] == [(a.baseline, a.differences) for a in mixed.arms]


@pytest.mark.parametrize(
    "text", ["original", "beams=2", "nullu k=3 strength=0.5 vcd alpha=2", "opera beams=2", "halc detector=none", "lure"]
)
def test_an_arms_name_gives_the_same_arm(profile, text):
    arm = profile.arm(text)
    assert (profile.arm(arm.name).name, profile.arm(arm.name).digest) == (arm.name, arm.digest)


@pytest.mark.parametrize(
    "text, message",
    [
        ("vcd gamma=1", "vcd takes alpha, beta"),
        ("vcd dola", "at most one method"),
        ("opera beams=99", "number of beams"),
        ("vcd alpha=nan", "Bad parameter of vcd"),
        ("lure rewriter=a url=https://me:key@host", "no key in it"),
        ("lure url=http://127.0.0.1", "also needs `rewriter`"),
        ("halc detector=./nowhere", "nowhere"),
        ("opera", "full attention"),
    ],
)
def test_an_arm_that_cannot_run_says_why_before_any_work(vlm, profile, photos, tmp_path, monkeypatch, text, message):
    monkeypatch.setattr("hime_core.engine.forest.can_branch", lambda vlm: False)
    with pytest.raises(hime.HimeError, match=message):
        hime.evaluate(vlm, profile, hime.Chair(photos), tmp_path / "run", [profile.arm(text)])
    assert not (tmp_path / "run").exists()


def test_pope_takes_the_arms_that_can_change_a_yes_or_no(vlm, profile, photos, tmp_path):
    pope, texts = Pope.from_samples(photos).first(1), ["vcd", "dola", "opera", "woodpecker detector=none"]
    results = hime.evaluate(vlm, profile, pope, tmp_path, [profile.arm(text) for text in texts], max_new_tokens=4)
    assert set(read_answers(tmp_path)[results.arms[-1].name].values()) <= {"Yes.", "No."}
    with pytest.raises(hime.HimeError, match="asks for yes or no"):
        hime.evaluate(vlm, profile, pope, tmp_path, [profile.arm("lure")])
