"""The races' tasks. Both frameworks get the same weights, batches and rates from here."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks import datasets, workloads


class Task(NamedTuple):
    """`tolerance` is how much worse than exact training's the score may be."""

    rate: str
    steps: int
    rows_per_host: int
    peak_rate: float
    warmup: int
    clip: float | None
    score: str
    tolerance: float


TASKS = {
    "language": Task("100mbit", 1200, 4, 2e-3, 50, 1.0, "loss", 0.05),
    "fashion": Task("1gbit", 468, 128, 1e-3, 0, None, "error", 0.003),
    "convnet": Task("100mbit", 600, 32, 2e-3, 20, None, "error", 0.003),
}
TRANSFORMER = workloads.TRANSFORMER | {"width": 192, "layers": 2}
CHANNELS, HIDDEN = (32, 64), 256
WEIGHT_DECAY = 1e-4


def rates(task: Task) -> np.ndarray:
    """A linear warm-up, then a cosine to zero."""
    steps = np.arange(task.steps)
    cosine = (1 + np.cos(np.pi * (steps - task.warmup) / (task.steps - task.warmup))) / 2
    return task.peak_rate * np.where(steps < task.warmup, (steps + 1) / max(task.warmup, 1), cosine)


def write_data(name: str, folder: Path) -> None:
    """Once for all contenders, as each Python has another standard library."""
    if name == "language":
        parts = [(x[:, :-1].astype("i"), x[:, 1:].astype("i")) for x in datasets.source_code()]
    else:
        parts = [(part["x"], part["y"]) for part in datasets.fashion_mnist()]
    np.savez(folder / "data.npz", *parts[0], *parts[1])


def read_data(folder: Path) -> list[np.ndarray]:
    """Training inputs and class numbers, then those for validation."""
    return list(np.load(folder / "data.npz").values())


def order(task: Task, count: int, seed: int) -> np.ndarray:
    """The rows of each step's global batch, for two hosts."""
    needed, random = task.steps * 2 * task.rows_per_host, np.random.default_rng(seed)
    epochs = [random.permutation(count) for _ in range(-(-needed // count))]
    return np.concatenate(epochs)[:needed].reshape(task.steps, -1)


def scores(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """The loss in nats, and the share of wrong answers."""
    logits, labels = logits.reshape(labels.size, -1).astype(float), labels.ravel()
    logits -= logits.max(1, keepdims=True)
    loss = np.log(np.exp(logits).sum(1)) - logits[np.arange(labels.size), labels]
    return {"loss": loss.mean(), "error": (logits.argmax(1) != labels).mean()}
