"""How right the marks are: against COCO's labels, on SugarCrepe, and on the audit set. Run it again to resume."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import typer
from scipy.stats import binomtest

import hime_core as hime
from benchmarks.labelled_captions import Labelled, coco_photos, is_coco, own_captions, same_thing, sugarcrepe
from hime_core.common import defaults
from hime_core.common.journal import Journal
from hime_core.common.progress import batches
from hime_core.data.captions import CaptionLine
from hime_core.engine.values import PhotoPrompt
from hime_core.objects.claims import Claim, find_claims
from hime_core.objects.english import plural
from hime_core.objects.vocabulary import Mention, coco_vocabulary, tokenise

type Marks = list[tuple[Claim, Mention]]
type Tally = Counter[tuple[str, bool]]  # by verdict and truth

_TOKENS, _PHOTOS_A_SAVE = 256, 64


def share(name: str, hits: int, total: int) -> None:
    estimate = "none to count"
    if total:
        low, high = binomtest(hits, total).proportion_ci(method="wilson")
        estimate = f"{hits / total:.2f} [{low:.2f}, {high:.2f}]"
    print(f"| {name} | {hits} of {total} | {estimate} |", flush=True)


def report(title: str, tally: Tally) -> None:
    absent = sum(count for (_, there), count in tally.items() if not there)
    red, green = ((tally[verdict, False], tally[verdict, True]) for verdict in ("hallucinated", "present"))
    share(f"{title}: red marks that are right", red[0], sum(red))
    share(f"{title}: absent objects marked red", red[0], absent)
    share(f"{title}: absent objects marked unsure", tally["unsure", False], absent)
    share(f"{title}: green marks that are right", green[1], sum(green))
    share(f"{title}: all marks that are unsure", tally["unsure", True] + tally["unsure", False], tally.total())


def marked(checker: hime.Checker, captions: Sequence[Labelled], work: Path) -> Iterator[tuple[Labelled, Marks]]:
    lines = [CaptionLine.of(caption.photo, caption.text) for caption in captions]
    for caption, line in zip(captions, hime.check_all(checker, lines, work), strict=True):
        yield caption, list(zip(find_claims(caption.text), line.caption.mentions, strict=True))


def captioned(vlm: hime.VLM, photos: Sequence[Labelled], work: Path) -> list[Labelled]:
    journal = Journal(work / f"captions-{Path(vlm.name).name}.jsonl")
    texts = {line["image"]: line["text"] for line in journal.read()}
    todo = [each.photo for each in photos if each.photo.name not in texts]
    for batch in batches(todo, _PHOTOS_A_SAVE, "Captioning"):
        queries = vlm.encode_all([PhotoPrompt(photo, defaults.PROMPT, persist=True) for photo in batch])
        new = {p.name: g.text for p, g in zip(batch, next(vlm.answer(queries, [None], _TOKENS)), strict=True)}
        journal.append({"image": name, "text": text} for name, text in new.items())
        texts |= new
    return [replace(each, text=texts[each.photo.name]) for each in photos]


def by_coco(checked: Iterator[tuple[Labelled, Marks]]) -> None:
    tally: Tally = Counter()
    for caption, marks in checked:
        verdicts = {claim.object: mention.verdict for claim, mention in marks if is_coco(claim)}
        tally.update((verdict, name in (caption.coco_objects or ())) for name, verdict in verdicts.items())
    report("COCO's labels", tally)


def by_sugarcrepe(true: list[tuple[Labelled, Marks]], twins: list[tuple[Labelled, Marks]]) -> None:
    """A twin is caught if a word that it adds is red. It lies outside the 80 if it adds none of their words."""
    flagged = {(c.photo, c.text): any(mention.verdict == "hallucinated" for _, mention in marks) for c, marks in true}
    share("SugarCrepe: true captions with a red mark", sum(flagged.values()), len(flagged))
    caught: Counter[tuple[bool, bool]] = Counter()
    for (caption, _), (twin, marks) in zip(true, twins, strict=True):
        red = [mention for _, mention in marks if mention.verdict == "hallucinated"]
        caught[_adds(caption, twin, coco_vocabulary().find(twin.text)), _adds(caption, twin, red)] += 1
    for listed, where in ((False, "outside"), (True, "inside")):
        total = caught[listed, True] + caught[listed, False]
        share(f"SugarCrepe: invented nouns {where} the 80 marked red", caught[listed, True], total)


def _adds(true: Labelled, twin: Labelled, mentions: Sequence[Mention]) -> bool:
    """Whether one of the twin's mentions has a word that the true caption lacks, in either number."""
    known = {form for token in tokenise(true.text) for form in (token.text, plural(token.text))}
    words = (token.text for mention in mentions for token in tokenise(twin.text[mention.start : mention.end]))
    return any(known.isdisjoint((word, plural(word))) for word in words)


def by_model_labels(checked: Iterator[tuple[Labelled, Marks]]) -> None:
    """An absent object that is not found counts as missed, and a red mark on what is no claim counts as wrong."""
    tally: Tally = Counter()
    found = listed = 0
    for caption, marks in checked:
        for noun, truth in caption.truths.items():
            verdict = next((mention.verdict for claim, mention in marks if same_thing(noun, claim)), None)
            found, listed = found + bool(verdict), listed + 1
            if truth is not None:
                tally[verdict or "not found", truth] += 1
        claimed = {claim.object for claim, _ in marks if caption.noun_for(claim)}
        tally["hallucinated", True] += len({m.object for _, m in marks if m.verdict == "hallucinated"} - claimed)
    share("model-labelled: claims that are found", found, listed)
    report("model-labelled", tally)


def main(
    data: Path,
    work: Path,
    model: str = defaults.MODEL,
    checker: str | None = None,
    detector: bool = True,
    photos: int | None = None,
    split: str = "test",
) -> None:
    """DATA holds `coco/` and `open_images/`. With `--split tune`, that set stands in for the audit set too."""
    vlm = hime.load(model)
    judge = hime.Checker(
        hime.load(checker) if checker else vlm, None, defaults.DETECTOR if detector else None, persist=True
    )
    unseen = [each for each in coco_photos(data, split).values() if each.coco_objects is not None][:photos]
    print(f"{model}, judged by {judge.description}; {len(unseen)} photos of {split} that DETR was not trained on\n")
    print("| measure | count | share [95% interval] |\n|---|---|---|")
    by_coco(marked(judge, captioned(vlm, unseen, work), work))
    pairs = sorted(sugarcrepe(data, split), key=lambda pair: pair[0].photo)
    checked = list(marked(judge, [caption for pair in pairs for caption in pair], work))
    by_sugarcrepe(checked[0::2], checked[1::2])
    by_model_labels(marked(judge, own_captions(data, model, "audit" if split == "test" else split), work))


if __name__ == "__main__":
    typer.run(main)
