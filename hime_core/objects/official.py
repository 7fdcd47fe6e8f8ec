"""The counting rules of the official CHAIR script, over a synonyms file that the user supplies."""

import hashlib
import re
from unicodedata import normalize

from hime_core.common.errors import HimeError
from hime_core.common.files import PathLike
from hime_core.common.records import read_lines
from hime_core.objects.vocabulary import Mention, Token, Vocabulary, coco_vocabulary

# As in the Treebank tokeniser, hyphenated and slashed compounds stay whole, so "man-made" is no man.
_TOKEN = re.compile(r"\w+(?:[-/.]\w+)*|\S")
_ANIMALS = "bird cat dog horse sheep cow elephant bear zebra giraffe animal cub".split()
# Two words that the script reads as one, beside the file's own two-word names.
_JOINED = {
    **{f"{age} {animal}": animal for age in ("baby", "adult") for animal in _ANIMALS},
    **{f"passenger {vehicle}": vehicle for vehicle in ("jet", "train")},
    "toilet seat": "toilet",
    "train track": "train track",
}
# The script reduces verbs to their stems too, so "seated" counts as a chair.
_LEMMAS = {
    "persons": "person",
    "busses": "bus",
    "seated": "seat",
    "tied": "tie",
}


class OfficialVocabulary(Vocabulary):
    """Every listed word counts wherever it stands, negated or not."""

    def __init__(self, synonyms: dict[str, list[str]]) -> None:
        super().__init__(synonyms)
        heads = {word for names in self.synonyms.values() for name in names for word in name.split()}
        self._lemmas = Vocabulary(dict.fromkeys(heads | {"track", *_ANIMALS}, ())).forms
        self._lemmas |= _LEMMAS

    @property
    def name(self) -> str:
        return f"official-{hashlib.sha256(repr(sorted(self.forms.items())).encode()).hexdigest()[:8]}"

    def category(self, label: str) -> str | None:
        ours = coco_vocabulary().category(label)
        return super().category(label) or (ours if ours in self.synonyms else None)

    def trigger_words(self) -> dict[str, str]:
        """Ours and the file's together, so that an edit is not fitted to one list's gaps."""
        ours = {word: name for word, name in coco_vocabulary().trigger_words().items() if name in self.synonyms}
        return (
            ours | super().trigger_words() | {w: self.forms[stem] for w, stem in _LEMMAS.items() if stem in self.forms}
        )

    def find(self, text: str) -> list[Mention]:
        words = [Token(self._lemmas.get(m[0].lower(), m[0].lower()), *m.span()) for m in _TOKEN.finditer(text)]
        terms: list[Token] = []
        index = 0
        while index < len(words):
            two = words[index : index + 2]
            phrase = " ".join(word.text for word in two)
            if len(two) == 2 and (phrase in _JOINED or phrase in self.forms):
                terms.append(Token(_JOINED.get(phrase, phrase), two[0].start, two[1].end))
                index += 2
            else:
                terms.append(words[index])
                index += 1
        if any(term.text == "toilet" for term in terms):
            terms = [term for term in terms if term.text != "seat"]
        return [Mention(term.start, term.end, self.forms[term.text]) for term in terms if term.text in self.forms]


def read_vocabulary(synonyms: PathLike | None) -> Vocabulary:
    """The official rules over a synonyms file (one category a line, its name first), or else our vocabulary."""
    if synonyms is None:
        return coco_vocabulary()
    table: dict[str, list[str]] = {}
    for where, line in read_lines(synonyms):
        names = [" ".join(name.lower().split()) for name in normalize("NFKC", line).split(",") if name.strip()]
        if not names or "\t" in line.strip() or not all(re.fullmatch(r"[\w'’ -]+", name) for name in names):
            raise HimeError(f"{where}: expected a category and its synonyms, separated by commas.")
        table.setdefault(names[0], []).extend(names[1:])
    return OfficialVocabulary(table)
