"""Plotly figures as plain data, small enough for a run of any length."""

import html
from collections.abc import Sequence
from typing import Any

import numpy as np

Figure = dict[str, Any]
COLOURS = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#ca8a04", "#64748b")
_BUCKETS = 600


def thinned(y: np.ndarray) -> np.ndarray:
    """The positions to draw: the ends, and each bucket's least and greatest, so spikes stay."""
    finite = np.flatnonzero(np.isfinite(y))
    if len(finite) <= 2 * _BUCKETS:
        return finite
    parts = np.array_split(finite, _BUCKETS)
    extremes = [part[pick(y[part])] for part in parts for pick in (np.argmin, np.argmax)]
    return np.unique([finite[0], *extremes, finite[-1]])


def line(name: str, x: Any, y: Any, colour: int, *, markers: bool = False) -> Figure | None:
    """A trace; `None` if nothing in it was measured."""
    x, y = np.asarray(x, float), np.asarray(y, float)
    if not len(kept := thinned(np.where(np.isfinite(x), y, np.nan))):
        return None
    return {
        "type": "scatter",
        "mode": "lines+markers" if markers or len(kept) < 3 else "lines",
        "name": _text(name),
        "x": _short(x[kept], 9),
        "y": _short(y[kept], 6),
        "line": {"color": COLOURS[colour % len(COLOURS)], "width": 1.5},
        "marker": {"size": 5},
    }


def lines(traces: Sequence[Figure | None], x: str, y: str = "", **y_axis: Any) -> Figure | None:
    """A figure of the traces that there are."""
    if not (data := [trace for trace in traces if trace]):
        return None
    axes = {"xaxis": {"title": {"text": x}}, "yaxis": {"title": {"text": y}, **y_axis}}
    return {"data": data, "layout": axes | {"showlegend": len(data) > 1}}


def bars(values: dict[Any, float | None], title: str, **axis: Any) -> Figure | None:
    """Horizontal bars, the first at the top."""
    if not (known := {_text(str(k)): x for k, x in values.items() if x is not None}):
        return None
    trace = {"type": "bar", "orientation": "h", "x": list(known.values()), "y": list(known)}
    names = {"type": "category", "autorange": "reversed", "showgrid": False, "ticksuffix": " "}
    return {
        "data": [trace | {"marker": {"color": COLOURS[0]}, "width": 0.6}],
        "layout": {"xaxis": {"title": {"text": title}, **axis}, "yaxis": names},
    }


def heat_map(traffic: dict[tuple[int, int], float], what: str) -> Figure | None:
    """MB/s from each `what` to each other."""
    if not traffic:
        return None
    sources, targets = zip(*traffic, strict=True)
    every = sorted({*sources, *targets})
    trace = {
        "type": "heatmap",
        "x": targets,
        "y": sources,
        "z": _short(np.array(list(traffic.values())), 4),
        "zmin": 0,
        "zmax": 1.6 * max(traffic.values()),  # which keeps the figures legible
        "xgap": 2 * (len(every) < 40),
        "ygap": 2 * (len(every) < 40),
        "hoverongaps": False,
        "colorscale": [[0, "#dbeafe"], [1, COLOURS[0]]],
        "colorbar": {"title": {"text": "MB/s"}, "thickness": 10, "outlinewidth": 0},
        "hovertemplate": "%{y} to %{x}: %{z} MB/s<extra></extra>",
        "texttemplate": "%{z:.3~g}" if len(every) <= 8 else "",
    }
    axis = {"showgrid": False, "zeroline": False} | ({"dtick": 1} if len(every) <= 16 else {})
    layout = {
        "xaxis": axis | {"title": {"text": f"to {what}"}},
        "yaxis": axis | {"title": {"text": f"from {what}"}, "autorange": "reversed"},
    }
    return {"data": [trace], "layout": layout}


def _text(name: str) -> str:
    """Plotly reads some HTML in a name."""
    return html.escape(name, quote=False)


def _short(values: np.ndarray, digits: int) -> list[float]:
    return [float(f"{value:.{digits}g}") for value in values.tolist()]
