"""Finding each noun phrase that claims a visible thing, whatever the noun.

COCO's categories are found by the vocabulary, so that labels apply to them. For all other nouns, TextBlob's tagger says
which words are nouns, and the lexicon says which nouns can be seen.
"""

import re
from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from hime_core.objects.english import article
from hime_core.objects.lexicon import WORDS, is_unseen, takes_no_article, visible_noun
from hime_core.objects.vocabulary import Vocabulary, coco_vocabulary, is_negated, is_purpose

_TOKEN = re.compile(r"[^\W_]+(?:-[^\W_]+)*|['’](?:s|t)\b|[^\s*_]|\n", re.IGNORECASE)
_WORD = re.compile(r"[^\W_]+(?:[-'’][^\W_]+)*")
_QUOTED = re.compile(r'["“][^"“”\n]{1,200}["”]')
_SINGULAR_DETERMINERS = frozenset("a an each another one this every".split())
_DETERMINERS = _SINGULAR_DETERMINERS | frozenset("the its his her their my your our some any several 's".split())
_CLAUSE_ENDS = frozenset(". ; : ! ? \n while but".split(" "))
_MODIFIER_TAGS = ("JJ", "NN", "VBN", "VBD")
_SENTENCE_END = re.compile(r"[.!?]\s+|\n+")
_LONGEST_LEAD_IN = 240  # characters


@dataclass(frozen=True)
class Claim:
    start: int  # the span of its noun, which may be a compound
    end: int
    object: str  # COCO's name where there is one, else the singular noun
    noun: str  # in the text's own words, such as "trash cans"
    context: str  # its sentence as far as the noun, and so with its modifiers: "There are two green trash cans"

    @property
    def key(self) -> str:
        """Equal for claims that any verifier judges alike in one photo."""
        return f"{self.object}|{self.noun}|{self.context}"

    @property
    def indefinite(self) -> str:
        """The noun as a question has it: "an apple", "trash cans", "grass"."""
        return self.noun if takes_no_article(self.noun.split()[-1]) else f"{article(self.noun)} {self.noun}"


class _Word(NamedTuple):
    text: str  # in lower case
    tag: str  # of the Penn Treebank
    start: int
    end: int


_NOTHING = _Word(".", ".", 0, 0)


@lru_cache(maxsize=256)
def find_claims(text: str, vocabulary: Vocabulary | None = None) -> tuple[Claim, ...]:
    """Every claim in `text` that a thing is there, in order. Denials, similes, purposes and quotations are left out."""
    vocabulary, words = vocabulary or coco_vocabulary(), _tagged(text)
    texts, ends, unclaimed = [w.text for w in words], [w.end for w in words], _unclaimed(text, words)
    listed = {bisect_left(ends, mention.end): mention for mention in vocabulary.find(text)}  # by their last word
    taken = {place for mention in listed.values() for place in range(mention.start, mention.end)}
    claims: list[Claim] = []
    for index, word in enumerate(words):
        name: str | None = None
        if mention := listed.get(index):
            start, end, name = mention.start, mention.end, mention.object
        elif word.start not in taken and _is_head(words, index):
            first = _compound_start(words, index)
            if not is_negated(texts, first, index + 1) and not is_purpose(texts, first, index + 1, word.text):
                first, name = _name(words, first, index, vocabulary)
                start, end = word.start if words[first].start in taken else words[first].start, word.end
        if name and index not in unclaimed and start >= (claims[-1].end if claims else 0):
            noun = " ".join(_WORD.findall(text[start:end].lower()))
            claims.append(Claim(start, end, name, noun, _lead_in(text, start) + text[start:end]))
    return tuple(claims)


def _tagged(text: str) -> list[_Word]:
    from textblob.en import parser  # it imports all of NLTK, which takes a second

    found = list(_TOKEN.finditer(text))
    tags = parser.find_tags([match[0].lower().replace("’", "'") for match in found])
    return [_Word(word, tag, *match.span()) for (word, tag), match in zip(tags, found, strict=True)]


def _at(words: list[_Word], index: int) -> _Word:
    return words[index] if 0 <= index < len(words) else _NOTHING


