"""An append-only JSON Lines file that survives being killed in the middle of a write."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hime_core import ranks
from hime_core.data.records import read_records


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> list[Any]:
        """Every whole line. A half-written last line is cut off, so its work is simply done again."""
        return ranks.on_first(self._read)

    def _read(self) -> list[Any]:
        whole = self._path.read_bytes().rfind(b"\n") + 1 if self._path.exists() else 0
        if self._path.exists():
            os.truncate(self._path, whole)
        return [record.value for record in read_records(self._path)] if whole else []

    def append(self, lines: Iterable[dict[str, Any]]) -> None:
        if not ranks.is_first():
            return
        with self._path.open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
            file.flush()
            os.fsync(file.fileno())
