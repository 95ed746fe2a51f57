"""Devices and processes, arranged as a `("node", "local")` mesh."""

import jax
import numpy as np
from jax.sharding import Mesh

from jaxdist.trees import divisors, group_indices
from jaxdist.values import whole_number

AXES = ("node", "local")


def simulate_devices(count: int) -> None:
    """Makes JAX run on `count` CPU devices. Call it before JAX first touches a device."""
    whole_number(f"simulate_devices(count={count!r})", count)
    try:
        jax.config.update("jax_num_cpu_devices", int(count))
    except RuntimeError:
        if jax.local_device_count() == count and jax.default_backend() == "cpu":
            return
        raise ValueError(
            f"simulate_devices({count}) came too late: JAX already runs on "
            f"{jax.local_device_count()} {jax.default_backend()} device(s). Call it before the "
            "first JAX operation; in a notebook, restart the kernel."
        ) from None
    jax.config.update("jax_platforms", "cpu")


def make_mesh(local_group_size: int | None = None, *, num_devices: int | None = None) -> Mesh:
    """A mesh with a row per node.

    Args:
        local_group_size: devices per node. By default a node is a host, or a TPU slice.
        num_devices: how many devices to use, equally many from each process. By default all.
    """
    devices = _choose(num_devices)
    hosts = group_indices(devices, _host)
    if local_group_size is None:
        if len({len(host) for host in hosts}) > 1:
            raise ValueError(
                f"The hosts have {[len(host) for host in hosts]} devices: pass a "
                "local_group_size that divides each, or fewer num_devices."
            )
        local_group_size = len(hosts[0])
    whole_number(f"local_group_size={local_group_size!r}", local_group_size)
    if len(devices) % local_group_size:
        raise ValueError(
            f"local_group_size={local_group_size} does not divide the {len(devices)} devices: "
            f"use one of {divisors(len(devices))}."
        )
    return Mesh(np.array(devices).reshape(-1, local_group_size), AXES)


def _choose(count: int | None) -> list[jax.Device]:
    devices = sorted(jax.devices(), key=lambda d: (_host(d), d.process_index, d.id))
    if count is None:
        return devices
    whole_number(f"num_devices={count!r}", count)
    processes = group_indices(devices, lambda device: device.process_index)
    share, left_over = divmod(count, len(processes))
    most = min(map(len, processes))
    if left_over or share > most:
        raise ValueError(
            f"num_devices={count}, but there are {len(devices)} in {len(processes)} process(es): "
            f"use a multiple of {len(processes)} up to {most * len(processes)}, or call "
            "jd.simulate_devices first."
        )
    return [devices[i] for process in processes for i in process[:share]]


def _host(device: jax.Device) -> int:
    # Accelerators that share a fast interconnect share a slice index, whichever process owns them.
    if device.platform == "cpu":
        return device.process_index
    return getattr(device, "slice_index", 0)
