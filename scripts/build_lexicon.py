"""Derive `hime_core/objects/nouns.txt`, the English nouns that can name a visible thing, from WordNet 3.0.

Run `python -m scripts.build_lexicon FOLDER` with WordNet's database folder, which Debian's wordnet-base provides.
"""

import re
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import typer

from hime_core.objects.lexicon import NOUNS

# By the number of WordNet's lexicographer file. The other files hold acts, feelings, times and the like.
_VISIBLE = {5: "animal", 6: "artifact", 8: "body", 13: "food", 17: "object", 18: "person", 20: "plant", 27: "substance"}
_LEAST_SHARE = 0.3  # of a noun's uses that must be for something visible; in a caption, far more of them are
_NOTICE_LINES = 29


class Sense(NamedTuple):
    file: int
    words: list[str]
    is_named: bool  # one particular thing, such as a river or a painter


def main(wordnet: Path) -> None:
    data = (wordnet / "data.noun").read_text().splitlines()
    senses = {line[:8]: _sense(line.split()) for line in data[_NOTICE_LINES:]}
    uses: Counter[tuple[str, int]] = Counter()
    for key, sense_number, count in map(str.split, (wordnet / "cntlist.rev").read_text().splitlines()):
        if "%1:" in key:
            uses[key.partition("%")[0], int(sense_number)] += int(count)
    nouns = set()
    for fields in map(str.split, (wordnet / "index.noun").read_text().splitlines()[_NOTICE_LINES:]):
        lemma, visible, total = fields[0], 0.0, 0.0
        for number, offset in enumerate(fields[-int(fields[2]) :], start=1):
            if lemma in (sense := senses[offset]).words and not sense.is_named:
                weight = ((uses[lemma, number] + 1) / number) ** 0.5  # senses are listed from common to rare
                visible, total = visible + weight * (sense.file in _VISIBLE), total + weight
        if visible > _LEAST_SHARE * total and re.fullmatch(r"[a-z]{3,}|[a-z]+[_-][a-z]{2,}", lemma):
            nouns.add(re.sub("[_-]", " ", lemma))
    notice = [f"# {line.strip().partition(' ')[2]}".rstrip() for line in data[:_NOTICE_LINES]]
    header = ["# Made by scripts/build_lexicon.py from WordNet, whose notice follows.", "#", *notice]
    NOUNS.write_text("\n".join([*header, *sorted(nouns), ""]))


def _sense(fields: list[str]) -> Sense:
    return Sense(int(fields[1]), fields[4 : 4 + 2 * int(fields[3], 16) : 2], "@i" in fields)


if __name__ == "__main__":
    typer.run(main)
