"""Runs a straight-line kernel in as few reads of its rows as its sums allow.

Left to itself, XLA's GPU compiler stores the arrays that two sums share and reads them again, or
fuses everything, depending on the shape and the version. So the kernel is traced and run again in
an order that leaves no choice. A value is *wide* if it has an entry for each candidate.
"""

import collections
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Literal

from jsoftmin._backend.barriers import as_unknown
from jsoftmin._backend.jaxprs import nested
from jsoftmin._backend.tiling import shape_of

T = TypeVar("T")

_CALLS = {"jit", "custom_jvp_call", "remat2", "checkpoint"}
_REDUCTIONS = {
    "reduce_sum": (lax.add, 0.0),
    "reduce_min": (lax.min, jnp.inf),
    "reduce_max": (lax.max, -jnp.inf),
}


class _Step(NamedTuple):
    """An equation, on values that are numbered. It comes after `depth` reductions in a row."""

    eqn: Any
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    depth: int


class _Program:
    """A trace with its calls inlined and its repeats removed, and the values computed so far."""

    def __init__(self, shape: tuple[int, ...], axis: int) -> None:
        self.rank, self.axis, self.length = len(shape), axis % len(shape), shape[axis]
        self.types: list[Any] = []
        self.depths: list[int] = []
        self.values: dict[int, Any] = {}
        self.steps: dict[Any, _Step] = {}
        self.literals: dict[Any, int] = {}

    def given(self, value: Any) -> int:
        """Numbers a value that is known from the start."""
        number = self._number(jax.typeof(value), 0)
        self.values[number] = value
        return number

    def record(self, closed: Any, operands: Iterable[int]) -> list[int]:
        """Appends a jaxpr's equations, and returns the numbers of its results."""
        jaxpr = getattr(closed, "jaxpr", closed)  # That of a checkpoint has no constants.
        constants = map(self.given, getattr(closed, "consts", ()))
        names = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *operands], strict=True))

        def read(x: Any) -> int:
            if not isinstance(x, Literal):
                return names[x]
            if (key := (x.aval, np.asarray(x.val).tobytes())) not in self.literals:
                self.literals[key] = self.given(x.val)
            return self.literals[key]

        for eqn in jaxpr.eqns:
            inputs = tuple(map(read, eqn.invars))
            is_call = eqn.primitive.name in _CALLS
            outputs = self.record(nested(eqn)[0], inputs) if is_call else self._step(eqn, inputs)
            names.update(zip(eqn.outvars, outputs, strict=True))
        return list(map(read, jaxpr.outvars))

    def is_wide(self, number: int) -> bool:
        """Whether a value has an entry for each candidate."""
        shape = self.types[number].shape
        return len(shape) == self.rank and shape[self.axis] == self.length

    def needed(self, wanted: Iterable[int], is_given: Callable[[int], bool]) -> list[_Step]:
        """The steps, in order, that lead from the given values to the wanted ones."""
        missing, found = set(wanted), []
        for step in reversed(self.steps.values()):
            if any(x in missing and not is_given(x) for x in step.outputs):
                missing.update(step.inputs)
                found.append(step)
        return found[::-1]

    def compute(self, wanted: list[int]) -> list[Any]:
        """The wanted values, by their own equations."""
        _run(self.needed(wanted, self.values.__contains__), self.values)
        return [self.values[x] for x in wanted]

    def _step(self, eqn: Any, inputs: tuple[int, ...]) -> tuple[int, ...]:
        key = eqn.primitive, inputs, tuple(eqn.params.items())
        if key not in self.steps:
            depth = max((self.depths[x] for x in inputs), default=0)
            after = depth + (eqn.primitive.name in (*_REDUCTIONS, "reduce"))
            outputs = tuple(self._number(x.aval, after) for x in eqn.outvars)
            self.steps[key] = _Step(eqn, inputs, outputs, depth)
        return self.steps[key].outputs

    def _number(self, kind: Any, depth: int) -> int:
        self.types.append(kind)
        self.depths.append(depth)
        return len(self.types) - 1


def _trace(kernel: Callable[..., Any], rows: Any, axis: int) -> tuple[_Program, list[int], Any]:
    closed, shapes = jax.make_jaxpr(kernel, return_shape=True)(*rows)
    program = _Program(shape_of(rows), axis)
    return program, program.record(closed, map(program.given, jax.tree.leaves(rows))), shapes


