import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hime_core.objects import english
from hime_core.objects.official import read_vocabulary
from hime_core.objects.vocabulary import coco_vocabulary

VOCABULARY = coco_vocabulary()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("an orange shirt", []),
        ("a hot dog", ["hot dog"]),
        ("a teddy bear", ["teddy bear"]),
        ("a bow on the shoe", []),
        ("the toilet seat", ["toilet"]),
        ("train tracks", []),
        ("a dog bed", []),
        ("there are no people", []),
        ("An orange on a plate.", ["orange"]),
        ("A ripe orange, and two oranges.", ["orange", "orange"]),
        ("an apple, orange and banana", ["apple", "orange", "banana"]),
        ("an orange and white cat", ["cat"]),
        ("an orange cat", ["cat"]),
        ("The bus is orange.", ["bus"]),
        ("It is painted a bright orange.", []),
        ("a remote area", []),
        ("holding a remote.", ["remote"]),
        ("a baseball player", ["person"]),
        ("men playing baseball", ["person"]),
        ("A boy throws a baseball.", ["person", "sports ball"]),
        ("a baby elephant", ["elephant"]),
        ("a passenger train at the train station", ["train"]),
        ("The train stops by a bus stop.", ["train"]),
        ("toilet paper", []),
        ("a pizza oven", ["oven"]),
        ("a man-made lake", []),
        ("the dog's bowl", ["dog", "bowl"]),
        ("There are no cars, buses or other people.", []),
        ("There are no signs of people.", []),
        ("It does not show any dogs.", []),
        ("There isn't a cat.", []),
        ("a street without cars", []),
        ("A man with no shirt riding a horse", ["person", "horse"]),
        ("There is no dog, but there is a cat.", ["cat"]),
        ("No clouds. A kite flies.", ["kite"]),
        ("not only a dog", ["dog"]),
        ("Two KNIVES, three mice and some women", ["knife", "mouse", "person"]),
        ("**Cat**\n- dog\n- bed", ["cat", "dog", "bed"]),
        ("An empty bench offers a place for people to rest.", ["bench"]),
        ("The park is ideal for dogs, children and adults.", []),
        ("It has paths where people can walk, allowing tourists to rest.", []),
        ("A man cuts a cake for the children.", ["person", "cake", "person"]),
        ("Of the two zebras, one is an adult and one is a baby.", ["zebra"]),
        ("Two giraffes, a mother and her baby, graze.", ["giraffe"]),
        ("An elephant walks with its baby.", ["elephant"]),
        ("A dog lies by the door, and there is a baby on the floor.", ["dog", "person"]),
        ("The lights improve pedestrian safety at this tourist attraction.", []),
        ("A pedestrian waits, and a tourist took the photo of a baby asleep.", ["person", "person", "person"]),
        ("A toy horse stands by a cow figurine.", []),
        ("A statue of a man, and a stuffed teddy bear", ["teddy bear"]),
        ("He bends to tie his shoe while waiting to bat.", []),
        ("He is next to a tie.", ["tie"]),
        ("A yellow pitcher stands by the bananas.", ["banana"]),
        ("The ball leaves the pitcher's hand.", ["sports ball", "person"]),
        ("The ball lies on the pitcher's mound.", ["sports ball"]),
        ("A sandwich board stands by a pizza restaurant.", []),
        ("A red tram car rolls past.", ["train"]),
        ("The individual seems calm.", ["person"]),
        ("She holds a white Wii remote in one hand.", ["remote"]),
        ("A cake shaped like a star sits by a pizza pie.", ["cake", "pizza"]),
        ("A cake shaped like a dog", ["cake"]),
        ("Her hands rest on the laptop keyboard.", ["laptop", "keyboard"]),
        ("A book lies on the coffee table.", ["book", "dining table"]),
        ("Two goats stand by a lifeboat.", ["sheep", "boat"]),
        ("She types on her computer.", ["laptop"]),
        ("a scattered catalogue on the carpet", []),
    ],
)
def test_finds_what_a_reader_would(text, expected):
    assert [mention.object for mention in VOCABULARY.find(text)] == expected


def test_every_word_is_found_in_both_numbers():
    assert len(VOCABULARY.categories) == 80
    for category, words in VOCABULARY.synonyms.items():
        for word in words:
            for form in (f"At the game I see the {word}.", f"At the game I see the {english.plural(word)}."):
                assert [mention.object for mention in VOCABULARY.find(form)] == [category], form


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.sampled_from([*VOCABULARY.forms, "no", "a", ",", "or", "\n", "İ", "😀", "of"]) | st.text(max_size=4))
)
def test_spans_are_ordered_and_name_their_object(words):
    text, end = " ".join(words), 0
    for mention in VOCABULARY.find(text):
        assert end <= mention.start < mention.end
        assert VOCABULARY.category(text[mention.start : mention.end]) == mention.object
        end = mention.end


def test_a_word_of_ones_own_becomes_a_category():
    extended = VOCABULARY.including(["Saucer", "sofa"])
    assert [mention.object for mention in extended.find("Two saucers on a sofa")] == ["saucer", "couch"]
    assert VOCABULARY.find("a saucer") == []


def test_the_official_rules_count_what_ours_do_not(tmp_path):
    (tmp_path / "words.txt").write_text("orange\nchair, seat\ntoilet\nperson, baby\nbird\nhot dog\ndog\n")
    official = read_vocabulary(tmp_path / "words.txt")

    def found(text):
        return [mention.object for mention in official.find(text)]

    assert found("No orange seats, a baby bird and hot dogs") == ["orange", "chair", "bird", "hot dog"]
    assert found("the seat of the toilet") == ["toilet"]


def test_a_synonym_with_a_decomposed_accent_matches_the_composed_word(tmp_path):
    (tmp_path / "words.txt").write_text("couch, canape\u0301\n", encoding="utf-8")
    assert [mention.object for mention in read_vocabulary(tmp_path / "words.txt").find("a canap\xe9")] == ["couch"]
