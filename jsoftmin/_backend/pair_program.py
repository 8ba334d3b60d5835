"""A user's function of two points, traced into a value that `jax.jit` can cache.

`jax.jit` knows a function by its identity, so it would compile every new lambda and miss every
change to a closure. A `Program` is known by what it computes, and what it closes over is data.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal, Primitive

from jsoftmin._backend import unrolling

_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")


class _Step(NamedTuple):
    """One operation. An operand is a literal, or the number of an earlier value."""

    primitive: Primitive
    params: dict[str, Any]
    operands: tuple[Any, ...]
    results: tuple[int, ...]
    types: tuple[Any, ...]


class Footprint(NamedTuple):
    """How many numbers one evaluation makes from x alone, from y alone, and from both."""

    x: int
    y: int
    pair: int


@dataclasses.dataclass(frozen=True)
class Program:
    """A straight-line program. Its first values are the leaves of x, then those of y."""

    key: Hashable = dataclasses.field(repr=False)
    steps: tuple[_Step, ...] = dataclasses.field(compare=False, repr=False)
    constants: tuple[int, ...] = dataclasses.field(compare=False)
    result: Any = dataclasses.field(compare=False)
    result_type: Any = dataclasses.field(compare=False)
    footprint: Footprint = dataclasses.field(compare=False)

    def __call__(
        self,
        constants: Sequence[Any],
        x: Sequence[Any],
        y: Sequence[Any],
        on_entry: Callable[[Any], Any] = lambda value: value,
    ) -> Any:
        """Evaluates one pair of points, whose leaves have been through `unrolling.split`.

        `on_entry` is applied to each constant, and again where `shard_map` lets it vary.
        """
        values = dict(enumerate(map(unrolling.as_parts, [*x, *y])))
        values.update(zip(self.constants, map(on_entry, constants), strict=True))

        def read(operand: Any) -> Any:
            return operand.val if isinstance(operand, Literal) else values[operand]

        for step in self.steps:
            operands = [read(operand) for operand in step.operands]
            results = unrolling.apply(step.primitive, step.params, operands, step.types)
            if step.primitive.name == "pvary":
                results = [unrolling.each(on_entry, result) for result in results]
            values.update(zip(step.results, results, strict=True))
        return jnp.asarray(unrolling.whole(read(self.result)), self.result_type.dtype)


def trace(name: str, function: Any, x: Any, y: Any) -> tuple[Program, list[Any]]:
    """The program of ``function(x[i], y[j])``, and the values that it closes over now."""
    points = jax.tree.map(_point_type, (x, y))
    # The lambda is new on every call, which keeps JAX from reusing an old trace.
    closed, shape = jax.make_jaxpr(lambda a, b: function(a, b), return_shape=True)(*points)
    if getattr(shape, "shape", None) != ():
        got = jax.tree.map(lambda leaf: leaf.shape, shape)
        raise ValueError(f"{name} must return one scalar for x[i] and y[j], got shape {got}.")

    types = [variable.aval for variable in closed.jaxpr.invars]
    recorder = _Recorder(len(types))
    (result,) = recorder.inline(closed, range(len(types)))
    steps, num_x = tuple(recorder.steps), len(jax.tree.leaves(x))
    inputs = num_x, tuple(types), tuple(recorder.constants)
    key = inputs, _signature([*map(_step_signature, steps), result])
    footprint = _footprint(steps, types[:num_x], types[num_x:])
    program = Program(key, steps, tuple(recorder.constants), result, closed.out_avals[0], footprint)
    constants = list(recorder.constants.values())
    if any(eqn.primitive.name in _CUSTOM_RULES for eqn, _ in _equations(closed)):
        rules = _derivative_signature(program, constants, *map(jax.tree.leaves, points))
        program = dataclasses.replace(program, key=(key, rules))
    return program, constants


def _point_type(leaf: Any) -> Any:
    kind = jax.typeof(leaf)
    sharding = kind.sharding.update(spec=jax.P(*[None] * (leaf.ndim - 1)))
    return kind.update(shape=leaf.shape[1:], sharding=sharding)


class _Recorder:
    """Flattens a jaxpr and the jitted functions in it."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.steps: list[_Step] = []
        self.constants: dict[int, Any] = {}

    def new_value(self) -> int:
        self.size += 1
        return self.size - 1

    def constant(self, value: Any) -> int:
        number = self.new_value()
        self.constants[number] = value
        return number

    def inline(self, closed: Any, arguments: Sequence[Any]) -> list[Any]:
        jaxpr = closed.jaxpr
        names = dict(zip(jaxpr.invars, arguments, strict=True))
        names.update(zip(jaxpr.constvars, map(self.constant, closed.consts), strict=True))

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom if isinstance(atom, Literal) else names[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            operands = read(eqn.invars)
            if eqn.primitive.name == "jit":
                results = self.inline(eqn.params["jaxpr"], operands)
            else:
                if eqn.primitive.name != "pow":  # XLA simplifies a known exponent.
                    operands = [self.as_data(operand) for operand in operands]
                results = [self.new_value() for _ in eqn.outvars]
                types = tuple(variable.aval for variable in eqn.outvars)
                self.steps.append(
                    _Step(eqn.primitive, eqn.params, tuple(operands), tuple(results), types)
                )
            names.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def as_data(self, operand: Any) -> Any:
        """Makes a literal float a constant, so that a new value compiles nothing."""
        kind: Any = operand.aval if isinstance(operand, Literal) else None
        if kind is not None and jnp.issubdtype(kind.dtype, jnp.floating):
            return self.constant(np.asarray(operand.val, kind.dtype))
        return operand


def _equations(jaxpr: Any, repeats: int = 1) -> Iterator[tuple[Any, int]]:
    """Every equation at any depth, and how often a scan repeats it."""
    for eqn in jaxpr.eqns:
        yield eqn, repeats
        yield from _nested_equations(eqn.params, repeats)


def _nested_equations(params: dict[str, Any], repeats: int = 1) -> Iterator[tuple[Any, int]]:
    for value in params.values():
        for inner in value if isinstance(value, tuple) else (value,):
            if hasattr(inner, "eqns"):
                yield from _equations(inner, repeats * params.get("length", 1))


def _footprint(steps: Sequence[_Step], x: Sequence[Any], y: Sequence[Any]) -> Footprint:
    def size(types: Sequence[Any]) -> int:
        sizes = (math.prod(getattr(kind, "shape", ())) for kind in types)
        return sum(n if isinstance(n, int) else 1 for n in sizes)

    sources = dict(enumerate(["x"] * len(x) + ["y"] * len(y)))
    sizes = {"x": size(x), "y": size(y), "pair": 0}
    for step in steps:
        used = {sources[i] for i in step.operands if isinstance(i, int) and i in sources}
        if used:
            source = used.pop() if len(used) == 1 else "pair"
            sources.update(dict.fromkeys(step.results, source))
            sizes[source] += size(step.types)
            for eqn, repeats in _nested_equations(step.params):
                sizes[source] += repeats * size([variable.aval for variable in eqn.outvars])
    return Footprint(**sizes)


@dataclasses.dataclass(frozen=True)
class _Identity:
    """Compares by address, and keeps the object alive so that the address stays its own."""

    address: int
    value: Any = dataclasses.field(compare=False)


def _step_signature(step: _Step) -> Any:
    params = step.params
    if step.primitive.name in _CUSTOM_RULES:  # The rule itself is wrapped anew by every trace.
        params = {"call_jaxpr": params["call_jaxpr"]}
    return step.primitive, sorted(params.items()), step.operands, step.types


def _signature(value: Any) -> Hashable:
    """A key that is equal only for values that compute the same."""
    if hasattr(value, "eqns"):
        jaxpr = getattr(value, "jaxpr", value)
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        variables = inputs + [variable for eqn in jaxpr.eqns for variable in eqn.outvars]
        numbers = {variable: i for i, variable in enumerate(variables)}

        def read(atoms: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(atom if isinstance(atom, Literal) else numbers[atom] for atom in atoms)

        steps = [
            _step_signature(_Step(eqn.primitive, eqn.params, read(eqn.invars), (), ()))
            for eqn in jaxpr.eqns
        ]
        types = [variable.aval for variable in variables]
        return _signature([getattr(value, "consts", ()), types, steps, read(jaxpr.outvars)])
    if isinstance(value, Literal):
        return value.aval, _signature(np.asarray(value.val))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, tuple | list):
        return tuple(map(_signature, value))
    try:
        hash(value)
    except TypeError:
        return _Identity(id(value), value)
    return _Identity(id(value), value) if isinstance(value, jax.core.Tracer) else value


def _derivative_signature(program: Program, constants: Any, x: Any, y: Any) -> Hashable:
    """A custom rule may close over values that the function itself never reads."""

    def pull_back(*arguments: Any) -> Any:
        value, backward = jax.vjp(program, *arguments)
        return backward(value)

    if not jnp.issubdtype(program.result_type.dtype, jnp.floating):
        return None
    try:
        return _signature(jax.make_jaxpr(pull_back)(constants, x, y))
    except Exception:  # With no reverse derivative to compare, no earlier program is trusted.
        return object()
