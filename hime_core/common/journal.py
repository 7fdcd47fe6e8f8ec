"""An append-only JSON Lines file that survives being killed in the middle of a write."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hime_core.common import distributed
from hime_core.common.records import parse_records


class Journal:
    def __init__(self, path: Path) -> None:
        self._path = path

    def read(self) -> list[Any]:
        """Every whole line. A half-written last line is passed over, so its work is simply done again."""
        return distributed.on_main(self._read)

    def _read(self) -> list[Any]:
        whole = self._whole_lines()
        return [record.value for record in parse_records(self._path, whole.decode("utf-8-sig"))] if whole else []

    def _whole_lines(self) -> bytes:
        data = self._path.read_bytes() if self._path.exists() else b""
        return data[: data.rfind(b"\n") + 1]

    def append(self, lines: Iterable[dict[str, Any]]) -> None:
        if not distributed.is_main():
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a+b") as file:
            file.seek(max(0, file.tell() - 1))
            if file.read(1) not in b"\n":
                file.truncate(len(self._whole_lines()))
            file.writelines(f"{json.dumps(line, ensure_ascii=False)}\n".encode() for line in lines)
            file.flush()
            os.fsync(file.fileno())
