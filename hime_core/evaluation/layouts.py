"""Working out which field of a file holds what. Where its layout leaves that open, the user is asked."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from hime_core.common.errors import HimeError
from hime_core.common.records import Record, canonical_id
from hime_core.common.tables import field_name, read_rows
from hime_core.common.text import encodable

type Kind = Literal["captions", "yes-no answers", "questions"]
type Choices = Mapping[str, str]  # the field that the user named for a role

# The names that each role goes by, the most specific first.
ROLES = {
    "reply": ("prediction", "response", "caption", "answer", "text", "output", "pred", "reply", "filtered_resps"),
    "photo": ("image_id", "image", "image_path", "image_source", "image_name", "image_file", "file_name", "filename",
              "img", "img_id", "img_path", "photo"),
    "id": ("question_id", "qid", "id"),
    "row": ("doc_id", "index"),
    "question": ("question", "prompt", "input", "query", "instruction"),
    "label": ("label", "target", "gt", "gt_answer", "gt_ans", "ground_truth", "truth", "gold"),
    "category": ("category", "split", "task"),
}  # fmt: skip
_KNOWN = [name for names in ROLES.values() for name in names]
_LIKE_A_REPLY = re.compile(r"caption|answer|respon|pred|output|generat|reply|text|descri|completion")
_LIKE_THE_TRUTH = re.compile(r"(^|_)(gt|ref|reference|ground|gold|human|true|target|prompt|question|input)(_|$)")
_YES_OR_NO = re.compile(r"\W*(yes|no)\b", re.IGNORECASE)
_SENTENCE = re.compile(r"[A-Z]\w* [^.]*\w\.|(\S+\s+){12}")
_PHOTO_FILE = re.compile(r"\.(jpe?g|png|webp|bmp|gif|tiff?|heic|avif)$", re.IGNORECASE)
_LABELS = {"yes": True, "true": True, "1": True, "no": False, "false": False, "0": False}
_LONGEST_NAME = 1000  # anything longer in a photo's field is the photo itself


@dataclass(frozen=True)
class Row:
    """A question, its answer, or both, in whatever layout they came. A text that the file lacks is empty."""

    where: str
    reply: str = ""
    arm: str = ""
    id: str = ""
    number: str = ""  # its place in the table that it was saved from
    photos: dict[str, str] = field(default_factory=dict)  # by field
    ids: dict[str, str] = field(default_factory=dict)  # by field
    question: str = ""
    label: bool | None = None
    label_is_assumed: bool = False  # it is from a field that might have been another reply
    categories: tuple[str, ...] = ()
    fields: dict[str, Any] = field(default_factory=dict)


def parse_choices(options: Iterable[str]) -> Choices:
    """From `--field` options, each ROLE=NAME or a bare NAME, which is the reply unless it is known as a photo or id."""
    choices = {}
    for option in options:
        role, _, name = map(field_name, option.rpartition("="))
        if role and role not in ROLES:
            raise HimeError(f"--field takes NAME or ROLE=NAME, where ROLE is one of {', '.join(ROLES)}; not {role!r}.")
        choices[role or ("photo" if name in ROLES["photo"] + ROLES["id"] + ROLES["row"] else "reply")] = name
    return choices


def read_layout(path: Path, kind: Kind, choices: Choices | None = None) -> list[Row]:
    """The rows of a file. Of `choices`, those hold that name one of its fields."""
    records = [Record(where, _unnested(row)) for where, row in read_rows(path, [*_KNOWN, *(choices or {}).values()])]
    columns: dict[str, list[Any]] = {}
    for record in records:
        for name, value in record.value.items():
            columns.setdefault(name, []).append(value)
    chosen = {role: name for role, name in (choices or {}).items() if name in columns}
    free = {name: values for name, values in columns.items() if name not in chosen.values()}
    names = {role: [chosen[role]] if role in chosen else [n for n in ROLES[role] if n in free] for role in ROLES}
    if "photo" not in chosen:  # a photo's file name shows what its field is, whatever that is called
        names["photo"] += [n for n, values in free.items() if n not in _KNOWN and _mostly(_PHOTO_FILE.search, values)]
    if kind == "questions" or (kind == "yes-no answers" and _are_questions(free.get("text", []))):
        names["question"] += ["text"] if free.pop("text", None) else []
    names["reply"] = [] if kind == "questions" else [chosen.get("reply") or _reply_field(path, free, kind)]
    if names["reply"] == [""]:
        raise HimeError(
            f"{path} has no field that is known to hold the reply; name one of {', '.join(columns)} with --field."
        )
    assumed = False
    if kind == "captions":
        names["label"] = []
    elif not names["label"] and names["reply"] != ["answer"] and _are_labels(free.get("answer", [None])):
        names["label"], assumed = ["answer"], names["reply"] not in ([], ["prediction"])
    return [_row(record, names, assumed) for record in records]


def _unnested(row: dict[str, Any]) -> dict[str, Any]:
    """LLaVA has room for more in `metadata`. lmms-eval keeps a question in `doc`, and inside each metric."""
    if "filtered_resps" not in row:
        return (row["metadata"] if isinstance(row.get("metadata"), dict) else {}) | row
    inner: dict[str, Any] = {}
    for name, value in row.items():
        if not isinstance(value, dict):
            continue
        if name == "doc":
            inner |= value
        elif name.startswith("mme_"):
            inner |= {"image": value.get("question_id"), "category": value.get("category")}
        elif "chair" in name:
            inner |= {"image_id": value.get("image_id"), "objects": value.get("answer")}
    return inner | row


def _reply_field(path: Path, columns: dict[str, list[Any]], kind: Kind) -> str:
    if "filtered_resps" in columns:  # lmms-eval
        return "filtered_resps"
    texts = {name: [_text(value) for value in values] for name, values in columns.items()}
    named = [name for name in ROLES["reply"] if name in columns and any(map(_text_or_blank, columns[name]))]
    others = [name for name in columns if name not in _KNOWN and _could_be_replies(name, texts[name], kind)]
    if "prediction" in named:  # VLMEvalKit, where `answer` is the truth
        named, others = [name for name in named if name != "answer"], []
    if not named:
        return ""
    bare = all(text.lower() in ("yes", "no") for text in texts[named[0]])
    if named + others == ["answer"] and bare and {"question", "category"} <= columns.keys():
        raise HimeError(
            f"{path} looks like a file of questions; if `answer` is the model's reply, say so with --field."
        )
    if rival := next((name for name in named + others if texts[name] != texts[named[0]]), None):
        raise HimeError(f"{path}: either `{named[0]}` or `{rival}` could be the model's reply; name it with --field.")
    return named[0]


def _could_be_replies(name: str, texts: list[str], kind: Kind) -> bool:
    if _LIKE_THE_TRUTH.search(name):
        return False
    if _LIKE_A_REPLY.search(name) and _mostly(lambda text: " " in text, texts):
        return True
    return (
        _mostly(_SENTENCE.match, texts) and len(set(texts)) > 1
        if kind == "captions"
        else _mostly(_YES_OR_NO.match, texts)
    )


def _mostly(holds: Callable[[str], object], values: list[Any]) -> bool:
    return 2 * sum(bool(holds(_text(value))) for value in values) > len(values)


def _are_questions(values: list[Any]) -> bool:
    return bool(values) and all("?" in _text(value) and not _YES_OR_NO.match(_text(value)) for value in values)


def _are_labels(values: list[Any]) -> bool:
    return _mostly(lambda text: _label(text) is not None, values)


def _label(value: Any) -> bool | None:
    return _LABELS.get(_text(value).lower().removesuffix(".0").rstrip("."))


def _text_or_blank(value: Any) -> bool:
    """Whether a value is one text or number, or nothing. A list of one stands for what it holds."""
    if isinstance(value, list):
        return len(value) <= 1 and all(not isinstance(part, list | dict) for part in value)
    return not isinstance(value, dict)


def _text(value: Any) -> str:
    if not _text_or_blank(value):
        return ""
    value = next(iter(value), None) if isinstance(value, list) else value
    return "" if value is None or value != value else encodable(str(value)).strip()  # pandas writes NaN for a blank


def _row(record: Record, names: dict[str, list[str]], assumed: bool) -> Row:
    where, values = record
    given = {role: {n: text for n in names[role] if (text := _text(values.get(n)))} for role in ROLES}
    first = {role: next(iter(texts.values()), "") for role, texts in given.items()}
    for name in names["reply"]:
        if name not in values:
            raise HimeError(f"{where}: there is no `{name}`, which holds the reply elsewhere in the file.")
        if not _text_or_blank(values[name]):
            raise HimeError(f"{where}: `{name}` must be one text.")
    labels = {_label(text) for text in given["label"].values()}
    if None in labels or len(labels) > 1:
        raise HimeError(f"{where}: the right answer must be either yes or no, not {given['label']}.")
    try:
        return Row(
            where=where,
            reply=unicodedata.normalize("NFKC", first["reply"]),
            arm=_text(values.get("arm")),
            id=first["id"] and canonical_id(first["id"]),
            number=first["row"] and canonical_id(first["row"]),
            photos={
                name: text.replace("\\", "/") for name, text in given["photo"].items() if len(text) < _LONGEST_NAME
            },
            ids=given["id"],
            question=first["question"],
            label=next(iter(labels), None),
            label_is_assumed=assumed,
            categories=tuple(filter(None, map(str.strip, first["category"].split(",")))),
            fields=values,
        )
    except ValueError as error:
        raise HimeError(f"{where}: {error}") from None
