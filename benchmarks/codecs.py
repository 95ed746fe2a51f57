"""Each compressor's own cost, on one device with nothing to send: python -m benchmarks.codecs

A step adds the residual, encodes, decodes and keeps the new residual. Ours also checks for NaN.
Beside it are PyTorch doing the same on the same kind of device, and one copy of the gradient.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
from jax import P

import jaxdist as jd
from benchmarks.measuring import seconds
from jaxdist.cluster.tuning import tune_cpu_process

TREES = {"1M": [(512, 512)] * 4, "50M": [(4096, 4096)] * 3}
COMPRESSORS = {
    **{
        f"{kind.__name__}()": kind()
        for kind in (jd.Half, jd.Quantize, jd.OneBit, jd.TopK, jd.RandomK)
    },
    "AdaptiveTopK()": jd.AdaptiveTopK(),
    "PowerSGD(rank=4)": jd.PowerSGD(4),
    "PowerSGD()": jd.PowerSGD(),
}


def ours(
    compressor: jd.Compressor | None, arrays: list[np.ndarray]
) -> tuple[Callable[[], Any], float]:
    """A step, and the seconds that it took to compile. Without a compressor it is a copy."""
    mesh = jd.make_mesh(num_devices=1)
    grads = jd.shard_state(arrays, mesh)[0]
    plain = compressor and compressor.replace(on="gradient")
    tx = jd.distributed(optax.identity(), mesh.axis_names, plain)
    state, specs = jd.shard_state(tx.init(grads), mesh)
    mapped = jax.shard_map(
        tx.update, mesh=mesh, in_specs=(P(), specs), out_specs=(P(), specs), check_vma=False
    )
    start, carried = time.perf_counter(), [state]
    program = jax.jit(mapped, donate_argnums=1).lower(grads, state).compile()

    def step() -> None:
        carried[0] = jax.block_until_ready(program(grads, carried[0]))[1]

    return step, time.perf_counter() - start


def pytorch(name: str, arrays: list[np.ndarray]) -> Callable[[], Any] | None:
    """The same arithmetic in eager operations, with nothing packed into bits."""
    import torch

    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    grads = [torch.tensor(x, device=device) for x in arrays]
    residuals = list(map(torch.zeros_like, grads))

    masks = {x.shape: torch.rand_like(x) < 0.5 for x in grads}

    def quantize(x: Any) -> Any:
        scale = (blocks := x.view(-1, 256)).abs().amax(1, keepdim=True) / 7
        return ((blocks / scale).round().to(torch.int8) * scale).view_as(x)

    def top_k(x: Any) -> Any:
        where = (blocks := x.view(-1, 4)).abs().argmax(1, keepdim=True)
        return (
            torch.zeros_like(blocks)
            .scatter_(1, where, blocks.gather(1, where).half().float())
            .view_as(x)
        )

    def power_sgd(rank: int, x: Any) -> Any:
        p = torch.linalg.qr(x @ x[:rank].T).Q
        return p @ (x.T @ p).T

    method = {
        "Half()": lambda x: x.half().float(),
        "Quantize()": quantize,
        "OneBit()": lambda x: torch.where(x >= 0, 1.0, -1.0) * x.abs().mean(1, keepdim=True),
        "TopK()": top_k,
        "AdaptiveTopK()": top_k,
        "RandomK()": lambda x: x * masks[x.shape],
        "PowerSGD(rank=4)": functools.partial(power_sgd, 4),
        "PowerSGD()": functools.partial(power_sgd, 32),
    }.get(name)

    def step() -> float:
        for grad, residual in zip(grads, residuals, strict=True):
            residual -= method(residual.add_(grad))
        return residuals[-1][0, 0].item()

    return method and step


def row(name: str, shapes: list[tuple[int, ...]]) -> str:
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape, np.float32) for shape in shapes]
    (step, compiling), peer = ours(COMPRESSORS.get(name), arrays), pytorch(name, arrays)
    turns = [[seconds(each) for each in (step, peer) if each] for _ in range(7)][2:]
    own, *other = (1e3 * statistics.median(times) for times in zip(*turns, strict=True))
    return f"{own:.2f} ({compiling:.1f}) | {''.join(f'{x:.2f}' for x in other)}"


if __name__ == "__main__":
    tune_cpu_process()
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}\n")
    print(f"| ms a step (s to compile) | {' | '.join(f'{size} | PyTorch' for size in TREES)} |")
    print("|---|--:|--:|--:|--:|")
    for name in sys.argv[1:] or ["one copy", *COMPRESSORS]:
        print(
            f"| {name} | {' | '.join(row(name, shapes) for shapes in TREES.values())} |", flush=True
        )
