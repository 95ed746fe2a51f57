"""A user's script, with faults to order: python -m tests.faulty FOLDER JSON

`faults` lists [rank, step, what]. Each happens once in a folder.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

import jax
import numpy as np
import xxhash

import jaxdist as jd
from benchmarks.network import report
from tests.helpers import examples, trainer_for


def lose_a_peer():
    """A real one's leaving fails only a collective that happens to wait for that very peer."""
    time.sleep(3)
    sys.excepthook(RuntimeError, RuntimeError("Gloo: Connection closed by peer"), None)


FAULTS = {
    "lose a peer": lose_a_peer,
    "raise": lambda: 1 / 0,
    "exit": lambda: sys.exit(3),
    "sleep": lambda: time.sleep(600),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "preempt": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "compile": lambda: jax.jit(lambda: time.sleep(7))(),
    "grow": lambda: jd.AutoScaler(max_nodes=3).scale(jd.LocalProvider(), utilization=0.99),
    "wait": lambda: time.sleep(1),
}


def make(folder, **settings):
    usual = {"devices": None, "batch_size": 8, "max_steps": 30, "save_steps": 5}
    return trainer_for(output_dir=folder, **usual | settings)


def digest(trainer):
    shards = [x.addressable_data(0) for x in jax.tree.leaves(trainer.state)]
    return xxhash.xxh64_hexdigest(b"".join(np.asarray(x).tobytes() for x in shards))


def main(folder, settings):
    jax.config.update("jax_disable_most_optimizations", True)
    faults, pause = settings.pop("faults", []), settings.pop("pause", 0)
    jd.initialize()

    def hook(trainer, result):
        time.sleep(pause)
        for rank, step, what in faults:
            marker = Path(f"{folder}.{rank}.{step}")
            if (rank, step) == (jax.process_index(), result.step) and not marker.exists():
                marker.touch()
                FAULTS[what]()

    trainer = make(folder, **settings)
    trainer.fit(examples(800), hooks=[hook], progress=False)
    weights = np.asarray(trainer.params["w2"][0]).tolist()  # short, as launchers mix long lines
    report(
        size=jax.process_count(), devices=trainer.mesh.size, weights=weights, digest=digest(trainer)
    )


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
