"""Measures a model on a link, and ranks the ways to synchronise it."""

import dataclasses
import logging
import statistics
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from jaxdist.cluster.job import this_job
from jaxdist.cluster.startup import initialize
from jaxdist.collectives.hierarchical import Hierarchical
from jaxdist.collectives.operation import Operation
from jaxdist.collectives.strategy import AllReduce
from jaxdist.compression.half import Half
from jaxdist.compression.one_bit import OneBit
from jaxdist.compression.power_sgd import PowerSGD
from jaxdist.compression.quantize import Quantize
from jaxdist.compression.top_k import TopK
from jaxdist.monitor.link import Link
from jaxdist.optim.diloco import DiLoCo
from jaxdist.settings import Count, NonNegative, Positive, validate
from jaxdist.training.assembly import Assembly
from jaxdist.training.batches import rows_of
from jaxdist.training.config import SLOW_LINK, DistributedConfig
from jaxdist.training.loader import Loader
from jaxdist.training.params import TrainingParams
from jaxdist.training.rehearsal import Rehearsal
from jaxdist.training.soundness import refuse_unsound, require_kind
from jaxdist.trees import PyTree
from jaxdist.tuning.advice import Advice, Candidate, LinkModel
from jaxdist.values import Value

logger = logging.getLogger("jaxdist")

# Each recipe's settings, and its nats above exact training: three seeds' mean in `make quality`.
_RECIPES: dict[str, tuple[dict[str, Any], float | None]] = {
    "exact": ({}, 0.0),
    "Half()": ({"gradient_compression": Half()}, None),
    "Quantize()": ({"gradient_compression": Quantize()}, 0.009),
    "PowerSGD()": ({"gradient_compression": PowerSGD()}, 0.018),
    "OneBit()": ({"gradient_compression": OneBit()}, 0.007),
    "TopK()": ({"gradient_compression": TopK()}, 0.001),
    "DiLoCo()": ({"local_steps": DiLoCo()}, 0.025),
    "slow_link()": (SLOW_LINK, 0.025),
}
_BASELINES = ["exact", "Half()"]
_REPEATS, _TIMING_SECONDS = (3, 40), 0.5  # short steps are timed more often, as they are noisier
_SHORT_SECONDS = 0.1
_LONGEST_REPLAY_SECONDS = 2.0  # beyond this the link's rate says all


