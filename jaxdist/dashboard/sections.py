"""What the page says: six sections of figures and charts, and recommendations."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxdist.dashboard.charts import Figure, bars, heat_map, line, lines
from jaxdist.dashboard.records import Record
from jaxdist.monitor.stats import NOT_MEASURED, PHASES, TrainingStats, shown

_MOST_METRICS = 6
_ADVICE = {
    "communication": "Send less, or less often. jd.advise ranks the methods for this link.",
    "low_bandwidth": "The link is the limit. Try DistributedConfig.slow_link() or jd.Quantize().",
    "slow_input": "Prepare the data ahead of the run, or read it with grain's worker processes.",
    "straggler": "Look at that process's host. If it is just slower, use jd.DynamicBatching().",
    "low_utilization": "Give each device a larger batch, once no other bottleneck is listed.",
    "high_memory": "Set a budget with DistributedConfig(memory=...), before the run runs out.",
}


class Section(NamedTuple):
    """A heading, figures in words, and charts by title. A chart of `None` was not measured."""

    title: str
    facts: dict[str, str]
    charts: dict[str, Figure | None]
    note: str = ""


def sections(run: Record) -> list[Section]:
    """The six, for one run."""
    stats = run.stats or TrainingStats(0, 0, 0.0, None, None, 0)
    makers = (_performance, _resources, _communication, _health, _convergence, _efficiency)
    return [make(run, stats) for make in makers]


def recommendations(run: Record) -> Iterator[tuple[str, str, str]]:
    """A title, the measurement behind it, and what to do."""
    for found in run.stats.bottlenecks if run.stats else ():
        yield found.kind.replace("_", " ").capitalize(), found.measurement, _ADVICE[found.kind]
    if (skipped := _skipped(run)) > len(run.rows) / 100:
        yield (
            "Skipped steps",
            f"{skipped:,} of {len(run.rows):,}",
            "Lower the rate, or check the data.",
        )
    if run.damaged:
        yield "Damaged checkpoints", f"{run.damaged} set aside", "Check the storage."


def comparison(runs: Sequence[Record]) -> Section:
    """Loss against steps, seconds and bytes."""
    axes = {
        "step": ("step", 1),
        "seconds": ("seconds", 1),
        "MB sent by a node": ("wire_bytes", 1e-6),
    }
    charts = {}
    for kind, path in (("Loss", ("loss",)), ("Validation loss", ("validation", "loss"))):
        for label, (field, scale) in axes.items():
            traces = [
                line(r.name, r.column(field) * scale, r.column(*path), i)
                for i, r in enumerate(runs)
            ]
            if (figure := lines(traces, label)) or kind == "Loss":
                charts[f"{kind} against {label.replace('step', 'steps')}"] = figure
    return Section("Comparison", {}, charts)


def _performance(run: Record, stats: TrainingStats) -> Section:
    seconds, steps = run.column("seconds"), run.column("step")
    facts = {
        "Steps": f"{_last(steps) or 0:,.0f}"
        + (f" of {n:,}" if (n := run.status.get("length")) else ""),
        "Training time": shown("{:,.1f} s", _last(seconds)),
        "Step time": shown("{:,.1f} ms", stats.step_time, 1e3),
        "Throughput": shown("{:,.0f} examples/s", stats.average_throughput),
        "Trend": stats.performance_trend or NOT_MEASURED,
    }
    times = line("step time", steps[1:], np.diff(seconds) * 1e3, 0)
    # Compiling and evaluation run off the top, until a double click zooms out.
    usual = float(np.nan_to_num(np.quantile(np.diff(seconds), 0.95))) * 1e3 if times else 0
    phases = {name: _last(run.column("profile", name) * 1e3) for name in PHASES}
    charts = {
        "Step time": lines([times], "step", "ms", range=[0, 2.5 * usual]),
        "Phases of a step": bars(phases, "ms"),
    }
    return Section(
        "Performance",
        facts,
        charts,
        "" if charts["Phases of a step"] else "Phases need profile_interval.",
    )


def _resources(run: Record, stats: TrainingStats) -> Section:
    nodes, devices = run.status.get("mesh", (None, None))
    facts = {
        "Nodes": shown("{:.0f}", nodes),
        "Devices in each": f"{devices} x {run.status['device_kind']}" if devices else NOT_MEASURED,
        "Lowest utilization": shown("{:.0%}", min(stats.gpu_utilization.values(), default=None)),
        "Fullest memory": shown("{:.0%}", max(stats.memory_usage.values(), default=None)),
        "Hottest device": shown(
            "{:.0f} °C", max(run.status.get("temperatures", {}).values(), default=None)
        ),
    }
    steps, busy, full = np.array(run.status.get("telemetry") or np.empty((0, 3)), float).T
    share: dict[str, Any] = {"range": [0, 1.02], "tickformat": ".0%"}
    over_time = [line("utilization", steps, busy, 0), line("memory", steps, full, 1)]
    charts = {
        "Utilization by device": bars(dict(stats.gpu_utilization), "busy", **share),
        "Utilization and memory": lines(over_time, "step", **share),
    }
    return Section("Resources", facts, charts)


def _communication(run: Record, stats: TrainingStats) -> Section:
    patterns = run.patterns
    facts = {
        "Share of a step": shown("{:.0%}", stats.communication_overhead),
        "Link rate": shown("{:,.1f} MB/s", stats.link_mb_s),
        "Synchronisations": shown("{:,.2f} /s", patterns.gradient_sync_frequency),
        "All-reduces": shown("{:,.2f} /s", patterns.allreduce_frequency),
        "All-gathers": shown("{:,.2f} /s", patterns.allgather_frequency),
        "Point to point": shown("{:,.2f} /s", patterns.p2p_frequency),
    }
    traffic = {(h.source_node, h.target_node): h.traffic_volume for h in patterns.hotspots}
    what = "node" if run.status.get("mesh", [2])[0] > 1 else "device"
    steps, rate, _ = np.array(run.status.get("link") or np.empty((0, 3)), float).T
    charts = {
        f"Traffic from {what} to {what}": heat_map(traffic, what),
        "Link rate": lines(
            [line("rate", steps, rate, 0, markers=True)], "step", "MB/s", rangemode="tozero"
        ),
    }
    modelled = "Routes inside XLA's own collectives are modelled, as rings in device order."
    return Section("Communication", facts, charts, modelled * patterns.modelled)


def _health(run: Record, stats: TrainingStats) -> Section:
    nodes = sorted({node for failure in run.failures for node in failure["nodes"]})
    facts = {
        "State": run.state,
        "Skipped steps": f"{_skipped(run):,}",
        "Last checkpoint": f"step {run.checkpoints[-1]:,}" if run.checkpoints else "none",
        "Damaged checkpoints": str(run.damaged),
        "Failed nodes": ", ".join(map(str, nodes)) or "none",
    }
    charts = {
        "Gradient norm": lines(
            [_by_step(run, "grad_norm")], "step", type="log", dtick="D2", tickformat="~g"
        )
    }
    if scale := _by_step(run, "loss_scale"):
        charts["Loss scale"] = lines([scale], "step", type="log", dtick="D2", tickformat="~g")
    note = "".join(f"Last failure, at step {f['step']:,}: {f['cause']}" for f in run.failures[-1:])
    return Section("Health", facts, charts, note)


def _convergence(run: Record, stats: TrainingStats) -> Section:
    validation = run.column("validation", "loss")
    evaluations = (
        row["validation"].get("loss") for row in reversed(run.rows) if "validation" in row
    )
    known = validation[np.isfinite(validation)]
    facts = {
        "Last loss": shown("{:.4g}", run.rows[-1].get("loss") if run.rows else None),
        "Last validation loss": shown("{:.4g}", next(evaluations, None)),
        "Best validation loss": shown("{:.4g}", known.min() if len(known) else None),
    }

    def both(*path: str) -> Figure | None:
        held_out = run.column("validation", path[-1])
        steps = run.column("step")
        return lines(
            [
                line("training", steps, run.column(*path), 0),
                line("validation", steps, held_out, 1, markers=True),
            ],
            "step",
        )

    charts = {"Loss": both("loss")}
    names = [n for n in {*run.names_in("metrics"), *run.names_in("validation")} if n != "loss"]
    charts |= {f"Metric: {name}": both("metrics", name) for name in sorted(names)[:_MOST_METRICS]}
    if rate := _by_step(run, "learning_rate"):
        charts["Learning rate"] = lines([rate], "step", rangemode="tozero")
    return Section("Convergence", facts, charts)


def _efficiency(run: Record, stats: TrainingStats) -> Section:
    megabytes, loss = run.column("wire_bytes") / 1e6, run.column("loss")
    ratio = stats.compression_ratio
    facts = {
        "Sent by a node": shown("{:,.1f} MB", _last(megabytes)),
        "Payload": shown("{:.2%} of exact", ratio),
        "Fewer bytes": shown("{:,.1f} times", 1 / ratio if ratio else None),
    }
    charts = {
        "Loss against time": lines([line("loss", run.column("seconds"), loss, 0)], "seconds"),
        "Loss against bytes": lines([line("loss", megabytes, loss, 0)], "MB sent by a node"),
    }
    return Section("Efficiency", facts, charts)


def _by_step(run: Record, field: str) -> Figure | None:
    return line(field, run.column("step"), run.column(field), 0)


def _skipped(run: Record) -> int:
    return int(np.nansum(run.column("skipped")))


def _last(values: np.ndarray) -> float | None:
    known = values[~np.isnan(values)]
    return float(known[-1]) if len(known) else None
