"""A process's place in a job, as given or as its launcher's variables describe it."""

import dataclasses
import re
import zlib
from collections.abc import Mapping
from typing import Literal, NamedTuple

from jaxdist.values import Value, unknown

PLATFORMS = {"auto": None, "cpu": "cpu", "gpu": "cuda", "tpu": "tpu"}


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
        if self.backend not in PLATFORMS:
            raise ValueError(unknown("backend", self.backend, PLATFORMS))
        host, _, port = str(self.coordinator_addr).rpartition(":")
        if self.world_size > 1 and not (host and port.isdigit() and 0 < int(port) < 65536):
            raise ValueError(
                f"coordinator_addr={self.coordinator_addr!r}: {self.world_size} processes need "
                "rank 0's address as 'host:port'."
            )


class _Variables(NamedTuple):
    """What a launcher calls each fact."""

    size: str
    rank: str
    local_rank: str
    local_size: str


_TORCHRUN = _Variables("WORLD_SIZE", "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = _Variables(
    *(f"OMPI_COMM_WORLD_{name}" for name in ("SIZE", "RANK", "LOCAL_RANK", "LOCAL_SIZE"))
)
# A script under sbatch without srun has SLURM_NTASKS, but no step and no peers.
_SLURM = _Variables(
    "SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"
)
_JOB_NAMES = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID", "SLURM_STEP_ID")
_PORTS = range(61000, 65536)  # above those that Linux hands out


def spec_from_environment(environment: Mapping[str, str]) -> ClusterSpec:
    """The job that the innermost launcher's variables describe: one process if there are none."""
    given = {name: value.strip() for name, value in environment.items() if value.strip()}
    launchers = [v for v in (_TORCHRUN, _OPEN_MPI, _SLURM) if v.size in given]
    if "RANK" not in given and (launchers[1:] or "SLURM_JOB_ID" in given):
        launchers = [v for v in launchers if v is not _TORCHRUN]  # only exported by a batch script
    if not launchers:
        return ClusterSpec()
    names = launchers[0]

    def read(name: str) -> str:
        if name not in given:
            raise ValueError(
                f"{names.size}={given[names.size]} but {name} is not set: a job needs "
                f"{names.rank}, {names.size}, and rank 0's MASTER_ADDR and MASTER_PORT."
            )
        return given[name]

    def number(name: str) -> int:
        if not read(name).isdigit():
            raise ValueError(f"{name}={read(name)!r}: set it to a whole number.")
        return int(read(name))

    if (size := number(names.size)) == 1:
        return ClusterSpec()
    local_size = given.get(names.local_size, "").partition("(")[0]  # Slurm writes 1(x4)
    if "MASTER_ADDR" not in given and names is not _TORCHRUN and local_size == str(size):
        host = "127.0.0.1"
    elif "MASTER_ADDR" not in given and names is _SLURM:
        host = _first_host(read("SLURM_STEP_NODELIST"))
    else:
        host = read("MASTER_ADDR")
    if "JAXDIST_PORT" in given:
        port = number("JAXDIST_PORT")
    elif "MASTER_PORT" in given or names is _TORCHRUN:
        port = number("MASTER_PORT") + 1  # torchrun's own store holds MASTER_PORT
    else:
        job = " ".join(given.get(name, "") for name in _JOB_NAMES)
        port = _PORTS[zlib.crc32(job.encode()) % len(_PORTS)]
    # A process that is alone on its host, or was handed its own GPUs, takes all that it sees.
    takes_all = (
        local_size == "1"
        or names.local_rank not in given
        or "JAX_LOCAL_DEVICE_IDS" in given
        or "," not in given.get("CUDA_VISIBLE_DEVICES", ",")
    )
    return ClusterSpec(
        world_size=size,
        rank=number(names.rank),
        local_rank=None if takes_all else number(names.local_rank),
        coordinator_addr=f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
    )


def _first_host(hosts: str) -> str:
    """The first name of a Slurm list such as `gpu[08-11,20],cpu3`."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", hosts).partition(",")[0]
