"""How devices work together."""

import dataclasses
from typing import Annotated, Any, Self

from jaxdist.cluster.watchdog import DEFAULT_TIMEOUT_MS
from jaxdist.collectives.hierarchical import Hierarchical
from jaxdist.collectives.pipelined import Pipelined
from jaxdist.collectives.strategy import AllReduce, Strategy
from jaxdist.compression.compressor import Compressor
from jaxdist.compression.one_bit import OneBit
from jaxdist.compression.reduction import Reduction
from jaxdist.compression.top_k import at_density
from jaxdist.memory import MemoryAllocationStrategy
from jaxdist.optim.diloco import DiLoCo
from jaxdist.settings import Count, Fraction, Settings, value_of
from jaxdist.training.soundness import refuse_unsound
from jaxdist.tuning.batching import DynamicBatching

_UNSET_RATIO = 0.1  # told apart by identity from a ratio that a user gave
SLOW_LINK: dict[str, Any] = {
    "sync_strategy": Hierarchical(),
    "gradient_compression": OneBit(),
    "local_steps": DiLoCo(),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class DistributedConfig(Settings):
    """What is sent, how it travels, and when. `docs/configuration.md` describes each field."""

    num_devices: Count | None = None
    sync_strategy: Annotated[Strategy, value_of(Strategy)] = AllReduce()  # noqa: RUF009
    local_group_size: Count | None = None
    pipeline_depth: Count = 2
    gradient_compression: Annotated[
        Compressor | bool | None, value_of(Compressor, True, False, None)
    ] = None
    compression_ratio: Fraction = _UNSET_RATIO
    error_correction: bool = True
    async_param_updates: bool = False
    local_steps: Annotated[DiLoCo | None, value_of(DiLoCo, None)] = None
    shard_optimizer_state: bool = False
    adaptive_communication: bool = False
    bandwidth_monitor_interval: Count = 100
    communication_timeout_ms: Count = DEFAULT_TIMEOUT_MS
    dynamic_batching: Annotated[DynamicBatching | None, value_of(DynamicBatching, None)] = None
    memory: Annotated[MemoryAllocationStrategy | None, value_of(MemoryAllocationStrategy, None)] = (
        None
    )
    auto_tuning: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_unsound(self)

    @classmethod
    def slow_link(cls, **changes: Any) -> Self:
        """The configuration that reaches exact training's quality soonest on a slow link."""
        return cls(**SLOW_LINK | changes)

    def to_dict(self) -> dict[str, Any]:
        fields = super().to_dict()
        if self.gradient_compression is not True:
            del fields["compression_ratio"]
        return fields

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {name: getattr(self, name) for name in self.to_dict() if name != "type"}
        return _rebuild, (fields,)

    @property
    def ratio_is_set(self) -> bool:
        """Whether `compression_ratio` was given."""
        return self.compression_ratio is not _UNSET_RATIO

    @property
    def compressor(self) -> Compressor | None:
        """`gradient_compression`, with `True` and `False` spelt out."""
        if self.gradient_compression is True:
            return at_density(self.compression_ratio)
        return self.gradient_compression or None

    @property
    def apart(self) -> bool:
        """Whether replicas train apart between exchanges."""
        return bool(self.local_steps or self.async_param_updates)

    @property
    def can_shard(self) -> bool:
        """Whether all devices run one optimizer, whose state they could share out."""
        return not (self.apart or (self.compressor and self.compressor.acts_on == "update"))

    @property
    def node_size(self) -> int | None:
        """Devices per node, from `local_group_size` or the strategy."""
        return self.local_group_size or getattr(self.sync_strategy, "group_size", None)

    def reduction(self, seed: int) -> Reduction:
        """The compressor and the strategy together."""
        strategy = self.sync_strategy
        if isinstance(strategy, Pipelined):
            strategy = strategy.replace(depth=strategy.depth or self.pipeline_depth)
        return Reduction(self.compressor, strategy, self.error_correction, seed)


def _rebuild(fields: dict[str, Any]) -> DistributedConfig:
    return DistributedConfig(**fields)
