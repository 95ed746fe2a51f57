"""What a checkpoint costs a training loop, beside torch.save: python -m benchmarks.saving [MB...]

A loop's cost of a save is its time with one in it, written out, less its time without.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import torch

import jaxdist as jd
from benchmarks.measuring import peak_growth, seconds

ROUNDS = 5


def measure(megabytes: int, folder: Path) -> str:
    random, steps = np.random.default_rng(0), 12
    arrays = [random.standard_normal((megabytes * 25, 1000), np.float32) for _ in range(10)]
    state, tensors = [jax.numpy.array(x) for x in arrays], list(map(torch.from_numpy, arrays))
    step = jax.jit(lambda xs: [jax.numpy.sin(x) + 1e-3 for x in xs], donate_argnums=0)
    saved = [0]

    def loop(manager: jd.SmartCheckpointManager, save: bool) -> None:
        if save:
            saved[0] += 1
            manager.create_checkpoint(saved[0], state)
        for _ in range(steps):
            state[:] = jax.block_until_ready(step(state))
        manager.wait()

    def torch_save() -> None:
        with (folder / "new.pt").open("wb") as file:
            torch.save(tensors, file)
            file.flush()
            os.fsync(file.fileno())
        (folder / "new.pt").replace(folder / "last.pt")

    ours, theirs = [], []
    jd.SmartCheckpointManager(folder / "warm").create_checkpoint(0, np.ones(1))  # imports orbax
    with jd.SmartCheckpointManager(folder, max_checkpoints=1) as manager:
        loop(manager, False)
        growth = peak_growth(lambda: loop(manager, True))
        for _ in range(ROUNDS):
            ours.append(
                seconds(lambda: loop(manager, True)) - seconds(lambda: loop(manager, False))
            )
            theirs.append(seconds(torch_save))
        blocked = manager.triggers.save_cost
    loads = [
        (
            seconds(lambda: manager.load_checkpoint(like=state)),
            seconds(lambda: torch.load(folder / "last.pt")),
        )
        for _ in range(3)
    ]
    figures = [blocked, *map(statistics.median, (ours, theirs, *zip(*loads, strict=True)))]
    cells = " | ".join(f"{x:.2f}" for x in (*figures, growth / 1e6 / megabytes))
    return f"| {megabytes} | {cells} |"


if __name__ == "__main__":
    print("| MB | Blocked, s | Lost in all | torch.save | Restore | torch.load | Extra copies |")
    print("|--:" * 7 + "|")
    for size in map(int, sys.argv[1:] or (400, 4000)):
        with tempfile.TemporaryDirectory() as name:
            print(measure(size, Path(name)), flush=True)
