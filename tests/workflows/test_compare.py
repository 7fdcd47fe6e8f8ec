import hime_core as hime
from hime_core.common.progress import listening
from hime_core.judging.verdicts import by_labels
from hime_core.workflows.compare import Comparison, PhotoCache


def test_captions_stream_and_a_known_one_is_not_written_again(vlm, profile, samples):
    photo, cache, seen = samples[0].image, PhotoCache(), []

    def texts(edits, tokens=6):
        compared = hime.compare(vlm, photo, edits, by_labels(()), max_new_tokens=tokens, cache=cache)
        return [caption.text for caption in compared.captions]

    with listening(lambda message, so_far: so_far and seen.append(so_far)):
        original, edited = texts(profile.edit())
        assert (len(seen), seen[-1]) == (7, [original, edited])
        assert texts([profile.edit(strength=0), profile.edit()]) == [original, original, edited]
        assert len(seen) == 7
    assert texts(profile.edit(), 9) == [vlm.caption(photo, edit=e, max_new_tokens=9) for e in (None, profile.edit())]


def test_a_comparison_names_what_the_edit_dropped_and_added():
    compared = Comparison.of(
        ["A dog, a cat and a kite.", "A dog and a bus on a bed."], by_labels({"dog", "kite", "bed"})
    )
    assert [compared.dropped(v) for v in ("hallucinated", "present")] == [["cat"], ["kite"]]
    assert [compared.added(v) for v in ("hallucinated", "present")] == [["bus"], ["bed"]]


def test_another_prompt_or_strength_is_not_answered_from_the_cache(vlm, profile, samples):
    photo, cache, seen = samples[0].image, PhotoCache(), set()
    for prompt, strength in [("Describe the dog.", 2), ("Is there a cat in the image?", 2), ("Describe the dog.", 0.1)]:
        edit = profile.edit("nullu", strength=strength, layers=(0, 3))
        compared = hime.compare(vlm, photo, edit, by_labels(()), prompt, max_new_tokens=12, cache=cache)
        expected = [vlm.caption(photo, prompt, edit=used, max_new_tokens=12) for used in (None, edit)]
        assert [caption.text for caption in compared.captions] == expected
        seen.add(expected[1])
    assert len(seen) == 3
