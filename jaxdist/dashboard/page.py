"""The page itself. Every piece of text goes through `html.escape` or JSON."""

import dataclasses
import importlib.resources
import json
import os
from collections.abc import Sequence
from html import escape
from pathlib import Path

from jaxdist.checkpoint.files import replace_file
from jaxdist.checkpoint.history import Row
from jaxdist.checkpoint.identity import show_setting
from jaxdist.dashboard.charts import Figure
from jaxdist.dashboard.records import Record
from jaxdist.dashboard.sections import Section, comparison, recommendations, sections
from jaxdist.monitor.stats import NOT_MEASURED

FILE_NAME = "report.html"
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; img-src data: blob:"
)
_METHOD = ("gradient_compression", "local_steps", "sync_strategy")


@dataclasses.dataclass(frozen=True)
class Report:
    """A page that needs no network. A notebook shows it inline."""

    html: str = dataclasses.field(repr=False)

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Writes the page, and returns its path."""
        target = Path(path).expanduser()
        target.parent.mkdir(parents=True, exist_ok=True)
        replace_file(target, self.html.encode(errors="replace"))
        return target

    def _repr_html_(self) -> str:
        looks = 'sandbox="allow-scripts" style="width: 100%; height: 900px; border: 0"'
        return f'<iframe {looks} srcdoc="{escape(self.html)}"></iframe>'


def report(*folders: str | os.PathLike[str]) -> Report:
    """The dashboard of live, finished or crashed runs. Several have their losses overlaid."""
    if not folders:
        raise ValueError("Pass the output_dir of at least one run.")
    paths = [Path(folder).expanduser().resolve() for folder in folders]
    distinct = len({path.name for path in paths}) == len(paths)
    names = [path.name for path in paths] if distinct else list(map(str, folders))
    return _page([Record.read(path, name) for path, name in zip(paths, names, strict=True)])


def write_report(folder: Path, rows: Sequence[Row]) -> None:
    """Writes the report of a run whose history is at hand, into its folder."""
    _page([Record.read(folder, folder.name, rows)]).save(folder / FILE_NAME)


def _page(runs: list[Record]) -> Report:
    try:
        plotly = importlib.resources.files("plotly") / "package_data" / "plotly.min.js"
    except ImportError as error:
        raise ImportError("The dashboard needs `pip install plotly`.") from error
    figures: list[Figure] = []
    title = escape(", ".join(run.name for run in runs))
    body = f"<h1>{title}</h1>{_section(comparison(runs), figures)}" if runs[1:] else ""
    body += "".join(_run(run, figures, len(runs) == 1) for run in runs)
    data = json.dumps(figures, separators=(",", ":")).replace("<", "\\u003c")
    own = importlib.resources.files(__package__)
    return Report(
        f'<!doctype html><html lang="en"><head><meta charset="utf-8"><title>{title}</title>'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        f"<style>{(own / 'page.css').read_text('utf-8')}</style></head><body><main>{body}</main>"
        f'<script type="application/json" id="figures">{data}</script>'
        f"<script>{plotly.read_text('utf-8')}</script>"
        f"<script>{(own / 'page.js').read_text('utf-8')}</script></body></html>"
    )


def _run(run: Record, figures: list[Figure], alone: bool) -> str:
    method = " · ".join(show_setting(run.config[name]) for name in _METHOD if run.config.get(name))
    heading = f"<h1>{escape(run.name)} {_text('span', run.state, f'state {run.state}')}</h1>"
    heading += _text("p", method, "method")
    advice = "".join(
        f'<div class="advice">{_text("h3", title)}'
        f"{_text('p', measured, 'measured')}{_text('p', action, 'action')}</div>"
        for title, measured, action in recommendations(run)
    )
    timed = run.stats and run.stats.step_time
    healthy = "No bottleneck was found." if timed else f"Bottlenecks were {NOT_MEASURED}."
    advice = advice or _text("p", healthy, "note")
    parts = f'<section><h2>Recommendations</h2><div class="cards">{advice}</div></section>'
    parts += "".join(_section(section, figures) for section in sections(run))
    if alone:
        return f"<header>{heading}</header>{parts}"
    return f"<details open><summary>{heading}</summary>{parts}</details>"


def _section(section: Section, figures: list[Figure]) -> str:
    facts = "".join(
        f"<div>{_text('dt', name)}{_text('dd', value, 'absent' * (value == NOT_MEASURED))}</div>"
        for name, value in section.facts.items()
    )
    charts = ""
    for title, figure in section.charts.items():
        content = _text("p", NOT_MEASURED, "absent")
        if figure:
            content = f'<div class="chart" data-figure="{len(figures)}"></div>'
            figures.append(figure)
        charts += f"<figure>{_text('figcaption', title)}{content}</figure>"
    note = _text("p", section.note, "note") if section.note else ""
    body = f'<dl>{facts}</dl><div class="cards">{charts}</div>{note}'
    return f"<section>{_text('h2', section.title)}{body}</section>"


def _text(tag: str, text: str, classes: str = "") -> str:
    return f'<{tag} class="{escape(classes)}">{escape(text)}</{tag}>'
