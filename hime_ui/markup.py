"""HTML from templates that escape everything, so that users' and models' text stays text."""

import base64
import io
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader

from hime_core.data.images import ImageLike, load_image
from hime_core.judging.memory import UNCHECKED
from hime_core.methods import METHODS
from hime_ui.wording import CHAIR_TERMS, GROUPS, NO_MAP, NOTHING_CLAIMED, chances, interval, number, percent

TEMPLATES = Path(__file__).with_name("templates")

environment = Environment(loader=FileSystemLoader(TEMPLATES), autoescape=True)
environment.globals |= {"number": number, "interval": interval, "methods": METHODS, "groups": GROUPS}
environment.globals |= {"percent": percent, "unchecked": UNCHECKED.reason, "nothing_claimed": NOTHING_CLAIMED}
environment.globals |= {"chances": chances, "no_map": NO_MAP, "chair_terms": CHAIR_TERMS}
parts: Any = environment.get_template("parts.jinja").module
page_parts: Any = environment.get_template("page.jinja").module


def thumbnail(photo: ImageLike, side: int = 240) -> str:
    """A small JPEG as a data address."""
    picture, jpeg = load_image(photo), io.BytesIO()
    picture.thumbnail((side, side))
    picture.save(jpeg, "JPEG", quality=75)
    return "data:image/jpeg;base64," + base64.b64encode(jpeg.getvalue()).decode()