def count_wide_steps(kernel: Callable[..., Any], rows: Any, axis: int) -> int:
    """How many operations a kernel takes for each candidate."""
    program, results, _ = _trace(kernel, rows, axis)
    steps = program.needed(results, program.values.__contains__)
    return sum(program.is_wide(step.outputs[0]) for step in steps)


def in_passes(kernel: Callable[..., T], rows: Any, axis: int, by_columns: bool) -> T:
    """``kernel(*rows)``, with one pass for all the reductions that do not wait for each other.

    With `by_columns`, each column is a value of its own. All is then elementwise, and fuses.
    """
    program, results, shapes = _trace(kernel, rows, axis)
    passes = collections.defaultdict(list)
    for step in program.needed(results, program.values.__contains__):
        if step.eqn.primitive.name in _REDUCTIONS and program.is_wide(step.inputs[0]):
            passes[step.depth, program.types[step.inputs[0]].shape].append(step)
    for key in sorted(passes, key=lambda key: key[0]):
        _reduce_together(program, passes[key], by_columns)
    return jax.tree.unflatten(jax.tree.structure(shapes), program.compute(results))


def _reduce_together(program: _Program, reductions: list[_Step], by_columns: bool) -> None:
    """Computes the terms of these reductions afresh from the rows, and reduces them."""
    axis, terms = program.axis, [step.inputs[0] for step in reductions]
    steps = program.needed(terms, lambda x: x in program.values or not program.is_wide(x))
    made = {x for step in steps for x in step.outputs}
    sources = sorted({*terms, *(x for step in steps for x in step.inputs)} - made)
    values = dict(zip(sources, program.compute(sources), strict=True))
    wide = list(filter(program.is_wide, sources))
    operations, starts = zip(*(_REDUCTIONS[x.eqn.primitive.name] for x in reductions), strict=True)

    def combine(a: Any, b: Any) -> list[Array]:
        return [operation(x, y) for operation, x, y in zip(operations, a, b, strict=True)]

    if by_columns:

        @jax.jit
        def of_column(column: dict[int, Array]) -> list[Array]:
            found = _run(steps, values | column, axis)
            return [found[x] for x in terms]

        columns = (
            of_column({x: lax.index_in_dim(values[x], i, axis) for x in wide})
            for i in range(program.length)
        )
        totals = [x.squeeze(axis) for x in functools.reduce(jax.jit(combine), columns)]
    else:
        # Made from copies of the row values, a TPU's terms share nothing with another pass.
        earlier = {x: values[x] for x in sources if program.depths[x]}
        values |= lax.platform_dependent(earlier, tpu=as_unknown, default=lambda x: x)
        found = [
            _run(program.needed([x], values.__contains__), values | _disguised(values, wide, x))[x]
            for x in terms
        ]
        initial = [jnp.asarray(start, x.dtype) for start, x in zip(starts, found, strict=True)]
        totals = lax.reduce(found, initial, combine, (axis,))
    program.values.update(zip((step.outputs[0] for step in reductions), totals, strict=True))


def _disguised(values: dict[int, Array], chosen: list[int], key: int) -> dict[int, Array]:
    """The chosen floats, by a detour that XLA cannot see through and LLVM can.

    XLA charges an exp that two sums share to each of them, and so would rather store it. With a
    detour for each sum it sees nothing shared and fuses all, and LLVM then takes the exp once.
    """

    def detour(x: Array) -> Array:
        bits = lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")
        return lax.bitcast_convert_type(bits ^ key ^ key, x.dtype)

    return {
        x: lax.platform_dependent(values[x], tpu=lambda x: x, default=detour)
        for x in chosen
        if jnp.issubdtype(values[x].dtype, jnp.floating)
    }


def _run(steps: list[_Step], values: dict[int, Any], column_of: int | None = None) -> Any:
    """Adds the results of these steps to `values`, for whole rows or for one column of an axis."""
    for eqn, inputs, outputs, _ in steps:
        params = eqn.primitive.get_bind_params(eqn.params)
        if column_of is not None and "shape" in params:
            shape = params["shape"]
            params = params | {"shape": (*shape[:column_of], 1, *shape[column_of + 1 :])}
        found = eqn.primitive.bind(*(values[x] for x in inputs), **params)
        values.update(
            zip(outputs, found if eqn.primitive.multiple_results else [found], strict=True)
        )
    return values
