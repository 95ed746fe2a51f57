"""Counts the collectives in the text of a compiled program."""

import functools
import re
from typing import NamedTuple

_HEADER = re.compile(r"(ENTRY )?%?([\w.-]+) .*\{$")
_COLLECTIVE = re.compile(
    r"[ )](all-reduce|reduce-scatter|all-gather|collective-permute|all-to-all)(?:-start)?\("
)
_CALLED = re.compile(r"(?:body|calls|to_apply)=%?([\w.-]+)")
_BRANCHES = re.compile(r"branch_computations=\{([^}]*)\}|(?:true|false)_computation=([%\w.-]+)")
_TRIPS = re.compile(r'known_trip_count"?[:=]\{"?n"?[:=]"?(\d+)')


class Counts(NamedTuple):
    """Sums (reduce-scatters too), gathers, and sends between pairs (all-to-alls too)."""

    allreduce: float = 0
    allgather: float = 0
    p2p: float = 0

    def plus(self, other: "Counts", times: float = 1) -> "Counts":
        """These, and `times` those."""
        return Counts(*(a + b * times for a, b in zip(self, other, strict=True)))


_SUM, _GATHER, _PAIRS = Counts(allreduce=1), Counts(allgather=1), Counts(p2p=1)
ONE = {
    **dict.fromkeys(("all-reduce", "reduce-scatter", "psum", "psum_scatter"), _SUM),
    **dict.fromkeys(("all-gather", "all_gather"), _GATHER),
    **dict.fromkeys(("collective-permute", "all-to-all", "ppermute", "all_to_all"), _PAIRS),
}
"""A collective's count, by XLA's name or by JAX's."""


def collective_counts(text: str) -> set[Counts]:
    """The counts of one run, for each way through the branches. A loop of unknown length is one."""
    bodies: dict[str, list[str]] = {}
    entry = name = ""
    for line in text.splitlines():
        if not line.startswith(" ") and (header := _HEADER.match(line)):
            name = header[2]
            bodies[name], entry = [], name if header[1] else entry
        elif name:
            bodies[name].append(line)

    @functools.cache
    def count(computation: str) -> set[Counts]:
        totals = {Counts()}
        for line in bodies.get(computation, ()):
            if found := _COLLECTIVE.search(line):
                ways = {ONE[found[1]]}
            elif "-done(" in line:
                continue
            else:
                branches = re.findall(r"[\w.-]+", " ".join(map("".join, _BRANCHES.findall(line))))
                ways = {way for name in branches or _CALLED.findall(line) for way in count(name)}
            if any(map(any, ways)):
                trips = int(known[1]) if (known := _TRIPS.search(line)) else 1
                totals = {total.plus(way, trips) for total in totals for way in ways}
        return totals

    return count(entry)
