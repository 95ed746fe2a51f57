"""What a step reports, packed into one array: each further output costs a transfer to the host."""

import dataclasses
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxdist.collectives.meter import Bytes, Meter

_DIGITS = 4


class Reading(NamedTuple):
    """An `Info` on the host: each value has an entry for each replica that this process sees."""

    fields: dict[str, np.ndarray]
    metrics: dict[str, np.ndarray]
    sent: Bytes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Info:
    """One row if all devices agree, or else a row for each device."""

    rows: jax.Array
    fields: tuple[str, ...] = dataclasses.field(metadata={"static": True})
    metrics: tuple[str, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, metrics: dict[str, jax.Array], sent: Any, **fields: Any) -> Self:
        """Packs scalars and a meter's digits, which float32 holds exactly."""
        fields = {name: value for name, value in fields.items() if value is not None}
        values = [sent, *fields.values(), *metrics.values()]
        row = jnp.concatenate([jnp.asarray(x, jnp.float32).ravel() for x in values])
        return cls(row[None], tuple(fields), tuple(metrics))

    def read(self) -> Reading:
        """Waits for the step."""
        if self.rows.is_fully_replicated:
            rows = np.asarray(self.rows.addressable_data(0))
        else:
            rows = np.concatenate([shard.data for shard in self.rows.addressable_shards])
        columns = iter(rows.T[_DIGITS:].astype(float))
        return Reading(
            {name: next(columns) for name in self.fields},
            {name: next(columns) for name in self.metrics},
            Meter.read(rows[0, :_DIGITS].astype(int).reshape(2, 2)),
        )
