from toys import Knowing

import hime_core as hime
from hime_core.common.progress import listening
from hime_core.judging.verdicts import mark
from hime_core.workflows.compare import Comparison, PhotoCache


def test_captions_stream_and_a_known_one_is_not_written_again(vlm, profile, samples):
    photo, cache, seen = samples[0].image, PhotoCache(), []

    def texts(edits, tokens=6):
        compared = hime.compare(vlm, photo, edits, Knowing(), max_new_tokens=tokens, cache=cache)
        return [caption.text for caption in compared.captions]

    with listening(lambda progress: progress.message == "Captioning" and seen.append(progress.so_far)):
        original, edited = texts(profile.edit())
        assert (len(seen), seen[-1]) == (7, [original, edited])
        assert texts([profile.edit(strength=0), profile.edit()]) == [original, original, edited]
        assert len(seen) == 7
    assert texts(profile.edit(), 9) == [vlm.caption(photo, edit=e, max_new_tokens=9) for e in (None, profile.edit())]


def test_a_summary_has_four_groups_and_keeps_doubt_apart():
    texts = ["A dog, a cat, a lamp, a curtain and a kite on a rug.", "A dog, a lamp, a shelf and a bus on a bed."]
    compared = Comparison(tuple(mark("photo", texts, Knowing("dog", "kite", "bed", unsure=["curtain", "shelf"]))))
    assert compared.summary() == {
        "invented_removed": ["cat", "rug"],
        "invented_left": ["bus", "lamp"],
        "true_lost": ["kite"],
        "true_gained": ["bed"],
        "unsure_removed": ["curtain"],
        "unsure_left": ["shelf"],
    }


def test_a_slider_move_asks_only_about_new_objects_and_leaves_the_originals_marks(vlm, profile, samples):
    cache, judge = PhotoCache(), Knowing("dog")
    first, second = (hime.compare(vlm, samples[0].image, profile.edit(k=k), judge, cache=cache) for k in (32, 3))
    assert first.original == second.original
    asked = len(judge.asked)
    assert hime.compare(vlm, samples[0].image, profile.edit(k=32), judge, cache=cache) == first
    assert len(judge.asked) == asked > 0


def test_a_detector_or_what_it_detected_is_the_second_voice(vlm, profile, samples, detector_folder):
    photo, detector = samples[0].image, hime.Detector(detector_folder)
    by_detector, by_detection = (
        hime.compare(vlm, photo, profile.edit(), j) for j in (detector, detector.detect(photo))
    )
    assert by_detector == by_detection
    assert any("detector" in mention.reason for mention in by_detector.original.mentions)


def test_another_prompt_or_strength_is_not_answered_from_the_cache(vlm, profile, samples):
    photo, cache, seen = samples[0].image, PhotoCache(), set()
    for prompt, strength in [("Describe the dog.", 2), ("Is there a cat in the image?", 2), ("Describe the dog.", 0.1)]:
        edit = profile.edit("nullu", strength=strength, layers=(0, 3))
        compared = hime.compare(vlm, photo, edit, Knowing(), prompt, max_new_tokens=12, cache=cache)
        expected = [vlm.caption(photo, prompt, edit=used, max_new_tokens=12) for used in (None, edit)]
        assert [caption.text for caption in compared.captions] == expected
        seen.add(expected[1])
    assert len(seen) == 3
