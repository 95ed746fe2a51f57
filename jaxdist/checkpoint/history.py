"""`metrics.jsonl`: one row of history a line."""

import contextlib
import json
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

FILE_NAME = "metrics.jsonl"
Row = dict[str, Any]


def read_history(folder: str | os.PathLike[str]) -> list[Row]:
    """The rows that `fit` returned, of a finished, running or crashed run.

    Each has `step`, `loss` and `metrics`, and `seconds` and `wire_bytes` since the run began.
    """
    path = Path(folder).expanduser()
    path = path if path.is_file() else path / FILE_NAME
    if not path.is_file():
        raise ValueError(f"{path} does not exist: pass the output_dir of a run.")
    lines, rows = _lines(path), []
    for number, line in enumerate(lines, 1):
        try:
            rows += [_parse(line)] if line.strip() else []
        except ValueError as error:
            if number < len(lines) or not isinstance(error, json.JSONDecodeError):
                raise ValueError(
                    f"Line {number} of {path} is not a row of history: {error}."
                ) from None
    return rows


def salvage(path: Path, last_step: int) -> list[Row]:
    """The rows up to `last_step` that can still be read, each once."""
    rows = {}
    for line in _lines(path) if path.exists() else []:
        with contextlib.suppress(ValueError):
            row = _parse(line)
            rows[row["step"]] = row
    return [rows[step] for step in range(1, last_step + 1) if step in rows]


def _lines(path: Path) -> list[str]:
    # A crash can cut the last line anywhere, even inside a character.
    return path.read_text(encoding="utf-8-sig", errors="replace").split("\n")


def _parse(line: str) -> Row:
    spelt = 'nan"' in line or 'inf"' in line
    row = json.loads(line, object_hook=_restore_nan if spelt else None)
    if not isinstance(row, dict) or "step" not in row:
        raise ValueError("it has no step")
    return row


def encode(rows: Iterable[Row]) -> bytes:
    """Rows as lines of strict JSON, which spells a number that is not finite as text."""
    return "".join(json.dumps(_strict(row)) + "\n" for row in rows).encode()


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _strict(item) for name, item in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _restore_nan(fields: Row) -> Row:
    return {name: float(v) if v in ("nan", "inf", "-inf") else v for name, v in fields.items()}
