"""Writes `docs/api.md` from the docstrings of the public names: python docs/make_api.py"""

import inspect
import re
from pathlib import Path
from typing import Any

import jaxdist as jd
from jaxdist.values import Value

PAGE = Path(__file__).with_name("api.md")
_VALUES = "Settings and records also have `replace(**changes)`, `to_json()` and `from_json(text)`."


def entry(name: str, item: Any, level: int) -> str:
    call = ""
    if callable(item) and not (inspect.isclass(item) and issubclass(item, Exception)):
        signature = inspect.signature(item.__init__ if inspect.isclass(item) else item)
        bare = [
            p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"
        ]
        call = str(inspect.Signature(bare)).replace("(*args, **kwargs)", "")
    call = re.sub(r"<[^<>]*>", "...", call)
    text, _, arguments = (inspect.getdoc(item) or "").partition("Args:\n")
    listed = re.sub(r"(?m)^    (\w[\w, ]*):", r"- `\1`:", arguments)
    listed = re.sub(r"(?m)^ +", "  ", listed)
    parts = [f"{'#' * level} `{name}`", call and f"`{name}{call}`", text.strip(), listed]
    return "\n\n".join(filter(None, parts))


def members(kind: type) -> dict[str, Any]:
    own = [base for base in kind.__mro__[::-1] if base.__module__.startswith("jaxdist")]
    found = {name: x for base in own if base is not Value for name, x in vars(base).items()}
    return {
        name: x if isinstance(x, property) else getattr(kind, name)
        for name, x in found.items()
        if name[0] != "_"
        if isinstance(x, property | classmethod) or inspect.isfunction(x)
    }


def page() -> str:
    public = {f"jd.{name}": getattr(jd, name) for name in jd.__all__}
    public |= {f"jd.memory.{name}": getattr(jd.memory, name) for name in jd.memory.__all__}
    public["jd.testing.check_compressor"] = jd.testing.check_compressor
    parts = ["# API reference\n\nMade from the docstrings by `python docs/make_api.py`.", _VALUES]
    for name, item in sorted(public.items(), key=lambda pair: pair[0].lower()):
        if not inspect.ismodule(item):
            parts.append(entry(name, item, 2))
        if name[3:] in WITH_MEMBERS:
            parts += [entry(*member, 3) for member in members(item).items()]
    return "\n\n".join(parts) + "\n"


WITH_MEMBERS = (
    *(
        "Advice",
        "AutoScaler",
        "Codec",
        "Compressor",
        "DistributedConfig",
        "GradientTrainer",
        "NodeProvider",
    ),
    *("SmartCheckpointManager", "StepResult", "Strategy", "Trainer", "Wire"),
)

if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
