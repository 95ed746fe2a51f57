"""A real slow network on one Linux machine: one process per network namespace, behind `tc`.

All of it lives in anonymous network, mount and process namespaces, so the kernel removes the links
and ends the hosts when the caller exits, even by SIGKILL. Nothing in it has a route to the outside.
"""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
SUBNET = "10.77.0"
RESULT_PREFIX = "RESULT "


def _limit(rate: str) -> str:
    return f"qdisc replace dev eth0 root tbf rate {rate} burst 128kb latency 200ms"


def _script(command: Sequence[str], hosts: int, rate: str | None, logs: Path) -> str:
    cores = sorted(os.sched_getaffinity(0))
    lines = [
        "set -e",
        "trap 'exit 1' TERM",
        "mount -t tmpfs none /run",
        "ip link add hub up type bridge",
    ]
    for rank in range(hosts):
        ip = f"ip -n host{rank}"
        lines += [
            f"ip netns add host{rank}",
            f"ip link add port{rank} type veth peer name eth0 netns host{rank}",
            f"ip link set port{rank} master hub up",
            f"{ip} address add {SUBNET}.{rank + 1}/24 dev eth0",
            f"{ip} link set eth0 up",
            f"{ip} link set lo up",
        ]
        if rate:
            lines.append(f"tc -n host{rank} {_limit(rate)}")
    for rank in range(hosts):
        # Gloo advertises whatever the host name resolves to, so the name is the address.
        named = shlex.quote(f"hostname {SUBNET}.{rank + 1} && exec {shlex.join(command)}")
        lines.append(
            f"RANK={rank} WORLD_SIZE={hosts} MASTER_ADDR={SUBNET}.1 MASTER_PORT=29500 "
            f"ip netns exec host{rank} unshare --uts taskset -c {cores[rank % len(cores)]} "
            f"sh -c {named} >{shlex.quote(str(logs / str(rank)))} 2>&1 || kill $$ &"
        )
    return "\n".join([*lines, "wait"])


def unshare() -> list[str]:
    """The start of a command that runs in namespaces of its own, which end with the caller."""
    command = ["setpriv", "--pdeathsig", "KILL", "unshare", "--net", "--mount", "--pid"]
    command += ["--fork", "--kill-child", "--mount-proc"]
    return [*command, "--map-root-user"] if os.geteuid() else command


def run_hosts(
    arguments: Sequence[str],
    *,
    hosts: int = 2,
    rate: str | None = "1gbit",
    timeout: float = 900,
    python: str = sys.executable,
) -> list[list[dict[str, Any]]]:
    """Runs `python ARGUMENTS` on each host and returns, per host, what it passed to `report`."""
    with tempfile.TemporaryDirectory() as folder:
        script = _script([python, *arguments], hosts, rate, Path(folder))
        done = subprocess.run(
            [*unshare(), "bash", "-c", script],
            cwd=ROOT,
            env=os.environ | {"JAX_PLATFORMS": "cpu", "PATH": os.environ["PATH"] + ":/usr/sbin"},
            timeout=timeout,
            capture_output=True,
            text=True,
        )
        logs = [path.read_text() for path in sorted(Path(folder).iterdir())]
    if done.returncode:
        raise RuntimeError("\n".join([f"{shlex.join(arguments)} failed:", done.stderr, *logs]))
    return list(map(results_in, logs))


def results_in(output: str) -> list[dict[str, Any]]:
    """What a host passed to `report`."""
    lines = [line for line in output.splitlines() if line.startswith(RESULT_PREFIX)]
    return [json.loads(line.removeprefix(RESULT_PREFIX)) for line in lines]


def report(**fields: Any) -> None:
    """Hands one result from a host to `run_hosts`."""
    print(f"{RESULT_PREFIX}{json.dumps(fields)}\n", end="", flush=True)


def sent_bytes() -> int:
    """The kernel's count of the bytes that this host has sent."""
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


def sent_bytes_by_host() -> dict[int, int]:
    """The kernel's count of the TCP payload that each other host has acknowledged to this one."""
    sockets = subprocess.check_output(["ss", "-tinHO"], text=True)
    counts: dict[int, int] = {}
    for host, count in re.findall(rf"{SUBNET}\.(\d+)]?:\d+ +[a-z].*?bytes_acked:(\d+)", sockets):
        counts[int(host) - 1] = counts.get(int(host) - 1, 0) + int(count)
    return counts


def set_rate(rate: str | None) -> None:
    """Changes this host's limit; `None` lifts it."""
    subprocess.run(["tc", *_limit(rate or "1gbit").split()], check=True)
    if rate is None:
        subprocess.run(["tc", "qdisc", "delete", "dev", "eth0", "root"], check=True)
