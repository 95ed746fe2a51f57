"""`jaxdist demo`: a small language model on simulated devices in two nodes."""

import itertools
from pathlib import Path

import jax
import numpy as np
import optax

import jaxdist as jd
from jaxdist.cli.models import Transformer
from jaxdist.cli.text import generate, standard_library, windows

_NODES, _DEVICES_PER_NODE = 2, 2


def run_demo(steps: int, runs: Path) -> str:
    """Trains in a new folder under `runs`, and returns a summary."""
    jd.simulate_devices(_NODES * _DEVICES_PER_NODE)
    model = Transformer(context=32, width=96, layers=1)
    data = windows(standard_library(), model.context)
    folder = next(p for n in itertools.count(1) if not (p := runs / f"demo-{n}").exists())
    trainer = jd.Trainer(
        jd.make_loss(model.apply, "causal_lm"),
        jax.jit(model.init)(jax.random.key(0), data[:1, :-1]),
        optax.adamw,
        jd.DistributedConfig(
            gradient_compression=jd.PowerSGD(rank=4),
            sync_strategy=jd.Hierarchical(),
            local_group_size=_DEVICES_PER_NODE,
        ),
        jd.TrainingParams(
            max_steps=steps,
            batch_size=32,
            grad_clip=1.0,
            lr_scheduler="cosine",
            warmup_steps=steps // 20,
            output_dir=str(folder),
        ),
        learning_rate=4e-3,
    )
    losses = [row["loss"] for row in trainer.fit(data)]
    last, stats, params = np.mean(losses[-20:]), trainer.get_training_stats(), trainer.params
    exact = steps * jd.compression_plan(params, None).exact_bytes
    sample = generate(model.apply, params, b"def ", 240, model.context, temperature=0.6)
    text = "".join(
        c if c.isprintable() or c == "\n" else "?" for c in sample.decode("ascii", "replace")
    )
    return (
        f"Trained a language model on Python's standard library for {steps} steps, on "
        f"{_NODES} simulated nodes of {_DEVICES_PER_NODE} devices, with hierarchical PowerSGD.\n\n"
        f"Loss: {losses[0]:.2f} -> {last:.2f} ({last / losses[0]:.2f} of its first value)\n"
        f"Bytes sent by each node: {stats.wire_bytes / 1e6:.1f} MB instead of {exact / 1e6:.1f} MB "
        f"({exact / stats.wire_bytes:.1f}x fewer, "
        f"{(exact - stats.wire_bytes) / 1e6:.1f} MB saved)\n"
        f"Checkpoint and history: {folder}\n\n"
        f"A sample of what it writes:\n\n{text.replace(chr(0xFFFD), '?')}"
    )