def advise(
    loss_fn: Callable[..., Any],
    params: PyTree,
    optimizer: Any,
    batch: PyTree,
    *,
    config: DistributedConfig | None = None,
    training: TrainingParams | None = None,
    learning_rate: Any = None,
    model_state: PyTree = None,
    frozen: PyTree = None,
    candidates: Mapping[str, DistributedConfig] | None = None,
    hosts: int | None = None,
    link_mbit_s: float | None = None,
    latency_ms: float = 0.1,
) -> Advice:
    """Ranks configurations by step time, working on copies. Every process calls it.

    The first arguments are `jd.Trainer`'s, with one global `batch`.

    Args:
        config: only its `num_devices` and `local_group_size` count.
        training: its `max_steps` gives the mean length of growing rounds; by default 1,800.
        candidates: your own, by name, to rank beside exact training and `Half()`.
        hosts, link_mbit_s, latency_ms: predict for so many hosts like this one, on such a link,
            with each device's share of the batch as it is here.
    """
    config, training = config or DistributedConfig(), training or TrainingParams()
    for name, given in {"config": config, **(candidates or {})}.items():
        require_kind(name, given, DistributedConfig)
    require_kind("training", training, TrainingParams)
    hosts = validate("hosts", hosts, Count | None)
    link_mbit_s = validate("link_mbit_s", link_mbit_s, Positive | None)
    latency = validate("latency_ms", latency_ms, NonNegative) / 1e3
    for name, given in (candidates or {}).items():
        refuse_unsound(given, training)
        if name in _BASELINES or given.num_devices not in (None, config.num_devices):
            raise ValueError(f"Candidate {name!r} needs a name of its own, and config's devices.")
    initialize(training.distributed)
    devices = DistributedConfig(num_devices=config.num_devices, local_group_size=config.node_size)
    parts = Assembly(
        loss_fn, (params, model_state, frozen), optimizer, learning_rate, devices, training
    )
    mesh = parts.compiler.mesh
    if hosts and not link_mbit_s and jax.process_count() == 1:
        raise ValueError(f"hosts={hosts} needs link_mbit_s: one process has no link to measure.")
    loader = Loader(mesh, training, per_process=False)
    placed = loader.for_step(rows_of(batch)).batch
    shape = hosts or mesh.shape["node"], mesh.shape["local"]
    predicted = link_mbit_s is not None or shape[0] != mesh.shape["node"]
    link = Link(mesh)
    model = _link_model(link, link_mbit_s, latency, mesh.size)

    rehearsal = Rehearsal(parts.blueprint, mesh.local_devices, shape)
    inputs = rehearsal.local(parts.start(donate=False).inputs())
    rows = rehearsal.local(placed, rows=True)
    first, _ = rehearsal.gradient(inputs, rows, 1)
    repeats = min(max(round(_TIMING_SECONDS / _slowest(first)), _REPEATS[0]), _REPEATS[1])
    compute, grads = rehearsal.gradient(inputs, rows, repeats)
    compute, activations = _slowest(compute), rehearsal.gradient_megabytes(inputs, rows)
    # A short step depends on loading its batch, and on what the gradient leaves in the caches.
    together = compute < _SHORT_SECONDS

    def differentiate() -> None:
        if together:
            loaded = loader.load(rows_of(batch)).batch
            rehearsal.differentiate(inputs, rehearsal.local(loaded, rows=True))

    def sending(operations: list[Operation]) -> float:
        modelled = model.seconds(operations) if model else 0.0
        if predicted or modelled > _LONGEST_REPLAY_SECONDS:
            return modelled
        return statistics.median(
            link.replay(operations, differentiate) for _ in range(1 if modelled > 0.3 else 5)
        )

    ranked, figures, steps = [], {}, training.max_steps or 1800
    for name, (candidate, quality) in _candidates(devices, shape, training, candidates).items():
        exact_share, period = _rounds(candidate.local_steps, steps)
        rest = rehearsal.rest(candidate, inputs, grads, repeats, period=period, first=differentiate)
        sends = sum(rate * sending(operations) for operations, rate in rest.collectives)
        figures[name] = np.array(
            [compute * (not together) + _slowest(rest.seconds) + sends, sends, rest.wire_bytes]
        )
        step, sends, wire = (
            exact_share * figures["exact"] + (1 - exact_share) * figures[name]
        ).tolist()
        held = rest.megabytes + activations
        ranked.append(
            Candidate(name, candidate, _code(candidate), step, sends, round(wire), held, quality)
        )
    ranked.sort(key=lambda candidate: candidate.step_time)
    advice = Advice(tuple(ranked), shape[0], model.mb_s if model else None, predicted, compute)
    logger.info("%s", advice)
    return advice


def _link_model(link: Link, mbit_s: float | None, latency: float, devices: int) -> LinkModel | None:
    if mbit_s:
        return LinkModel(mbit_s / 8, latency)
    if devices == 1:
        return None
    hops = 2 * (devices - 1)
    return LinkModel(link.mb_per_second(), link.sum(AllReduce(), 4).seconds / hops)


def _candidates(
    devices: DistributedConfig,
    shape: tuple[int, int],
    training: TrainingParams,
    own: Mapping[str, DistributedConfig] | None,
) -> dict[str, tuple[DistributedConfig, float | None]]:
    base = devices.replace(sync_strategy=Hierarchical()) if min(shape) > 1 else devices
    names = list(_RECIPES) if own is None else _BASELINES
    found = {name: (base.replace(**_RECIPES[name][0]), _RECIPES[name][1]) for name in names}
    usable = {
        n: x for n, x in found.items() if not (x[0].apart and training.mixed_precision == "fp16")
    }
    return usable | {name: (config, None) for name, config in (own or {}).items()}


def _rounds(rounds: DiLoCo | None, steps: int) -> tuple[float, float]:
    """The share of steps that come before the first round, and the rounds' mean length."""
    first = done = min(rounds.start_step, steps) if rounds else 0
    count = 0
    while rounds and done < steps:
        done, count = done + rounds.period(done), count + 1
    return first / steps, (done - first) / count if count else 1.0


def _slowest(seconds: float) -> float:
    return max(this_job().gather(seconds))


def _code(value: Any) -> str:
    """The call that makes a setting, without what is at its default."""
    if not (isinstance(value, Value) and dataclasses.is_dataclass(value)):
        return repr(value)
    given = [f for f in dataclasses.fields(value) if getattr(value, f.name) != f.default]
    arguments = ", ".join(f"{f.name}={_code(getattr(value, f.name))}" for f in given)
    return f"jd.{type(value).__name__}({arguments})"
