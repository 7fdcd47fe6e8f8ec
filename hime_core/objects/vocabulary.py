"""Finding the objects a text names, with their character spans."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Literal, NamedTuple

from hime_core.common.keys import work_key
from hime_core.objects.english import plural

Verdict = Literal["present", "hallucinated", "unsure"]


@dataclass(frozen=True)
class Mention:
    start: int
    end: int
    object: str
    verdict: Verdict = "unsure"
    confidence: float | None = None  # the probability that the object is there
    reason: str = ""


class Token(NamedTuple):
    text: str
    start: int
    end: int


def _entries(listing: str) -> list[str]:
    return [entry.strip() for entry in listing.split(",") if entry.strip()]


def _both_numbers(phrases: Iterable[str]) -> frozenset[str]:
    return frozenset(form for phrase in phrases for form in (phrase, plural(phrase)))


_DATA = tomllib.loads(Path(__file__).with_name("coco.toml").read_text(encoding="utf-8"))
_RULES = {name: _entries(listing) for name, listing in _DATA["rules"].items()}
_HEADS = _both_numbers(_RULES["heads"])
_FRUIT = _both_numbers(_RULES["fruit"])
_AGES = _both_numbers(_RULES["ages"])
_PURPOSES = _both_numbers(_RULES["purposes"])
_LIKENESSES = _both_numbers(_RULES["likeness_after"])
_ANIMALS = frozenset("bird cat dog horse sheep cow elephant bear zebra giraffe".split())
_OFTEN_COPIED = _ANIMALS | frozenset("person bicycle car motorcycle airplane bus train truck boat".split())
# After a singular subject these are verbs: "the train stops", "a dog jumps".
_VERBS = frozenset(
    "stops parks runs jumps shows races rolls lifts treats matches houses suits boards crossing like racing".split()
)

_TOKEN = re.compile(r"[^\W_]+|['’](?:s|t|clock)\b|[^\s\-*_]|\n", re.IGNORECASE)
_ARTICLES = frozenset("a an the one another this that each single".split())
_LINKS = frozenset(
    """about above across against along among and are around as at atop be because behind below beneath beside between
    but by can except for from has have he here however in inside into is it its just near next of on only onto or
    over she so that there they though through to under was were when where which while who with yet""".split()
)
_AFTER_NOUN = _LINKS | frozenset(
    """sits sitting rests resting lies lying placed cut sliced peeled flying stands standing appears seems looks holds
    holding wears wearing walks walking rides riding carries carrying seated dressed held may might could""".split()
)
_NEGATORS = frozenset("no without neither nor not 't".split())
_NEGATED_VERBS = frozenset(
    "show contain include have feature depict see be appear seem to wearing holding carrying".split()
)
_IRREGULAR_VERBS = frozenset(
    "sat stood took sit stand walk ride lay rode wore asleep alone also will does did had".split()
)
_PLURAL_NOUNS = frozenset("seats animals crossings attractions signals areas items clothes figures hands legs".split())
_TRACES = frozenset("sign signs evidence trace traces indication indications presence".split())


def tokenise(text: str) -> list[Token]:
    return [Token(m[0].lower().replace("’", "'"), m.start(), m.end()) for m in _TOKEN.finditer(text)]


def _key(phrase: str) -> tuple[str, ...]:
    return tuple(token.text for token in tokenise(phrase))


class Vocabulary:
    """Categories with their synonyms, and the rules that tell an object from a word that only looks like one."""

    def __init__(self, synonyms: Mapping[str, Iterable[str]]) -> None:
        self.synonyms = {category: (category, *others) for category, others in synonyms.items()}
        self.categories = tuple(self.synonyms)
        self.forms = {plural(word): category for category, names in self.synonyms.items() for word in names}
        self.forms |= {word: category for category, names in self.synonyms.items() for word in names}
        self._singulars = {_key(word) for names in self.synonyms.values() for word in names}
        self._phrases: dict[tuple[str, ...], str | None] = dict.fromkeys(
            map(_key, _both_numbers(_RULES["not_objects"]))
        )
        self._phrases |= {_key(form): category for form, category in self.forms.items()}
        self._longest = max(map(len, self._phrases))

    @cached_property
    def digest(self) -> str:
        """Equal for vocabularies that find the same mentions."""
        return work_key(kind=type(self).__name__, synonyms=self.synonyms, rules=_RULES)

    @property
    def name(self) -> str:
        return "hime" if self.digest == coco_vocabulary().digest else f"custom-{self.digest[:8]}"

    def category(self, label: str) -> str | None:
        """The category of a label such as "TV", "sofas" or "dining_table"."""
        return self._phrases.get(_key(label.strip()))

    def trigger_words(self) -> dict[str, str]:
        """The words that mean their category wherever they stand: not "orange", which is mostly a colour."""
        return {word: category for word, category in self.forms.items() if word not in _RULES["adjectives"]}

    def including(self, words: Iterable[str]) -> "Vocabulary":
        """This vocabulary, with each word it lacks as a category of its own."""
        new = {word.strip().lower(): () for word in words if _key(word) and self.category(word) is None}
        return Vocabulary({**{name: forms[1:] for name, forms in self.synonyms.items()}, **new}) if new else self

    def find(self, text: str) -> list[Mention]:
        """Every claim in `text` that an object is there, in order."""
        tokens = tokenise(text)
        words = [token.text for token in tokens]
        mentions, start = [], 0
        animal_named, about_baseball = False, not set(words).isdisjoint(_RULES["baseball"])
        while start < len(words):
            end, category = self._match(words, start)
            if category is not None:
                other_sense = (
                    (words[start] in ("pitcher", "pitchers") and not about_baseball)
                    or (animal_named and _is_an_animals_age(words, start, end))
                    or (category in _OFTEN_COPIED and _is_likeness(words, start, end))
                )
                unclaimed = is_negated(words, start, end) or is_purpose(words, start, end, category)
                if not other_sense and not unclaimed and self._is_object(words, start, end, category):
                    mentions.append(Mention(tokens[start].start, tokens[end - 1].end, category))
                    animal_named = animal_named or category in _ANIMALS
            start = end
        return mentions

    def _match(self, words: list[str], start: int) -> tuple[int, str | None]:
        for end in range(min(start + self._longest, len(words)), start, -1):
            if (key := tuple(words[start:end])) in self._phrases:
                return end, self._phrases[key]
        return start + 1, None

    def _is_object(self, words: list[str], start: int, end: int, category: str) -> bool:
        """As against a verb, or a word that describes the noun after it."""
        key, following = tuple(words[start:end]), words[end : end + self._longest + 1]
        if key not in self._singulars:
            return True
        phrase, (after, second) = " ".join(key), [*following, ".", "."][:2]
        if phrase in _RULES["adjectives"] and not _stands_as_noun(words, start, following):
            return False
        if phrase in _RULES["verbs"] and words[max(start - 1, 0)] in ("to", "at", "can", "will", "they"):
            return False
        if after == "'s" and second in ("mound", "box", "plate") and category == "person":
            return False
        if category == "person" and phrase not in _RULES["qualifiers"]:
            return True
        if after in _HEADS and after not in _VERBS and (after, second) != ("shaped", "like"):
            return False
        if phrase in _RULES["qualifiers"] and _is_noun(after):
            return False
        # Of two object words in a row the first describes the second: "a dog bowl", "a baby elephant".
        next_end, next_category = self._match(following, 0)
        if (next_category == "person" and category != "person") or (phrase, next_category) == ("laptop", "keyboard"):
            return True  # "a horse rider" has both
        return next_category is None or following[:next_end] == ["orange"]


def _is_noun(word: str) -> bool:
    """A guess for the word after a singular noun, where a verb would mostly end in -s, -ing or -ed."""
    if word in _PLURAL_NOUNS or word == "crossing":
        return True
    other = word in _AFTER_NOUN or word in _ARTICLES or word in _IRREGULAR_VERBS
    return word.isalpha() and not other and not word.endswith(("s", "ing", "ed", "ly"))


def _is_likeness(words: list[str], start: int, end: int) -> bool:
    """ "A toy horse", "a cow figurine", "a statue of a man", "shaped like a bear"."""
    before = [word for word in words[max(start - 3, 0) : start] if word not in ("a", "an")]
    first, second = ["", "", *before][-2:]
    return (
        (start > 0 and words[start - 1] in _RULES["likeness_before"])
        or (end < len(words) and words[end] in _LIKENESSES)
        or (second == "of" and (first in _LIKENESSES or first == "shape"))
        or (first, second) == ("shaped", "like")
    )


def _is_an_animals_age(words: list[str], start: int, end: int) -> bool:
    """In a text that has named an animal: "one is an adult", "its baby", "two zebras, a mother and a baby"."""
    if end - start > 1 or words[start] not in _AGES:
        return False
    skipped = _AGES | {"a", "an", "and", "young", "younger", "small", "smaller", "large", "larger", "her", "one"}
    passed = words[max(start - 6, 0) : start]
    index, lead = next(((n, word) for n, word in reversed(list(enumerate(passed))) if word not in skipped), (0, ""))
    if lead in (",", ":"):
        return not _AGES.isdisjoint([*passed[index:], *words[end : end + 3]])  # a pair of them, set beside the animals
    return lead in ("its", "be") or (lead in ("is", "are") and passed[index - 1] != "there")


def is_purpose(words: list[str], start: int, end: int, category: str) -> bool:
    """ "A place for people to rest", "ideal for dogs", "allowing people to sit", "where people can relax"."""
    first = start
    while start - first < 6 and first > 1 and words[first - 1] in (",", "and", "or"):  # back over a list
        first -= 1 if words[first - 2] == "," else 2
    first -= first > 0 and words[first - 1] in ("both", "young", "small", "many", "multiple")
    earlier, lead = ["", "", *words[max(first - 2, 0) : first]][-2:]
    after = words[end] if end < len(words) else "."
    if lead == "for":
        return earlier in _PURPOSES or (category == "person" and after == "to")
    if lead in ("allow", "allows", "allowing", "invites", "inviting", "encourages", "encouraging", "enabling"):
        return category == "person" and after == "to"
    return category == "person" and lead == "where" and after in ("can", "could")


def _stands_as_noun(words: list[str], start: int, following: list[str]) -> bool:
    """Whether a word that is often an adjective is a noun here."""
    after = following[0] if following else "."
    if after.isalnum() and after not in _AFTER_NOUN:
        return False
    before = [word for word in words[max(start - 3, 0) : start] if word not in (",", "and", "or")]
    partner = next((word for word in following if word not in (",", "and", "or")), "")
    if words[start] == "orange":
        if after in (",", "and", "or") and partner in _RULES["colours"]:
            return False
        if _FRUIT & {partner, *before[-1:]} or before[-2:] in (["slice", "of"], ["slices", "of"]):
            return True
        if before and before[-1] in _RULES["colours"]:
            return False
    if start == 0 or (not words[start - 1].isalnum() and words[start - 1] != ","):
        return not after.isalnum()  # on its own, as in a list
    # An article, and then nothing but modifiers: one before most of these words, and up to three before "remote".
    for word in reversed(words[max(start - (4 if words[start] == "remote" else 2), 0) : start]):
        if word in _ARTICLES or word in _LINKS or word in ("playing", ","):
            return word in _ARTICLES
    return False


def is_negated(words: list[str], start: int, end: int) -> bool:
    """Whether the noun phrase ending here hangs on a "no", "without" or "not", alone or in an "or" list."""
    ahead = words[end : end + 12]
    ahead = ahead[: ahead.index(".")] if "." in ahead else ahead
    if ahead[:3] in (["is", "not", "visible"], ["are", "not", "visible"], ["is", "not", "present"]):
        return True
    in_list = not {"or", "nor"}.isdisjoint(ahead)
    closed = False  # past the phrase's article, only the negator or its verb may come
    for position in range(start - 1, max(start - 16, -1), -1):
        word = words[position]
        if word in _NEGATORS:
            return words[position + 1] not in ("only", "just", "longer", "far", "doubt", "parking")
        if word in ("or", "nor") or (word == "," and in_list):
            in_list, closed = True, False
        elif word in ("a", "an", "any") or word in _NEGATED_VERBS:
            closed = True
        elif word == "of" and words[position - 1] in _TRACES:
            closed = False
        elif closed or not word.isalnum() or word in _LINKS or word in _ARTICLES or word.endswith("ing"):
            return False
    return False


@cache
def coco_vocabulary() -> Vocabulary:
    """Our own vocabulary for COCO's 80 categories."""
    return Vocabulary({category: _entries(listing) for category, listing in _DATA["categories"].items()})
