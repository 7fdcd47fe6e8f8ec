"""The little English that finding and swapping nouns takes."""

import re

_IRREGULAR = {
    "calf": "calves", "child": "children", "foot": "feet", "goose": "geese", "knife": "knives",
    "man": "men", "mouse": "mice", "ox": "oxen", "person": "people", "thief": "thieves",
    "cactus": "cacti", "leaf": "leaves", "loaf": "loaves", "hoof": "hooves", "scarf": "scarves", "shelf": "shelves",
    "tooth": "teeth", "wolf": "wolves", "potato": "potatoes", "tomato": "tomatoes", "mango": "mangoes",
}  # fmt: skip
_COMPOUNDED = ("man", "child", "knife", "shelf")  # policeman, grandchild, pocketknife, bookshelf
_UNCHANGED = frozenset("aircraft bison broccoli cattle luggage people scissors sheep skis watercraft".split())
_NO_ARTICLE = frozenset("broccoli cattle luggage scissors skis".split())
WORD = re.compile(r"\w+(?:[-']\w+)*")
_SENTENCE = re.compile(r"\S.*?(?:(?<!\d)[.!?]+(?=\s|$)|$)", re.MULTILINE)


def plural(phrase: str) -> str:
    head, space, word = phrase.rpartition(" ")
    if word in _UNCHANGED:
        return phrase
    if word in _IRREGULAR:
        return head + space + _IRREGULAR[word]
    for ending in _COMPOUNDED:
        if word.endswith(ending) and word not in ("human", "doberman", "ottoman"):
            return phrase.removesuffix(ending) + _IRREGULAR[ending]
    if re.search(r"(s|x|ch|sh)$", word):
        return phrase + "es"
    return phrase[:-1] + "ies" if re.search(r"[^aeiou]y$", word) else phrase + "s"


def is_countable(phrase: str) -> bool:
    return phrase not in _NO_ARTICLE


def article(phrase: str) -> str:
    return "an" if phrase[0].lower() in "aeiou" else "a"


def indefinite(phrase: str) -> str:
    """ "an apple", "a fork", "some broccoli"."""
    return f"{article(phrase) if is_countable(phrase) else 'some'} {phrase}"


def is_there(phrase: str) -> str:
    """POPE's question."""
    return f"Is there {article(phrase)} {phrase} in the image?"


def sentences(text: str) -> list[str]:
    return [text[start:end].strip() for start, end in sentence_spans(text)]


def sentence_spans(text: str) -> list[tuple[int, int]]:
    return [match.span() for match in _SENTENCE.finditer(text)]


def words(text: str) -> list[str]:
    """Lower-case words without punctuation: the tokens of BLEU, length and repetition."""
    return WORD.findall(text.lower())
