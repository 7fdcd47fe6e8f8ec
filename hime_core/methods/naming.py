"""Arms as users write them and run folders name them, such as "hime k=5 vcd alpha=2 beams=3"."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from pydantic import TypeAdapter, ValidationError

from hime_core.common.errors import HimeError, first_line
from hime_core.editing.edit import Edit
from hime_core.editing.provenance import Provenance
from hime_core.editing.settings import Setting
from hime_core.engine.arms import ORIGINAL, Arm, Decoder, original_with, traits_of
from hime_core.engine.values import check_decoding
from hime_core.methods import DECODERS, METHODS

ADAPTED = "(adapted)"


def parse_arm(text: str, cut_edit: Callable[..., Edit], provenance: Provenance) -> Arm:
    """A parameter that both an edit and the decoder have is the decoder's if it follows the decoder's name."""
    words = [word for word in text.split() if word != ADAPTED]
    kind = next((word for word in words if word in DECODERS), None)
    settable = {field.name: field.repr for field in fields(DECODERS[kind])} if kind else {}
    options: dict[str, Any] = {}
    parameters: dict[str, Any] = {}
    beams, follows = traits_of(kind and DECODERS[kind]).beams, False
    for word in words:
        name, equals, value = word.partition("=")
        if word == kind:
            follows = True
        elif word == "paper":
            options["paper"] = True
        elif name == "beams" and value.isdecimal():
            check_decoding(num_beams=(beams := int(value)))
        elif equals and settable.get(name) and (follows or name not in Setting.model_fields):
            parameters[name] = value
        elif equals and name in Setting.model_fields:
            options[name] = value
        elif word in METHODS and "method" not in options:
            options["method"] = word
        elif word != ORIGINAL.name:
            raise HimeError(_not_understood(word, kind, [name for name, shown in settable.items() if shown]))
    is_edited = options or not (kind or beams or ORIGINAL.name in words)
    edit = cut_edit(**options) if is_edited else None
    if not (kind or edit):
        return original_with(beams) if beams else ORIGINAL
    parameters |= {name: getattr(provenance, name) for name, shown in settable.items() if not shown}
    decoder = _decoder(kind, parameters) if kind else None
    names = [edit.label if edit else "", kind, ADAPTED * traits_of(decoder).adapted, *_settings(decoder)]
    return Arm(" ".join(filter(None, [*names, f"beams={beams}" if beams else ""])), edit, decoder, beams)


def _settings(decoder: Decoder | None) -> list[str]:
    """Each parameter as `name=value`. One that is None by default is left out while it is None."""
    values = [(own, getattr(decoder, own.name)) for own in fields(decoder) if own.repr] if decoder else []
    return [f"{own.name}={value}" for own, value in values if value is not None or own.default is not None]


def _decoder(kind: str, parameters: dict[str, Any]) -> Decoder:
    try:
        return TypeAdapter(DECODERS[kind]).validate_python(parameters)
    except ValidationError as error:
        raise HimeError(f"Bad parameter of {kind}, {first_line(error)}.") from None


def _not_understood(word: str, kind: str | None, parameters: list[str]) -> str:
    if "=" not in word:
        known = f"name at most one method ({', '.join(METHODS)}) and one decoder ({', '.join(DECODERS)})"
    else:
        known = f"{kind} takes {', '.join(parameters)} and beams" if kind else 'write one as "hime k=5 layers=20:32"'
    return f"An arm cannot have {word!r}; {known}."
