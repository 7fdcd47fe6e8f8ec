"""Which English nouns can name a visible thing: WordNet's list, with our corrections for captions."""

import tomllib
from functools import cache
from pathlib import Path

from hime_core.objects.english import plural

NOUNS = Path(__file__).with_name("nouns.txt")
CORRECTIONS = Path(__file__).with_name("claims.toml")
WORDS = {
    name: frozenset(word.replace("_", " ") for word in listing.split())
    for name, listing in tomllib.loads(CORRECTIONS.read_text(encoding="utf-8")).items()
}
_UNSEEN = {form for name in ("abstract", "vague") for noun in WORDS[name] for form in (noun, plural(noun))}
_UNSEEN -= WORDS["always_plural"]


@cache
def _singulars() -> dict[str, str]:
    """From each form of each visible noun to its singular."""
    nouns = NOUNS.read_text(encoding="utf-8").splitlines()
    listed = {noun for noun in nouns if not noun.startswith("#")} - WORDS["not_compounds"] | WORDS["visible"]
    forms = {noun: noun for noun in listed} | {plural(noun): noun for noun in sorted(listed)}
    forms |= {noun: noun for noun in WORDS["always_plural"]}
    return {form: noun for form, noun in forms.items() if not is_unseen(form)}


def is_unseen(words: str) -> bool:
    """Whether we list this noun as abstract or vague."""
    return words.replace("-", " ") in _UNSEEN


def visible_noun(words: str) -> str | None:
    """The singular of a word or compound such as "trash cans", or None if it names nothing that a photo could show."""
    return _singulars().get(words.replace("-", " "))


def takes_no_article(word: str) -> bool:
    """Whether a noun is a plural, or names a stuff such as grass."""
    is_plural = word in WORDS["always_plural"] or visible_noun(word) not in (None, word.replace("-", " "))
    return is_plural or word in WORDS["uncounted"]


def is_word(text: str) -> bool:
    """Whether this is a whole English word of three letters or more, as far as the tagger's lexicon knows."""
    from textblob.en import lexicon

    return len(text) > 2 and text.isalpha() and text in lexicon