def _is_noun(words: list[_Word], index: int) -> bool:
    """The tagger gives each word its commonest tag, so its neighbours settle "a watch" and "the man faces a wall"."""
    before, word, after = (_at(words, index + step) for step in (-1, 0, 1))
    if not word.text[0].isalpha():
        return False
    describes = before.tag.startswith("JJ") or before.text in _DETERMINERS
    if word.tag.startswith("NN"):
        if before.text in ("can", "may", "might", "could", "will", "they", "it", "he", "she", "which", "who"):
            return False
        if after.text in _DETERMINERS - {"'s"} and not describes and not before.tag.startswith(("IN", "VB")):
            return False  # it takes an object
        return not (word.tag == "NNS" and before.tag == "NN" and _opened_as_singular(words, index - 1))
    if visible_noun(f"{before.text} {word.text}") and word.tag not in ("IN", "DT") and after.tag not in ("VB", "DT"):
        return word.tag != "VBZ" or not _opened_as_singular(words, index - 1)  # "a trash can", but not "a bus stops"
    if not visible_noun(word.text) or word.tag in ("IN", "DT"):
        return False
    ends_phrase = not after.tag.startswith(("NN", "JJ"))
    if word.tag.startswith("JJ") and "-" in word.text:
        return ends_phrase  # "a t-shirt"
    if word.tag.startswith(("JJ", "RB", "VBN", "VBD")):
        in_a_list = after.text in (",", "and", "or") and _at(words, index + 2).tag.startswith(("JJ", "NN", "VBN"))
        return describes and ends_phrase and not (in_a_list and word.tag[0] != "V")
    if word.tag == "VBZ":  # "with leaves", but not "the man stands"
        seldom_a_verb = word.text in WORDS["seldom_verbs"] and after.text not in _DETERMINERS
        return describes or before.tag in ("IN", "VBG", "CD") or seldom_a_verb
    joined = "and" in (_at(words, index - 2).text, _at(words, index - 3).text)
    ends_compound = word.tag == "VB" and before.tag == "NN" and not joined  # "a cake stand", not "and a dog stand"
    return (describes and before.text != "this") or ends_compound


def _opened_as_singular(words: list[_Word], index: int) -> bool:
    """Whether the phrase ending here opens with a word such as "a", so that no plural can be its head."""
    while _at(words, index).tag.startswith(_MODIFIER_TAGS) and _at(words, index).text not in ("few", "dozen", "couple"):
        index -= 1
    return _at(words, index).text in _SINGULAR_DETERMINERS


def _is_head(words: list[_Word], index: int) -> bool:
    """Whether this is the last noun of its phrase, and names a thing rather than an amount or a material."""
    word, after = words[index], _at(words, index + 1)
    describes_a_noun = _is_noun(words, index + 1) and after.text not in WORDS["settings"]  # but "a street scene"
    if not _is_noun(words, index) or (describes_a_noun and not _is_plural_head(words, index)):
        return False
    if _is_about_the_photograph(words, index) or _is_idiom(words, index):
        return False
    if after.text == "of" and visible_noun(word.text) in WORDS["portions"]:
        return False
    describes = after.text in WORDS["describing"] or (after.tag == "JJ" and "-" in after.text)  # "snow covered"
    if describes and _at(words, index + 2).tag.startswith(("NN", "JJ")):
        return False
    before = [_at(words, n).text for n in range(index - 4, index)]
    return not ("made" in before and {"of", "from"} & set(before[before.index("made") :]))


def _is_idiom(words: list[_Word], index: int) -> bool:
    """ "The task at hand", "it stands out" and "the tiles are uniform" claim no hand, stand or uniform."""
    before, word, after = (_at(words, index + step).text for step in (-1, 0, 1))
    return not WORDS["idioms"].isdisjoint((f"{before} {word}", f"{word} {after}"))


def _is_plural_head(words: list[_Word], index: int) -> bool:
    """A plural seldom describes the next noun: "legs spread out", but "a sports car"."""
    return words[index].tag == "NNS" and not visible_noun(f"{words[index].text} {_at(words, index + 1).text}")


