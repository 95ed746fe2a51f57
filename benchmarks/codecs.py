"""Each compressor's own cost, on one device with nothing to send: python -m benchmarks.codecs

A step here adds the residual, encodes, decodes twice (for the mean and for the new residual) and
checks for NaN. Names of compressors as arguments choose some.
"""

import statistics
import sys
import time

import jax
import numpy as np
import optax
from jax import P

import jaxdist as jd
from jaxdist.cluster.tuning import tune_cpu_process

TREES = {
    "1M": [(512, 512)] * 4,
    "50M": [(4096, 4096)] * 3,
    "1,000 small leaves": [(32, 32), (48, 32), (32,), (64, 16)] * 250,
}
COMPRESSORS = [
    None,
    jd.Half(),
    jd.Quantize(),
    jd.OneBit(),
    jd.TopK(),
    jd.RandomK(),
    jd.AdaptiveTopK(),
    jd.PowerSGD(4),
    jd.PowerSGD(),
]


def cost(compressor: jd.Compressor | None, shapes: list[tuple[int, ...]]) -> str:
    mesh, random = jd.make_mesh(num_devices=1), np.random.default_rng(0)
    grads = jd.shard_state([random.standard_normal(shape, np.float32) for shape in shapes], mesh)[0]
    plain = compressor and compressor.replace(on="gradient")
    tx = jd.distributed(optax.identity(), mesh.axis_names, plain)
    state, specs = jd.shard_state(tx.init(grads), mesh)
    mapped = jax.shard_map(
        tx.update, mesh=mesh, in_specs=(P(), specs), out_specs=(P(), specs), check_vma=False
    )
    start = time.perf_counter()
    step = jax.jit(mapped, donate_argnums=1).lower(grads, state).compile()
    compiling, times = time.perf_counter() - start, []
    for _ in range(7):
        start = time.perf_counter()
        state = jax.block_until_ready(step(grads, state))[1]
        times.append(time.perf_counter() - start)
    return f"{1e3 * statistics.median(times[2:]):.1f} ms, {compiling:.1f} s"


if __name__ == "__main__":
    tune_cpu_process()
    print(f"| Compressor: step, compile | {' | '.join(TREES)} |\n|---|--:|--:|--:|")
    for compressor in COMPRESSORS:
        name = type(compressor).__name__ if compressor else "exact"
        if name in sys.argv[1:] or not sys.argv[1:]:
            rank = f"(rank={compressor.rank})" if getattr(compressor, "rank", None) else ""
            print(
                f"| {name}{rank} | {' | '.join(cost(compressor, s) for s in TREES.values())} |",
                flush=True,
            )
