"""One host of PyTorch DDP: python -m benchmarks.torch_host MODEL METHOD..."""

import sys
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn import functional

from benchmarks import workloads
from jaxdist.cluster.tuning import tune_cpu_process


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(x).view(*x.shape[:2], 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """`jaxdist.cli.models.Transformer`, but with PyTorch's own GELU and LayerNorm's epsilon."""

    def __init__(self, vocab_size: int, context: int, width: int, layers: int, heads: int) -> None:
        super().__init__()
        self.embed, self.position = nn.Embedding(vocab_size, width), nn.Embedding(context, width)
        blocks = [Block(width, heads) for _ in range(layers)]
        self.rest = nn.Sequential(*blocks, nn.LayerNorm(width), nn.Linear(width, vocab_size))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.rest(self.embed(tokens) + self.position.weight)


def make_model(name: str) -> nn.Module:
    if name == "transformer":
        return Transformer(**workloads.TRANSFORMER)
    widths = workloads.MLP_WIDTHS
    layers = [
        m for i in range(1, len(widths)) for m in (nn.Linear(*widths[i - 1 : i + 1]), nn.ReLU())
    ]
    return nn.Sequential(*layers[:-1])


def with_method(model: nn.Module, method: str) -> nn.Module:
    """`alone`; `exact` or `fp16`, with megabytes a bucket after it; `powersgd`, with a rank."""
    kind, _, number = method.partition(" ")
    if kind == "alone":
        return model
    # On Gloo, PowerSGD's hook needs one bucket; the others overlap best with small ones.
    bucket = 1000 if kind == "powersgd" else float(number or 2)
    model = nn.parallel.DistributedDataParallel(
        model, bucket_cap_mb=bucket, gradient_as_bucket_view=True
    )
    if kind == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    if kind == "powersgd":
        state = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=int(number or 4), start_powerSGD_iter=2
        )
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model


def start() -> None:
    """Joins the job, with the scheduler and heap settings that jaxdist's hosts get."""
    tune_cpu_process()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # as XLA does
    dist.init_process_group("gloo")


def make_step(name: str, method: str) -> Callable[[], float]:
    model = with_method(make_model(name), method)
    optimizer = torch.optim.AdamW(model.parameters(), workloads.LEARNING_RATE, fused=True)
    hosts, rank = dist.get_world_size(), dist.get_rank()
    x, y = (torch.tensor(part).chunk(hosts)[rank] for part in workloads.batch(name, hosts))

    def step() -> float:
        optimizer.zero_grad()
        loss = functional.cross_entropy(model(x).flatten(0, -2), y.flatten().long())
        loss.backward()
        optimizer.step()
        return loss.item()

    return step


if __name__ == "__main__":
    start()
    workloads.time_in_turn({m: make_step(sys.argv[1], m) for m in sys.argv[2:]})
    dist.destroy_process_group()
