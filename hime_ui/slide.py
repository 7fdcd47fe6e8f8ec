"""A comparison as one picture, of a slide's width."""

import re
from collections.abc import Sequence
from itertools import accumulate

from PIL import Image, ImageDraw, ImageFont, ImageOps

from hime_core.judging.verdicts import Caption

_WIDTH, _HEIGHT, _MARGIN, _PHOTO = 1920, 1080, 40, 440
_SIZE, _LINE = 22, 31
_FILLS = {"present": "#d1fae5", "hallucinated": "#fca5a5", "unsure": "#fde68a"}
_SIGNS = {"present": "", "hallucinated": " [x]", "unsure": " [?]"}  # in letters that Pillow's own font has
_LEGEND = "Green: in the photo. Red, with [x]: invented. Yellow, with [?]: unsure. The marks are a model's judgement."
_GREY = "#4b5563"


def draw_slide(photo: Image.Image, model: str, columns: Sequence[tuple[str, str, Caption]]) -> Image.Image:
    """Each column is a title, a setting and a caption. Long captions make the picture taller."""
    width = (_WIDTH - _PHOTO - 2 * _MARGIN) // len(columns) - _MARGIN
    small, usual, large = (ImageFont.load_default(size) for size in (16, _SIZE, 32))
    laid = [
        [
            (_lay_out([(title, None)], large, width), large),
            (_lay_out([(setting, None)], small, width), small),
            (_lay_out(_marked(caption), usual, width), usual),
        ]
        for title, setting, caption in columns
    ]
    tops = [list(accumulate((_LINE * (words[-1][1] + 1.3) for words, _ in own), initial=110)) for own in laid]
    slide = Image.new("RGB", (_WIDTH, max(_HEIGHT, round(max(top[-1] for top in tops)) + 2 * _MARGIN)), "white")
    draw = ImageDraw.Draw(slide)
    draw.text((_MARGIN, _MARGIN), f"{model}, before and after a weight edit", "black", large)
    draw.text((_MARGIN, slide.height - _MARGIN), f"{_LEGEND} Made with HIME Studio.", _GREY, small)
    slide.paste(ImageOps.contain(photo, (_PHOTO, _HEIGHT - 240)), (_MARGIN, 110))
    for number, (blocks, starts) in enumerate(zip(laid, tops, strict=True)):
        left = _PHOTO + 2 * _MARGIN + number * (width + _MARGIN)
        for (words, font), top in zip(blocks, starts, strict=False):
            for x, line, word, verdict in words:
                corner = left + x, top + line * _LINE
                if verdict:
                    draw.rectangle([corner, (corner[0] + font.getlength(word), corner[1] + _LINE - 4)], _FILLS[verdict])
                draw.text(corner, word, _GREY if font is small else "black", font)
    return slide


def _marked(caption: Caption) -> list[tuple[str, str | None]]:
    pieces = [(text + _SIGNS[m.verdict], str(m.verdict)) if m else (text, None) for text, m in caption.pieces()]
    return [*pieces, (" ... (cut by the token limit)" * caption.is_cut, None)]


def _lay_out(
    pieces: Sequence[tuple[str, str | None]], font: ImageFont.FreeTypeFont | ImageFont.ImageFont, width: int
) -> list[tuple[float, int, str, str | None]]:
    """Each word with its distance from the left, its line and its verdict."""
    words, x, line = list[tuple[float, int, str, str | None]]([(0, 0, "", None)]), 0.0, 0
    for text, verdict in pieces:
        for word in re.findall(r"\n+|[^\S\n]+|\S{1,24}", text):
            length = 0 if word[0] == "\n" else font.getlength(word)
            if word[0] == "\n" or (x + length > width and any(map(str.isalnum, word))):
                x, line = 0, line + 1
            words.append((x, line, word.strip("\n"), verdict))
            x += length
    return words
