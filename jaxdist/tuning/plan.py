"""What the tuners have chosen. It is saved with every checkpoint."""

import dataclasses

from jaxdist.collectives.strategy import Strategy
from jaxdist.values import Value

STEPS_AHEAD = 4  # an unbounded queue holds every batch, and can deadlock simulated devices


@dataclasses.dataclass(frozen=True)
class Layout(Value):
    """How a step uses memory. None of it changes the gradient."""

    micro_batches: int = 1
    recompute: bool = False
    shard_optimizer_state: bool = False


@dataclasses.dataclass(frozen=True)
class Plan(Value):
    """`None` leaves a choice to the settings.

    Args:
        switched_at: the step at which `strategy` last changed.
        planned_mb: what `layout` needs on a node, and `budget_mb` what it was chosen for.
        steps_ahead: how many steps, each with its batch, the host launches before it waits.
        batch_sizes: each device's examples, where they are uneven.
    """

    strategy: Strategy | None = None
    switched_at: int | None = None
    layout: Layout | None = None
    planned_mb: float | None = None
    budget_mb: float | None = None
    steps_ahead: int = STEPS_AHEAD
    background_saves: bool = True
    batch_sizes: tuple[int, ...] | None = None
