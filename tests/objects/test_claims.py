import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hime_core.objects.claims import find_claims
from hime_core.objects.vocabulary import coco_vocabulary

CASES = Path(__file__).parents[1] / "evaluation" / "cases" / "vocabulary.jsonl"
WORDS = """a the no without like of and or is are two red wooden lamp lamps dog trash can bus stop man 's stands leaves
    made for people to rest . , " \n ** t-shirt İ 猫 <b> orange light top""".split(" ")
texts = st.one_of(st.lists(st.sampled_from(WORDS), max_size=30).map(" ".join), st.text(max_size=60))


@pytest.mark.parametrize(
    ("text", "objects"),
    [
        ("A washing machine stands by two shelves and a lamp.", ["washing machine", "shelf", "lamp"]),
        ("The sofas have a cosy atmosphere and a modern design.", ["couch"]),
        ("There are no curtains or lamps, and the room is without a rug.", []),
        ("The cloud looks like a pillow.", ["cloud", "pillow"]),
        ("Its fur is soft, like a blanket.", ["fur"]),
        ("The bench is a place for people to rest, ideal for picnic baskets.", ["bench"]),
        ('A sign reads "Fresh bread and lamps".', ["sign"]),
        ("The man faces a wall and wears a watch.", ["person", "wall", "watch"]),
        ("A bus stops near a bus stop.", ["bus", "bus stop"]),
        ("A fence made of bricks is at the top, facing the camera in natural light.", ["fence"]),
        ("A woman in a red top holds a camera.", ["person", "top", "camera"]),
        ("The ball leaves a tree with leaves.", ["sports ball", "tree", "leaf"]),
        ("A waiter and a musician stand beside a sled.", ["person", "musician", "sled"]),
        ("### Details\n- **Curtains**: long\n- **A LAMP**", ["curtain", "lamp"]),
        ("It does not contain any other objects, such as toys, plants, or people, apart from a rug.", ["rug"]),
        ("The sky is devoid of any clouds. A box has no visible branding or logos. A vent.", ["sky", "box", "vent"]),
        ("There is no text, and there are objects such as a lamp.", ["lamp"]),
        ("A cap, a common choice for tennis players, makes the task at hand stand out.", ["cap"]),
        ("It is a street scene. She wears a red top and has a light, airy scarf.", ["street", "top", "scarf"]),
        ("A cup is in his right hand, and her left hand is raised.", ["cup", "hand", "hand"]),
        ("A snow covered hill behind a kitchen counter.", ["hill", "counter"]),
    ],
)
def test_claims_are_the_visible_things_that_a_text_says_are_there(text, objects):
    assert [claim.object for claim in find_claims(text)] == objects


def test_a_claim_has_its_own_words_and_its_modifiers():
    text = "It is late. There are two green trash cans, an Apron and some grass."
    cans, apron, grass = find_claims(text)
    assert (text[cans.start : cans.end], cans.object) == ("trash cans", "trash can")
    assert cans.context == "There are two green trash cans"
    assert [claim.indefinite for claim in (cans, apron, grass)] == ["trash cans", "an apron", "grass"]


@pytest.mark.parametrize("case", [json.loads(line) for line in CASES.read_text().splitlines()], ids=lambda c: c["kind"])
def test_cocos_categories_are_found_in_the_known_hard_cases(case):
    named = {claim.object for claim in find_claims(case["caption"])}
    assert named & set(coco_vocabulary().categories) == set(case["objects"])


@settings(derandomize=True, deadline=None, max_examples=300)
@given(texts)
def test_claims_lie_apart_in_order_and_end_their_context(text):
    claims = find_claims(text)
    edges = [0, *(edge for claim in claims for edge in (claim.start, claim.end)), len(text)]
    assert edges == sorted(edges)
    for claim in claims:
        assert claim.indefinite
        assert text[: claim.end].endswith(claim.context)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(texts)
def test_a_category_is_claimed_only_where_the_vocabulary_finds_it(text):
    """Or labels would judge a word that CHAIR does not count."""
    listed = {(mention.start, mention.end, mention.object) for mention in coco_vocabulary().find(text)}
    named = {(c.start, c.end, c.object) for c in find_claims(text) if c.object in coco_vocabulary().categories}
    assert {name for _, _, name in named - listed} == set()
