"""Reads a YAML or TOML file, with overrides, into plain sections."""

import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from jaxdist.values import check_keys

SECTIONS = ("model", "data", "optimizer", "training", "config")


def read_text(path: Path) -> str:
    """A text file, whatever its line ends, with or without a byte-order mark."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 (at byte {error.start}): save it as UTF-8."
        ) from None


class _Loader(yaml.SafeLoader):
    """Refuses a key given twice, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"{key.value} is given twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


# PyYAML follows YAML 1.1, where 1e-3 is text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)


def read_config(path: Path, overrides: Sequence[str] = ()) -> dict[str, dict[str, Any]]:
    """Each section of the file. An override is `section.key=value`, with the value in YAML."""
    kind = path.suffix.lower()
    if kind not in (".yaml", ".yml", ".toml"):
        raise ValueError(f"{path}: a config's name ends in .yaml, .yml or .toml.")
    try:
        text = read_text(path)
        content = _lower_keys(tomllib.loads(text) if kind == ".toml" else yaml.load(text, _Loader))
    except (yaml.YAMLError, tomllib.TOMLDecodeError) as error:
        raise ValueError(f"{path} is not valid {kind[1:].upper()}: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold the sections {', '.join(SECTIONS[:4])}.")
    for override in overrides:
        _override(content, override)
    check_keys("section", content, SECTIONS)
    for name, section in content.items():
        if not isinstance(section, dict | None):
            raise ValueError(f"The section {name} must hold keys and values, not {section!r}.")
    return {name: content.get(name) or {} for name in SECTIONS}


def _override(content: dict[str, Any], override: str) -> None:
    name, equals, text = override.partition("=")
    *parents, key = name.strip().lower().split(".")
    if not equals:
        raise ValueError(
            f"Override {override!r}: write section.key=value, as in training.epochs=3."
        )
    for parent in parents:
        if content.get(parent) is None:
            content[parent] = {}
        content = content[parent]
        if not isinstance(content, dict):
            raise ValueError(f"Override {override!r}: {parent} is {content!r}, which has no keys.")
    try:
        content[key] = _lower_keys(yaml.load(text, _Loader))
    except yaml.YAMLError as error:
        raise ValueError(f"Override {override!r} is not valid YAML: {error}") from None


def _lower_keys(value: Any) -> Any:
    if isinstance(value, list):
        return [_lower_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    lowered = {str(key).strip().lower(): _lower_keys(item) for key, item in value.items()}
    if len(lowered) < len(value):
        raise ValueError(f"Two of the keys {list(value)} differ only in their case.")
    return lowered
