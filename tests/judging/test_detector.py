import pytest

import hime_core as hime
from hime_core.common.files import ASSETS
from hime_core.judging.detection import Detection
from hime_core.judging.detector import _category_columns


def test_verdicts_follow_the_scores():
    found = Detection({"dog": 0.99, "cat": 0.4, "kite": 0.0})
    verdicts = [found.verdict(name) for name in ("dog", "cat", "kite", "a category it lacks")]
    assert verdicts == ["present", "unsure", "hallucinated", "unsure"]


def test_untrained_labels_never_stand_in_for_a_category():
    labels = {0: "dining table", 1: "desk", 2: "plate", 3: "sofa", 4: "pottedplant", 5: "N/A"}
    assert _category_columns(labels) == {"dining table": 0, "couch": 3, "potted plant": 4}


def test_label_writes_a_dataset_with_unsure_objects_apart(cli, detector_folder, held_out_file, tmp_path):
    cli("label", held_out_file.parent, "--out", tmp_path / "labels.jsonl", "--detector", detector_folder)
    samples = hime.read_dataset(tmp_path / "labels.jsonl")
    assert [(sample.objects, sample.unsure) for sample in samples] == [({"dog"}, {"cat"})] * 8
    assert detector_folder.name in hime.Chair(samples).details["labels"]


@pytest.mark.real
def test_detr_sees_the_cup_and_no_giraffe():
    detector, photo = hime.Detector(), ASSETS / "examples" / "coffee.jpg"
    for found in (detector.detect(photo), detector.glance(photo)):
        assert (found.verdict("cup"), found.verdict("giraffe")) == ("present", "hallucinated")
