"""Cuts one device's traced step into parts, so that its sums can travel while it computes.

The sums are sorted by how much of the backward pass they need, and form a few groups. Each group
has a part that computes what it needs, and one that sends it.
"""

import functools
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from jaxdist.collectives.wire import nbytes
from jaxdist.training.jaxprs import communicates, is_product, nested

WORTH_CUTTING = 2 << 20
"""Bytes. Fewer take less time on a gigabit link than the further programs do."""
# The first group keeps the link busy until the second is ready; the last leaves little to decode.
_GROUP_ENDS = (0.3, 0.7)
_LEAST_GROUP = 0.15  # sending a smaller share early does not repay the further programs
_VIEWS = ("broadcast_in_dim", "convert_element_type", "iota", "reshape", "squeeze", "transpose")


class Part(NamedTuple):
    """Some equations of a step, the variables that they are given, and those that they hand on."""

    equations: list[Any]
    inputs: list[Any]
    outputs: list[Any]
    sends: bool


def cut(jaxpr: Any) -> list[Part]:
    """Parts in the order of their launch. The last gives the results; it may be the only one.

    Only the first part and those that send have collectives.
    """
    equations = jaxpr.eqns
    makers = {v: i for i, equation in enumerate(equations) for v in equation.outvars}
    needs: list[int] = []  # for each equation, a bit for itself and for each that it depends on
    for i, equation in enumerate(equations):
        needs.append(_union(needs[makers[v]] for v in _read(equation) if v in makers) | 1 << i)

    def of_kind(test: Any) -> int:
        return _union(1 << i for i, equation in enumerate(equations) if test(equation))

    collectives = of_kind(lambda e: communicates([e]))
    awaited = _union(needs[i] & ~(1 << i) for i in _members(collectives))
    early = collectives & (awaited | of_kind(lambda e: e.primitive.name != "psum"))
    products = of_kind(lambda e: any(map(is_product, nested([e]))))
    sums = sorted(_members(collectives & ~early), key=lambda i: (needs[i] & products).bit_count())
    groups = _groups(sums, [nbytes([v.aval for v in equations[i].outvars]) for i in sums])
    # Prints, callbacks and mutable arrays need the order in which they were written.
    has_effects = any(type(effect).__name__ != "NamedAxisEffect" for effect in jaxpr.effects)
    if len(groups) < 2 or has_effects or early & ~_union(needs[i] for i in _members(groups[0])):
        return [Part(equations, jaxpr.invars, jaxpr.outvars, False)]

    steps: list[tuple[int, bool]] = []
    for group in groups:
        steps += [(_union(needs[i] for i in _members(group)) & ~group, False), (group, True)]
    # Decoders and residuals are branches (see `computed_once`). They run during the last transfer.
    branches = _members(of_kind(lambda e: e.primitive.name == "cond"))
    steps.append((_union(needs[i] for i in branches if not needs[i] & groups[-1]), False))
    steps.append((2 ** len(equations) - 1, False))
    return _parts(jaxpr, makers, steps)


def _groups(sums: list[int], sizes: list[int]) -> list[int]:
    total = sum(sizes)
    if total < WORTH_CUTTING:
        return []
    before = list(itertools.accumulate(sizes, initial=0))
    places = [i for i in range(len(sums)) if before[i] >= _LEAST_GROUP * total]
    cuts = [min(places, key=lambda i: abs(before[i] - x * total), default=0) for x in _GROUP_ENDS]
    return [
        _union(1 << i for i in sums[start:end])
        for start, end in itertools.pairwise(sorted({0, *cuts, len(sums)}))
    ]


def _parts(jaxpr: Any, makers: dict[Any, int], steps: list[tuple[int, bool]]) -> list[Part]:
    """Each step gets the equations that no earlier one has. What nothing reads is dropped."""
    equations, done, owned = jaxpr.eqns, 0, []
    for wanted, _ in steps:
        owned.append(wanted & ~done)
        done |= wanted
    repeated = _cheap_to_repeat(equations, makers)
    parts: list[Part] = []
    asked: dict[Any, None] = {}  # what later parts read, in a fixed order
    for mine, (_, sends) in reversed(list(zip(owned, steps, strict=True))):
        outputs = [v for v in asked if v in makers and mine >> makers[v] & 1]
        outputs = outputs if parts else jaxpr.outvars
        included, pending = set(), _variables(outputs)
        inputs: dict[Any, None] = {}
        while pending:
            maker = makers.get(variable := pending.pop())
            repeats = maker in repeated and not sends
            if maker is None or not (mine >> maker & 1 or (repeats and variable not in asked)):
                inputs[variable] = None
            elif maker not in included:
                included.add(maker)
                pending += _read(equations[maker])
        asked |= inputs
        if outputs:
            own = [equations[i] for i in sorted(included)]
            parts.append(Part(own, [v for v in inputs if v not in jaxpr.constvars], outputs, sends))
    return parts[::-1]


def _cheap_to_repeat(equations: list[Any], makers: dict[Any, int]) -> set[int]:
    """Views, which cost nothing inside their consumer, and what follows from constants alone."""
    constant: set[int] = set()
    for i, equation in enumerate(equations):
        if all(makers.get(v) in constant for v in _read(equation)) and not communicates([equation]):
            constant.add(i)
    return constant | {i for i, e in enumerate(equations) if e.primitive.name in _VIEWS}


def _read(equation: Any) -> list[Any]:
    return _variables(equation.invars)


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, core.Literal)]


def _union(sets: Iterable[int]) -> int:
    return functools.reduce(operator.or_, sets, 0)


def _members(bits: int) -> list[int]:
    return [i for i, bit in enumerate(reversed(f"{bits:b}")) if bit == "1"]
