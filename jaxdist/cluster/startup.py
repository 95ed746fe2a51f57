"""Joins the processes of a job."""

import dataclasses
import ipaddress
import os
import socket
import sys
from collections.abc import Mapping
from typing import Any, Literal

import jax

from jaxdist.cluster.tuning import tune_cpu_process
from jaxdist.values import Value, unknown

_PLATFORMS = {"auto": None, "cpu": "cpu", "gpu": "cuda", "tpu": "tpu"}


@dataclasses.dataclass(frozen=True)
class ClusterSpec(Value):
    """This process's place in a job.

    Args:
        world_size: the number of processes.
        rank: this one's number, from 0.
        local_rank: the GPU that it takes, with one process per GPU. By default it takes them all.
        coordinator_addr: `host:port` where rank 0 listens.
        backend: the devices to use; `auto` leaves the choice to JAX.
    """

    world_size: int = 1
    rank: int = 0
    local_rank: int | None = None
    coordinator_addr: str | None = None
    backend: Literal["auto", "cpu", "gpu", "tpu"] = "auto"

    def __post_init__(self) -> None:
        self._check_integer("world_size", 1)
        self._check_integer("rank", 0, self.world_size - 1)
        if self.local_rank is not None:
            self._check_integer("local_rank", 0)
        self._set("backend", str(self.backend).lower())
        if self.backend not in _PLATFORMS:
            raise ValueError(unknown("backend", self.backend, _PLATFORMS))
        host, _, port = str(self.coordinator_addr).rpartition(":")
        if self.world_size > 1 and not (host and port.isdigit() and 0 < int(port) < 65536):
            raise ValueError(
                f"coordinator_addr={self.coordinator_addr!r}: {self.world_size} processes need "
                "rank 0's address as 'host:port'."
            )


def initialize(
    spec: ClusterSpec | Mapping[str, Any] | None = None, *, cluster: Literal["auto"] | None = None
) -> None:
    """Joins the job's other processes, if there are any. Call it before JAX touches a device.

    Without `spec` it reads torchrun's variables (`RANK`, `WORLD_SIZE`, `MASTER_ADDR`,
    `MASTER_PORT`); without those it does nothing and contacts no one. `cluster="auto"` asks for
    JAX's own detection instead. Calling it again does nothing.
    """
    if cluster not in (None, "auto") or (cluster and spec is not None):
        raise ValueError(f"cluster={cluster!r}: pass either a spec or cluster='auto'.")
    if spec is not None and not isinstance(spec, ClusterSpec):
        spec = ClusterSpec.from_dict(spec)
    if jax.distributed.is_initialized():
        if spec and (spec.world_size, spec.rank) != (jax.process_count(), jax.process_index()):
            raise ValueError(
                f"{spec} disagrees with the running job, where this is rank "
                f"{jax.process_index()} of {jax.process_count()}."
            )
    elif cluster:
        _join()
    else:
        _start(spec or spec_from_environment(os.environ))


def _start(spec: ClusterSpec) -> None:
    if platform := _PLATFORMS[spec.backend]:
        jax.config.update("jax_platforms", platform if platform == "cpu" else f"{platform},cpu")
    if spec.world_size > 1:
        assert spec.coordinator_addr
        _join(
            coordinator_address=spec.coordinator_addr,
            coordinator_bind_address=_bind_address(spec.coordinator_addr),
            num_processes=spec.world_size,
            process_id=spec.rank,
            local_device_ids=None if spec.local_rank is None else [spec.local_rank],
            cluster_detection_method="deactivate",
        )
    if platform and jax.default_backend() != spec.backend:
        raise ValueError(
            f"backend={spec.backend!r}, but JAX already runs on {jax.default_backend()}: "
            "call jd.initialize before the first JAX operation."
        )


def _join(**arguments: Any) -> None:
    tune_cpu_process()
    try:
        jax.distributed.initialize(**arguments)
    except RuntimeError as error:
        if "must be called before" not in str(error):
            raise
        raise ValueError(
            "jd.initialize came too late: call it before the first JAX operation."
        ) from error
    show = sys.excepthook

    def show_and_leave(*exception: Any) -> None:
        # A normal exit waits at JAX's shutdown barrier while the others wait in a collective.
        show(*exception)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)

    sys.excepthook = show_and_leave


def _bind_address(address: str) -> str | None:
    """Where rank 0 listens: on the address that was given, not on every interface."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        ipaddress.ip_address(host)
    except ValueError:
        # Debian resolves a host's own name to loopback, where no other host could reach it.
        try:
            resolved = ipaddress.ip_address(socket.gethostbyname(host))
        except OSError as error:
            raise ValueError(f"The coordinator's host {host!r} is unknown: {error}.") from None
        if resolved.is_loopback and host != "localhost":
            return None
    return address


def spec_from_environment(environment: Mapping[str, str]) -> ClusterSpec:
    """The job that torchrun's variables describe: one process if there are none."""

    def read(name: str) -> str:
        if not environment.get(name):
            raise ValueError(
                f"WORLD_SIZE={environment['WORLD_SIZE']} but {name} is not set: a job needs RANK, "
                "WORLD_SIZE, MASTER_ADDR and MASTER_PORT."
            )
        return environment[name].strip()

    def number(name: str) -> int:
        if not read(name).isdigit():
            raise ValueError(f"{name}={read(name)!r}: set it to a whole number.")
        return int(read(name))

    if not environment.get("WORLD_SIZE") or number("WORLD_SIZE") == 1:
        return ClusterSpec()
    host = read("MASTER_ADDR")
    # torchrun's own store holds MASTER_PORT.
    port = number("JAXDIST_PORT") if "JAXDIST_PORT" in environment else number("MASTER_PORT") + 1
    alone = environment.get("LOCAL_WORLD_SIZE") == "1" or "LOCAL_RANK" not in environment
    return ClusterSpec(
        world_size=number("WORLD_SIZE"),
        rank=number("RANK"),
        local_rank=None if alone else number("LOCAL_RANK"),
        coordinator_addr=f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
    )
