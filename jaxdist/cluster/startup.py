"""Joins the processes of a job."""

import os
from collections.abc import Mapping
from typing import Any, Literal

import jax

from jaxdist.cluster import job, rendezvous
from jaxdist.cluster.spec import PLATFORMS, ClusterSpec, spec_from_environment
from jaxdist.cluster.tuning import tune_cpu_process


def initialize(
    spec: ClusterSpec | Mapping[str, Any] | None = None, *, cluster: Literal["auto"] | None = None
) -> None:
    """Joins the job's other processes, if there are any. Call it before JAX touches a device.

    Without `spec` it reads the variables of `jaxdist launch`, torchrun, Open MPI or Slurm; without
    those it does nothing and contacts no one. `cluster="auto"` asks for JAX's own detection
    instead. Calling it again does nothing.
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
        tune_cpu_process()
        _start_jax()
    else:
        _start(spec or spec_from_environment(os.environ))


def _start(spec: ClusterSpec) -> None:
    if platform := PLATFORMS[spec.backend]:
        jax.config.update("jax_platforms", platform if platform == "cpu" else f"{platform},cpu")
    if spec.world_size > 1:
        _refuse_late()
        tune_cpu_process()
        host, _, port = str(spec.coordinator_addr).rpartition(":")
        job.join(host.strip("[]"), int(port), spec.rank, spec.world_size)
        bound = rendezvous.bind_host(host.strip("[]"))
        _start_jax(
            coordinator_address=spec.coordinator_addr,
            coordinator_bind_address=spec.coordinator_addr if bound else None,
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


def _start_jax(**arguments: Any) -> None:
    # That service would swallow SIGTERM for the life of the process.
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(**arguments)


def _refuse_late() -> None:
    """JAX has no public way to ask whether it has started, but then refuses this change."""
    count = jax.config.values["jax_num_cpu_devices"]
    try:
        jax.config.update("jax_num_cpu_devices", abs(count) + 1)
    except RuntimeError:
        raise ValueError(
            "jd.initialize came too late: call it before the first JAX operation."
        ) from None
    jax.config.update("jax_num_cpu_devices", count)
