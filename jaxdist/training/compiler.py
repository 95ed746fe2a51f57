"""Turns functions into programs for a mesh."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh

from jaxdist.collectives import per_device
from jaxdist.monitor.programs import Launches, Program
from jaxdist.trees import PyTree

# XLA's switches for GPUs. Its CPU and TPU programs are deterministic as they are.
_DETERMINISTIC = {"xla_gpu_exclude_nondeterministic_ops": True, "xla_gpu_autotune_level": 0}


@dataclasses.dataclass(frozen=True, eq=False)
class Compiler:
    """Makes every program of a trainer. With `rehearsed`, a mesh's shape, they send nothing."""

    mesh: Mesh
    deterministic: bool
    rehearsed: tuple[int, int] | None = None
    launches: Launches = dataclasses.field(default_factory=Launches)

    def program(
        self,
        function: Callable[..., Any],
        out_specs: PyTree,
        donate: tuple[int, ...] = (),
        *,
        is_step: bool = False,
    ) -> Program:
        """As `jit`, for a part of a step, which the monitor follows."""
        options = self._options(out_specs, donate)
        return Program(function, self.launches, is_step, self.rehearsed, **options)

    def part(self, function: Callable[..., Any], out_specs: PyTree) -> Program:
        """As `program`, for one of another program's `parts`."""
        return Program(function, None, False, self.rehearsed, **self._options(out_specs, ()))

    def jit(
        self, function: Callable[..., Any], out_specs: PyTree, donate: tuple[int, ...] = ()
    ) -> Any:
        """`function` compiled, with its results laid out as `out_specs`."""
        return jax.jit(function, **self._options(out_specs, donate))

    def mapped(
        self,
        function: Callable[..., Any],
        in_specs: PyTree,
        out_specs: PyTree,
        donate: tuple[int, ...] = (),
    ) -> Any:
        """`function` compiled to run on each device."""
        return self.jit(self.on_each_device(function, in_specs, out_specs), out_specs, donate)

    def on_each_device(
        self, function: Callable[..., Any], in_specs: PyTree, out_specs: PyTree
    ) -> Any:
        """`shard_map` without variation checks, under which an ordinary `scan` or `cond` fails."""
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def _options(self, out_specs: PyTree, donate: tuple[int, ...]) -> dict[str, Any]:
        return {
            "out_shardings": per_device.shardings(out_specs, self.mesh),
            "donate_argnums": donate,
            "compiler_options": _DETERMINISTIC if self.deterministic else None,
        }
