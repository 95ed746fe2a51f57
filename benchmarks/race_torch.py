"""One host of PyTorch in a race: python -m benchmarks.race_torch TASK METHOD SEED FOLDER

A method is `alone`, `exact`, `fp16`, `powersgd RANK` or `average PERIOD`.
"""

import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.algorithms.model_averaging.utils import average_parameters
from torch.nn import functional

from benchmarks import race_tasks
from benchmarks.network import report, sent_bytes
from benchmarks.torch_host import Transformer, make_model, start, with_method


class ConvNet(nn.Module):
    """The same network as `jaxdist.cli.models.ConvNet`."""

    def __init__(self, channels: tuple[int, int], hidden: int) -> None:
        super().__init__()
        sizes = zip((1, channels[0]), channels, strict=True)
        self.convolutions = nn.ModuleList(nn.Conv2d(a, b, 3, 2) for a, b in sizes)
        self.dense = nn.Sequential(
            nn.Linear(49 * channels[1], hidden), nn.ReLU(), nn.Linear(hidden, 10)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x[:, None]
        for convolution in self.convolutions:
            x = convolution(functional.pad(x, (0, 1, 0, 1))).relu()
        return self.dense(x.permute(0, 2, 3, 1).flatten(1))


def load(name: str, path: Path) -> nn.Module:
    """The model with flax's weights, whose layers are listed here in PyTorch's order."""
    if name == "language":
        model = Transformer(**race_tasks.TRANSFORMER)
        parts = ("LayerNorm_0", "qkv", "out", "LayerNorm_1", "up", "down")
        blocks = [
            f"layer_{i}/{part}" for i in range(race_tasks.TRANSFORMER["layers"]) for part in parts
        ]
        layers = ["embed", "position", *blocks, "LayerNorm_0", "head"]
    elif name == "fashion":
        model = nn.Sequential(nn.Flatten(), make_model("mlp"))
        layers = [f"Dense_{i}" for i in range(4)]
    else:
        model = ConvNet(race_tasks.CHANNELS, race_tasks.HIDDEN)
        layers = ["Conv_0", "Conv_1", "MLP_0/Dense_0", "MLP_0/Dense_1"]
    saved, kinds = np.load(path), ("embedding", "kernel", "scale", "bias")
    keys = [key for layer in layers for kind in kinds if (key := f"params/{layer}/{kind}") in saved]
    for parameter, key in zip(model.parameters(), keys, strict=True):
        x = torch.tensor(saved[key])
        parameter.data.copy_(x.permute(-1, -2, *range(x.ndim - 2)) if "kernel" in key else x)
    return model


def race(name: str, method: str, seed: int, folder: Path) -> None:
    task, plain = race_tasks.TASKS[name], load(name, folder / "weights.npz")
    x, y, *held_out = map(torch.from_numpy, race_tasks.read_data(folder))
    order = torch.from_numpy(race_tasks.order(task, len(x), seed)).chunk(2, 1)[dist.get_rank()]
    period = int(method.split()[1]) if method.startswith("average") else None
    torch.optim.AdamW([torch.zeros(1)])  # its first use imports for seconds
    dist.barrier()

    start, before, losses = time.perf_counter(), sent_bytes(), []
    model = plain if period else with_method(plain, method)
    optimizer = torch.optim.AdamW(
        model.parameters(), weight_decay=race_tasks.WEIGHT_DECAY, fused=True
    )
    averager = period and PeriodicModelAverager(period)
    for rows, rate in zip(order, race_tasks.rates(task).tolist(), strict=True):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x[rows]).flatten(0, -2), y[rows].flatten().long())
        loss.backward()
        if task.clip:
            nn.utils.clip_grad_norm_(model.parameters(), task.clip)
        optimizer.step()
        if averager:
            averager.average_parameters(model.parameters())
        losses.append(loss.item())
    if averager:
        average_parameters(model.parameters(), dist.group.WORLD)
    seconds, sent = time.perf_counter() - start, sent_bytes() - before
    with torch.no_grad():
        scores = race_tasks.scores(plain(held_out[0]).numpy(), held_out[1].numpy())
    report(seconds=seconds, bytes=sent, first_loss=losses[0], **scores)


if __name__ == "__main__":
    start()
    race(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
    dist.destroy_process_group()
