"""`metrics.jsonl`: one row of history a line."""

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
    # A crash can cut the last line anywhere, even inside a character.
    lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line, object_hook=_restore_nan) if line.strip() else None
        except json.JSONDecodeError as error:
            if number < len(lines):
                raise ValueError(f"Line {number} of {path} is not JSON: {error}.") from None
            break
        if row is not None:
            if not isinstance(row, dict) or "step" not in row:
                raise ValueError(
                    f"Line {number} of {path} is not a row of history: it has no step."
                )
            rows.append(row)
    return rows


def encode(rows: Iterable[Row]) -> bytes:
    """Rows as lines of strict JSON, which spells a number that is not finite as text."""
    return "".join(json.dumps(_strict(row)) + "\n" for row in rows).encode()


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _strict(item) for name, item in value.items()}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _restore_nan(fields: Row) -> Row:
    return {name: float(v) if v in ("nan", "inf", "-inf") else v for name, v in fields.items()}
