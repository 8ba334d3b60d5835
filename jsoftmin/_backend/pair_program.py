"""A user's function of two points, traced into a value that `jax.jit` can cache.

`jax.jit` knows a function by its identity, so it would compile every new lambda and miss every
change to a closure. A `Program` is known by what it computes, and what it closes over is data.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, Primitive

from jsoftmin._backend import unrolling
from jsoftmin._backend.jaxprs import CONTROL_FLOW, equations, nested

FUSED_NUMBERS = 16  # A cost with more intermediate numbers than this gets smaller blocks.
_CUSTOM_RULES = ("custom_jvp_call", "custom_vjp_call")


class _Step(NamedTuple):
    """One operation. An operand is a literal, or the number of an earlier value."""

    primitive: Primitive
    params: dict[str, Any]
    operands: tuple[Any, ...]
    results: tuple[int, ...]
    types: tuple[Any, ...]


class _Body(NamedTuple):
    """The steps of the whole function, or of one of its branches or loops."""

    inputs: tuple[int, ...]
    steps: tuple[_Step, ...]
    results: tuple[Any, ...]
    types: tuple[Any, ...]


class Footprint(NamedTuple):
    """How many numbers one evaluation makes from x alone, from y alone, and from both."""

    x: int
    y: int
    pair: int


@dataclasses.dataclass(frozen=True)
class Program:
    """A function of the leaves of x, then those of y. Two are equal if their keys are."""

    key: Hashable = dataclasses.field(repr=False)
    body: _Body = dataclasses.field(compare=False, repr=False)
    constants: tuple[int, ...] = dataclasses.field(compare=False)
    result_type: Any = dataclasses.field(compare=False)
    footprint: Footprint = dataclasses.field(compare=False)

    def __call__(
        self, constants: Any, x: Any, y: Any, on_entry: Callable[[Any], Any] = lambda value: value
    ) -> Any:
        """Evaluates one pair of points, whose leaves have been through `unrolling.split`.

        `on_entry` is applied to each constant, and again where `shard_map` lets it vary.
        """
        values = dict(zip(self.constants, map(on_entry, constants), strict=True))
        return _run(values, on_entry, self.body, *map(unrolling.as_parts, [*x, *y]))[0]


def _run(values: dict[int, Any], on_entry: Any, body: _Body, *arguments: Any) -> list[Any]:
    values = values | dict(zip(body.inputs, arguments, strict=True))

    def read(operands: Sequence[Any]) -> list[Any]:
        return [x.val if isinstance(x, Literal) else values[x] for x in operands]

    for step in body.steps:
        name, params, operands = step.primitive.name, dict(step.params), read(step.operands)
        if "bodies" in params:
            bodies = [functools.partial(_run, values, on_entry, x) for x in params.pop("bodies")]
            results = CONTROL_FLOW[name].run(bodies, [*map(unrolling.whole, operands)], **params)
        else:
            results = unrolling.apply(step.primitive, params, operands, step.types)
        if name == "pvary":
            results = [unrolling.each(on_entry, result) for result in results]
        values.update(zip(step.results, results, strict=True))
    results = map(unrolling.whole, read(body.results))
    return [jnp.asarray(x, kind.dtype) for x, kind in zip(results, body.types, strict=True)]


def trace(name: str, function: Any, x: Any, y: Any) -> tuple[Program, list[Any]]:
    """The program of ``function(x[i], y[j])``, and the values that it closes over now."""
    points = jax.tree.map(_point_type, (x, y))
    # The lambda is new on every call, which keeps JAX from reusing an old trace.
    closed, shape = jax.make_jaxpr(lambda a, b: function(a, b), return_shape=True)(*points)
    if getattr(shape, "shape", None) != ():
        got = jax.tree.map(lambda leaf: leaf.shape, shape)
        raise ValueError(f"{name} must return one scalar for x[i] and y[j], got shape {got}.")

    sources = ["x"] * len(jax.tree.leaves(x)) + ["y"] * len(jax.tree.leaves(y))
    program, constants = record(closed, sources)
    if any(eqn.primitive.name in _CUSTOM_RULES for eqn in equations(closed)):
        rules = _derivative_signature(program, constants, *map(jax.tree.leaves, points))
        program = dataclasses.replace(program, key=(program.key, rules))
    return program, constants


def record(closed: Any, sources: Sequence[str] = ()) -> tuple[Program, list[Any]]:
    """A jaxpr as a program and its constants. The key covers its values, not its custom rules."""
    recorder = _Recorder()
    body = recorder.body(closed, sources)
    numbers, constants = tuple(recorder.constants), list(recorder.constants.values())
    key = _signature([sources, closed.in_avals, numbers, body])
    return Program(key, body, numbers, closed.out_avals[0], Footprint(**recorder.sizes)), constants


def _point_type(leaf: Any) -> Any:
    kind = jax.typeof(leaf)
    sharding = kind.sharding.update(spec=jax.P(*[None] * (leaf.ndim - 1)))
    return kind.update(shape=leaf.shape[1:], sharding=sharding)


class _Recorder:
    """Flattens a jaxpr and the jitted functions in it, and measures its `Footprint`."""

    def __init__(self) -> None:
        self.types: list[Any] = []
        self.sources: dict[int, str] = {}  # "x", "y" or "pair", for each value that has one.
        self.sizes = dict.fromkeys(Footprint._fields, 0)
        self.steps: list[_Step] = []
        self.constants: dict[int, Any] = {}

    def new_value(self, kind: Any, source: str | None = None) -> int:
        if source:
            self.sources[len(self.types)] = source
            self.sizes[source] += _size([kind])
        self.types.append(kind)
        return len(self.types) - 1

    def constant(self, value: Any, kind: Any) -> int:
        self.constants[len(self.types)] = value
        return self.new_value(kind)

    def as_data(self, operand: Any) -> Any:
        """Makes a literal float a constant, so that a new value compiles nothing."""
        if isinstance(operand, Literal) and _is_float(kind := self.type_of(operand)):
            return self.constant(np.asarray(operand.val, kind.dtype), kind)
        return operand

    def type_of(self, operand: Any) -> Any:
        return operand.aval if isinstance(operand, Literal) else self.types[operand]

    def sources_of(self, operands: Sequence[Any]) -> set[str]:
        return {self.sources[x] for x in operands if isinstance(x, int) and x in self.sources}

    def body(self, closed: Any, sources: Sequence[str | None] = ()) -> _Body:
        outer, self.steps = self.steps, []
        inputs = tuple(map(self.new_value, closed.in_avals, sources or itertools.repeat(None)))
        results = tuple(map(self.as_data, self.inline(closed, inputs)))
        steps, self.steps = tuple(self.steps), outer
        return _Body(inputs, steps, results, tuple(closed.out_avals))

    def call(self, function: Callable[..., Any], *operands: Any) -> Any:
        """Records a function with one result."""
        return self.inline(jax.make_jaxpr(function)(*map(self.type_of, operands)), operands)[0]

    def inline(self, closed: Any, arguments: Sequence[Any], taken: int | None = None) -> list[Any]:
        """Records a jaxpr. If it is a branch, `taken` is the value that says whether it counts."""
        jaxpr = closed.jaxpr
        names = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, closed.consts, strict=True):
            names[variable] = self.constant(value, variable.aval)

        def read(atoms: Sequence[Any]) -> list[Any]:
            return [atom if isinstance(atom, Literal) else names[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            names.update(zip(eqn.outvars, self.record(eqn, read(eqn.invars), taken), strict=True))
        return read(jaxpr.outvars)

    def record(self, eqn: Any, operands: list[Any], taken: int | None) -> list[Any]:
        name, params = eqn.primitive.name, eqn.params
        if name == "jit":
            return self.inline(params["jaxpr"], operands, taken)
        if name == "cond" and self.sources_of(operands[:1]):
            shared = [self.type_of(x) for x in operands if not self.sources_of([x])]
            if _size(shared) > FUSED_NUMBERS:
                return self.record_as_select(params["branches"], operands, taken)
        # A branch that is not taken gets a cotangent of 0, which no step may turn into NaN.
        if taken is not None and self.sources_of(operands):
            if name == "dot_general":  # A guard for each pair would rule out a matrix product.
                product = functools.partial(eqn.primitive.bind, **params)
                return [self.call(functools.partial(_with_finite_slopes, product), *operands)]
            if name not in ("gather", "dynamic_slice"):
                operands = [
                    self.call(_guard, taken, x) if isinstance(x, int) else x for x in operands
                ]
        if name != "pow":  # XLA simplifies a known exponent.
            operands = [self.as_data(operand) for operand in operands]
        used = self.sources_of(operands)
        source = "pair" if len(used) > 1 else next(iter(used), None)
        if source:
            self.sizes[source] += _inner_size(eqn)
        if name in CONTROL_FLOW and not params.get("branches_platforms"):
            jaxprs, params = CONTROL_FLOW[name].read(eqn)
            params["bodies"] = tuple(map(self.body, jaxprs))
        types = tuple(variable.aval for variable in eqn.outvars)
        results = [self.new_value(kind, source) for kind in types]
        self.steps.append(_Step(eqn.primitive, params, tuple(operands), tuple(results), types))
        return results

    def record_as_select(self, branches: Any, operands: list[Any], taken: int | None) -> list[Any]:
        """Runs every branch. So would vmap, but it would copy shared operands for each pair."""
        index, cases = operands[0], []
        for i, branch in enumerate(branches):
            chosen = self.call(functools.partial(jnp.equal, i), index)
            chosen = chosen if taken is None else self.call(jnp.logical_and, chosen, taken)
            cases.append(self.inline(branch, operands[1:], chosen))
        return [self.call(lax.select_n, index, *values) for values in zip(*cases, strict=True)]


def _is_float(kind: Any) -> bool:
    return jnp.issubdtype(kind.dtype, jnp.inexact)


def _guard(taken: Any, x: Any) -> Any:
    return jnp.where(taken, x, lax.stop_gradient(x)) if _is_float(x) else x


def _with_finite_slopes(product: Callable[..., Any], *factors: Any) -> Any:
    value = lax.stop_gradient(product(*factors))
    of_finite = product(*(jnp.where(jnp.isfinite(x), x, 0) for x in factors))
    return jnp.where(jnp.isfinite(value), of_finite, value)


def _size(types: Sequence[Any]) -> int:
    sizes = (math.prod(getattr(kind, "shape", ())) for kind in types)
    return sum(n if isinstance(n, int) else 1 for n in sizes)


def _inner_size(eqn: Any) -> int:
    """The numbers made inside an equation. A `cond` under vmap also copies its operands."""
    copied = eqn.invars if eqn.primitive.name == "cond" else []
    inner = [step for jaxpr in nested(eqn) for step in jaxpr.eqns]
    made = sum(_size([x.aval for x in step.outvars]) + _inner_size(step) for step in inner)
    return _size([x.aval for x in copied]) + eqn.params.get("length", 1) * made


@dataclasses.dataclass(frozen=True)
class _Identity:
    """Compares by address, and keeps the object alive so that the address stays its own."""

    address: int
    value: Any = dataclasses.field(compare=False)


def _signature(value: Any) -> Hashable:
    """A key that is equal only for values that compute the same."""
    if hasattr(value, "eqns"):
        jaxpr = getattr(value, "jaxpr", value)
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        variables = inputs + [variable for eqn in jaxpr.eqns for variable in eqn.outvars]
        numbers = {variable: i for i, variable in enumerate(variables)}

        def read(atoms: Sequence[Any]) -> tuple[Any, ...]:
            return tuple(atom if isinstance(atom, Literal) else numbers[atom] for atom in atoms)

        steps = [_Step(eqn.primitive, eqn.params, read(eqn.invars), (), ()) for eqn in jaxpr.eqns]
        types = [variable.aval for variable in variables]
        return _signature([getattr(value, "consts", ()), types, steps, read(jaxpr.outvars)])
    if isinstance(value, _Step):
        params = value.params
        if value.primitive.name in _CUSTOM_RULES:  # Every trace wraps the rule itself anew.
            params = {"call_jaxpr": params["call_jaxpr"]}
        return _signature([value.primitive, sorted(params.items()), value.operands, value.types])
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
