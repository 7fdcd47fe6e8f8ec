import json
from dataclasses import replace
from pathlib import Path

import pytest
from made_up import write_lines

from hime_core import HimeError, Sample, read_dataset
from hime_core.data.pairs import Cooccurrence, PairBuilder
from hime_core.objects.vocabulary import coco_vocabulary

LINES = [
    {"image": "a.jpg", "image_id": 1, "objects": ["tv", "couch"], "captions": ["A café's television."]},
    {"image": "b.jpg", "image_id": 2, "objects": []},
]


@pytest.fixture
def folder(tmp_path):
    for name in ("a.jpg", "b.jpg"):
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + "\r\n\r\n".join(json.dumps(line, ensure_ascii=False) for line in LINES),
        json.dumps(LINES, indent=2),
        json.dumps([{**LINES[0], "image_id": "000001", "objects": ["Sofa", " TV"]}, LINES[1]]),
    ],
)
def test_files_as_people_save_them_read_alike(folder, text):
    (folder / "saved.json").write_bytes(text.encode())
    assert read_dataset(folder / "saved.json") == read_dataset(write_lines(folder / "clean.jsonl", LINES))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"objects": ["unicorn"]}, "unicorn"),
        ({"image": "gone.jpg"}, "gone.jpg"),
        ({"image_id": "1"}, "already given"),
        ({"captions": [" "]}, "captions"),
        ({"truthful": "A dog."}, "both"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(folder, change, cause):
    with pytest.raises(HimeError, match=f"bad.jsonl, line 2: .*{cause}"):
        read_dataset(write_lines(folder / "bad.jsonl", [LINES[0], LINES[1] | change]))


def test_no_break_spaces_and_decomposed_accents_read_as_plain_text(tmp_path):
    (tmp_path / "1.jpg").touch()
    line = {"image": "1.jpg", "objects": ["hot\u00a0dog"], "captions": ["A\u00a0cafe\u0301."]}
    (sample,) = read_dataset(write_lines(tmp_path / "photos.jsonl", [line]))
    assert (sample.objects, sample.captions) == ({"hot dog"}, ("A caf\u00e9.",))


def test_lure_pairs(tmp_path):
    (tmp_path / "COCO_train2014_000000000042.jpg").touch()
    line = {"id": "000000000042", "image": "COCO_train2014_000000000042.jpg", "value": "A dog.", "h_value": "A cat."}
    (tmp_path / "lure").mkdir()
    (sample,) = read_dataset(write_lines(tmp_path / "lure" / "pairs.jsonl", [line]), images=tmp_path)
    assert (sample.image_id, sample.truthful, sample.hallucinated, sample.objects) == ("42", "A dog.", "A cat.", None)


@pytest.mark.parametrize("kind", ["instances", "captions"])
def test_either_coco_file_gives_labels_joined_with_the_captions_objects(folder, kind):
    images = [{"id": 7, "file_name": "a.jpg"}, {"id": 8, "file_name": "b.jpg"}]
    instances = {"annotations": [{"image_id": 7, "category_id": 18}], "categories": [{"id": 18, "name": "dog"}]}
    write_lines(folder / "instances_val.json", [{"images": images, **instances}])
    write_lines(
        folder / "captions_val.json", [{"images": images, "annotations": [{"image_id": 7, "caption": "A sofa"}]}]
    )
    first, second = read_dataset(folder / f"{kind}_val.json")
    assert (first.objects, first.captions, second.objects) == ({"dog", "couch"}, ("A sofa",), set())


def test_cocos_own_files_agree_with_the_same_photos_as_json_lines(reference_data):
    from hime_core.objects.official import read_vocabulary

    official = read_vocabulary(reference_data / "reference/chair/synonyms.txt")
    truth = {sample.image_id: sample.objects for sample in read_dataset(reference_data / "coco/test.jsonl")}
    samples = read_dataset(reference_data / "coco/annotations/instances_test.json", vocabulary=official)
    assert len(samples) == 452
    assert sum(sample.objects == truth[sample.image_id] for sample in samples) >= 0.95 * len(samples)


def photo(*objects, captions=()):
    return Sample(Path(), "-".join(objects), frozenset(objects), captions=captions)


def builder(*together):
    return PairBuilder([photo(*together)], coco_vocabulary(), lambda text: len(text.split()), seed=0)


def test_absent_objects_are_ranked_by_cooccurrence_and_never_unsure():
    table = Cooccurrence(
        [photo("fork", "knife"), photo("fork", "knife", "cup"), *[photo("car")] * 5], coco_vocabulary()
    )
    assert table.absent(photo("fork"))[:3] == ["knife", "cup", "car"]
    assert table.absent(replace(photo("fork"), unsure=frozenset({"knife"})))[0] == "cup"


def test_a_swap_keeps_articles_plurals_and_capitals_right():
    pairs = builder("knife", "apple", "elephant", "orange", "oven", "umbrella")
    pair = pairs.swap(photo("knife", captions=("Knives lie by a knife",)))
    new = coco_vocabulary().find(pair.hallucinated)[0].object
    assert pair.truthful == "Knives lie by a knife."
    assert pair.hallucinated == f"{new.capitalize()}s lie by an {new}."


def test_every_style_adds_only_absent_objects(samples):
    vocabulary = coco_vocabulary()
    pairs = PairBuilder(samples, vocabulary, len, seed=0)
    for sample in samples:
        own = pairs.own(sample, f"A giraffe looks on. {sample.truthful}")
        for pair in (pairs.swap(sample), pairs.add(sample), pairs.swap(replace(sample, captions=())), own):
            assert {mention.object for mention in vocabulary.find(pair.truthful)} == sample.objects
            assert len({mention.object for mention in vocabulary.find(pair.hallucinated)} - sample.objects) == 1
