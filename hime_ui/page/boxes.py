"""Drawing the detector's boxes on a photo."""

from PIL import Image, ImageDraw, ImageFont

from hime_core.judging.detection import Box
from hime_ui.chart_style import PALETTE

_SIDE = 800


def with_boxes(picture: Image.Image, boxes: list[Box]) -> Image.Image:
    scale = _SIDE / max(picture.size)
    canvas = picture.resize((max(1, round(picture.width * scale)), max(1, round(picture.height * scale))))
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(22)
    names = sorted({box.object for box in boxes})
    for box in sorted(boxes, key=lambda box: box.score):
        colour = PALETTE[names.index(box.object) % len(PALETTE)]
        corners = [share * side for share, side in zip(box.corners, canvas.size * 2, strict=True)]
        text, origin = f" {box.object} {box.score:.2f} ", (corners[0], corners[1] + 2)
        draw.rectangle(corners, outline=colour, width=3)
        draw.rectangle(draw.textbbox(origin, text, font), fill=colour, outline=colour, width=3)
        draw.text(origin, text, "black", font)
    return canvas
