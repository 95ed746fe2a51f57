"""How long the survivor of two processes takes to exit: python -m benchmarks.faults"""

import os
import signal
import socket
import statistics
import subprocess
import sys
import time

ROUNDS, TIMEOUT_MS = 3, 3000


def work(library: str) -> None:
    """Trains for ever, and says when it is under way."""
    if library == "torch":
        import torch

        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(256, 256))
        step = lambda: model(torch.ones(8, 256)).sum().backward()  # noqa: E731
    else:
        import numpy as np
        import optax

        import jaxdist as jd

        jd.initialize()
        config = jd.DistributedConfig(communication_timeout_ms=TIMEOUT_MS)
        params, batch = np.zeros((256, 256), "f"), np.ones((8, 256), "f")
        trainer = jd.Trainer(lambda w, x, key: (x @ w).sum(), params, optax.sgd(1e-9), config)
        step = lambda: trainer.step(batch)  # noqa: E731
    for number in range(sys.maxsize):
        step()
        if number == 3000:
            print("under way", flush=True)


def seconds_to_leave(library: str, victim: int, number: signal.Signals) -> float:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    job = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "JAXDIST_PORT": port}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "benchmarks.faults", library],
            env=os.environ | job | {"RANK": str(rank), "GLOO_SOCKET_IFNAME": "lo"},
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        for rank in range(2)
    ]
    try:
        assert "under way\n" in processes[0].stdout
        start = time.perf_counter()
        processes[victim].send_signal(number)
        processes[1 - victim].wait()
        return time.perf_counter() - start
    finally:
        for process in processes:
            process.kill()


if __name__ == "__main__":
    if sys.argv[1:]:
        work(sys.argv[1])
    trials = [(library, signal.SIGKILL) for library in ("jaxdist", "torch")]
    trials.append(("jaxdist", signal.SIGSTOP))
    times = [
        [seconds_to_leave(name, r % 2, number) for name, number in trials] for r in range(ROUNDS)
    ]
    for (library, number), column in zip(trials, zip(*times, strict=True), strict=True):
        print(
            f"{library}, {number.name}: {statistics.median(column):.2f} s, up to {max(column):.2f}"
        )