def _is_about_the_photograph(words: list[_Word], index: int) -> bool:
    """ "At the top", "facing the camera" and "natural light" claim no garment, camera or lamp."""
    word, earlier, before, after = (_at(words, index + step) for step in (0, -2, -1, 1))
    if word.text in WORDS["sides"]:
        return not before.tag.startswith(("JJ", "NN", "VBN"))
    if word.text == "camera":
        return before.text == "the" and earlier.text in WORDS["toward"]
    return word.text == "light" and (
        after.tag.startswith("JJ")
        or (after.text == "," and _at(words, index + 2).tag.startswith("JJ"))
        or not (_opened_as_singular(words, index) or before.tag == "NN")
    )


def _compound_start(words: list[_Word], index: int) -> int:
    before = _at(words, index - 1)
    return index - 1 if before.tag == "NN" or visible_noun(f"{before.text} {words[index].text}") else index


def _name(words: list[_Word], first: int, last: int, vocabulary: Vocabulary) -> tuple[int, str | None]:
    """Where the noun starts, and its singular. A COCO word that the vocabulary passed over needs a compound."""
    lead, head = words[first].text, words[last].text
    compound = f"{lead} {head}" if first < last else ""
    name, whole = visible_noun(head), visible_noun(compound)
    if is_unseen(compound) or (is_unseen(head) and whole not in WORDS["visible"]):
        return last, None
    if whole and not vocabulary.category(whole) and not (name and words[first].tag.startswith("JJ")):
        return first, whole  # "a trash can", but "the right hand" is a hand
    if name and vocabulary.category(name) and name not in WORDS["other_senses"]:
        return first, f"{lead} {name}" if compound and not vocabulary.category(compound) else None
    return last, name


def _lead_in(text: str, start: int) -> str:
    """What comes before a noun in its sentence, cut to whole words if the sentence runs on."""
    before = text[max(0, start - _LONGEST_LEAD_IN) : start]
    if start > _LONGEST_LEAD_IN:
        before = before.partition(" ")[2]
    return _SENTENCE_END.split(before)[-1].lstrip()


def _unclaimed(text: str, words: list[_Word]) -> set[int]:
    """The words of quotations, similes, general remarks and the denials that the vocabulary's rule does not reach."""
    quotations = [] if _QUOTED.fullmatch(text.strip()) else list(_QUOTED.finditer(text))
    quoted = {place for match in quotations for place in range(*match.span())}
    passed, aside, denying, denied = set(), False, False, False
    for index, word in enumerate(words):
        before, after = _at(words, index - 1), _at(words, index + 1)
        if word.text in _CLAUSE_ENDS or word.text in WORDS["after_a_denial"]:
            denying = denied = False
        if word.text in _CLAUSE_ENDS or (word.text == "," and after.tag != "JJ") or word.tag in ("VBZ", "VBP"):
            aside = False
        if aside or denied or word.start in quoted:
            passed.add(index)
        simile = word.text == "like" and before.text not in WORDS["seeming"] and before.tag != "NNS"
        aside = aside or simile or word.text in WORDS["likeness"] or _opens_a_remark(words, index)
        denying = denying or word.text == "no" or (word.text == "any" and _follows_not(words, index))
        examples = (before.text, word.text) == ("such", "as") or word.text == "like"
        lack = word.text == "of" and before.text in WORDS["lacking"]
        denied = denied or lack or (denying and (examples or (word.text == "or" and before.tag == "VBG")))
    return passed


def _follows_not(words: list[_Word], index: int) -> bool:
    return any(_at(words, index - step).text in ("not", "'t", "without") for step in range(1, 5))


def _opens_a_remark(words: list[_Word], index: int) -> bool:
    """ "Typical of", "used to", "a common choice for"."""
    if words[index].text not in WORDS["remarks"]:
        return False
    ahead = [_at(words, index + step).text for step in (1, 2, 3)]
    return ahead[0] in ("of", "to", "in", "with", "by", "among", "as") or "for" in ahead
