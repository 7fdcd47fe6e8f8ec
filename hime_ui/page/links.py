"""A link that restores the Compare tab: the model, the settings, the decoding and an example photo."""

from pathlib import Path
from urllib.parse import parse_qsl, urlencode

from hime_core.common.errors import HimeError
from hime_core.editing.settings import Setting
from hime_ui.page import examples
from hime_ui.page.session import Session

_CHOICES = ("prompt", "tokens", "beams", "decoder", "decoder_edited")


def link(session: Session) -> str:
    """The part of an address from its question mark. An uploaded photo or profile stays out of it."""
    fields = {"model": session.choices.model, "slot": session.slot}
    fields |= {name: getattr(session.choices, name) for name in _CHOICES}
    if session.photo and session.photo.path in examples.PATHS.values():
        fields["example"] = Path(session.photo.path).stem
    for slot in session.shown_slots:
        setting = dict(session.editing(slot).setting)
        setting["layers"] = "{}:{}".format(*setting["layers"])
        fields |= {f"{slot}.{name}": value for name, value in setting.items() if name != "method"}
    return "?" + urlencode(fields, safe=":/")


def follow(session: Session, query: str) -> None:
    """A link can choose only a model that has a profile here, so that opening one downloads no other."""
    fields = dict(parse_qsl(query.removeprefix("?")))
    if query == session.link or "model" not in fields:
        return
    session.link = query
    if fields["model"] not in session.studio.profiles:
        raise HimeError(f"The link is for {fields['model']}, which this app has no profile for.")
    session.choose(decoder="")
    session.choose(**{name: fields[name] for name in ("model", *_CHOICES) if name in fields})
    session.choose_photo(examples.PATHS.get(fields.get("example", "")))
    for slot in session.slots:
        if own := {name: fields[f"{slot}.{name}"] for name in Setting.model_fields if f"{slot}.{name}" in fields}:
            session.choose_slot(slot)
            session.adjust(**own | {"method": session.editing().setting.method})
    session.choose_slot(fields.get("slot", ""))
