"""Shares a fixed global batch among devices of unequal speed."""

import dataclasses
import heapq
from collections.abc import Sequence

from jaxdist.settings import Count, Fraction, Settings
from jaxdist.trees import divisors

_LEAST_GAIN = 1.05
_MICRO_BATCHES = 6  # of an even share, so that a device of half the speed can get half as many


@dataclasses.dataclass(frozen=True, kw_only=True)
class DynamicBatching(Settings):
    """Gives slow devices fewer examples, going by their utilization. The global batch is fixed.

    Args:
        min_batch_size, max_batch_size: for one device. It never gets over twice an even share.
        target_utilization: work moves only while some device is less busy than this.
        adjustment_frequency: the steps between looks at the telemetry.
    """

    min_batch_size: Count = 1
    max_batch_size: Count | None = None
    target_utilization: Fraction = 0.85
    adjustment_frequency: Count = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_order("min_batch_size", "max_batch_size")

    def allows(self, sizes: Sequence[int]) -> bool:
        """Whether so many examples can be shared within the limits."""
        return self.min_batch_size <= sum(sizes) / len(sizes) <= (self.max_batch_size or sum(sizes))

    def check_share(self, even: int) -> None:
        """Refuses limits that an even share of `even` examples is outside."""
        if not self.allows([even]):
            raise ValueError(
                f"Each device's share of the batch is {even} examples, outside min_batch_size="
                f"{self.min_batch_size} and max_batch_size={self.max_batch_size}."
            )

    def capacity(self, even: int, unit: int) -> int:
        """The most examples that a device can get, in whole micro-batches of `unit`."""
        return min(self.max_batch_size or 2 * even, 2 * even) // unit * unit

    def rebalance(
        self, sizes: Sequence[int], utilization: Sequence[float], unit: int
    ) -> tuple[list[int], str] | None:
        """New sizes and the reason for them, if they make the slowest device clearly faster."""
        if min(utilization) >= self.target_utilization or not min(utilization):
            return None
        costs = [busy / size for busy, size in zip(utilization, sizes, strict=True)]
        new = self.spread(sum(sizes), costs, unit)
        gain = max(utilization) / max(cost * size for cost, size in zip(costs, new, strict=True))
        if gain < _LEAST_GAIN:
            return None
        reason = f"utilization ranges from {min(utilization):.0%} to {max(utilization):.0%}"
        return new, f"{reason}, and the busiest device has {gain:.2f} times less to do"

    def spread(self, total: int, costs: Sequence[float], unit: int) -> list[int]:
        """`total` examples in whole units, so that the largest `cost x size` is least."""
        least = -(-self.min_batch_size // unit) * unit
        most = self.capacity(-(-total // len(costs)), unit)
        sizes = [least] * len(costs)
        waiting = [(cost * (least + unit), i) for i, cost in enumerate(costs) if least < most]
        heapq.heapify(waiting)
        for _ in range((total - sum(sizes)) // unit):
            _, device = heapq.heappop(waiting)
            sizes[device] += unit
            if sizes[device] < most:
                heapq.heappush(waiting, (costs[device] * (sizes[device] + unit), device))
        return sizes


def micro_batch_size(even: int, micro_batches: int) -> int:
    """The unit in which work moves: the settings' micro-batch, or about a sixth of a share."""
    if micro_batches > 1:
        return even // micro_batches
    counts = [count for count in divisors(even) if count > 2] or [even]
    return even // min(counts, key=lambda count: abs(count - _MICRO_BATCHES))
