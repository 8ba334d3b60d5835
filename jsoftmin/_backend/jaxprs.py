"""Reads JAX's traces: what is nested in them, and which constants lost digits on the way in."""

import gc
import itertools
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend.core import Literal

from jsoftmin._base.checks import refuse_narrowing

_MOST_OBJECTS = 2000  # The search of a closure must stay cheap beside tracing it.


class Control(NamedTuple):
    """`read` takes an equation to its jaxprs and settings. `run` has functions in their place."""

    read: Callable[[Any], tuple[Any, dict[str, Any]]]
    run: Callable[..., Any]


def _read_scan(eqn: Any) -> tuple[Any, dict[str, Any]]:
    def unstacked(outer: Any, inner: Any) -> int:
        return sum(x.aval.ndim == kind.ndim for x, kind in zip(outer, inner, strict=True))

    body = eqn.params["jaxpr"]
    carried = unstacked(eqn.outvars, body.out_avals)
    fixed = unstacked(eqn.invars, body.in_avals) - carried
    settings = {name: eqn.params[name] for name in ("length", "reverse", "unroll")}
    return [body], {"fixed": fixed, "carried": carried, **settings}


def _run_scan(bodies: Any, operands: list[Any], fixed: int, carried: int, **settings: Any) -> Any:
    def step(carry: list[Any], x: list[Any]) -> tuple[Any, Any]:
        results = bodies[0](*operands[:fixed], *carry, *x)
        return results[:carried], results[carried:]

    rest = operands[fixed:]
    return jax.tree.leaves(lax.scan(step, rest[:carried], rest[carried:], **settings))


def _read_while(eqn: Any) -> tuple[Any, dict[str, Any]]:
    counts = {"first": eqn.params["cond_nconsts"], "second": eqn.params["body_nconsts"]}
    return [eqn.params["cond_jaxpr"], eqn.params["body_jaxpr"]], counts


def _run_while(bodies: Any, operands: list[Any], first: int, second: int) -> Any:
    return lax.while_loop(
        lambda carry: bodies[0](*operands[:first], *carry)[0],
        lambda carry: bodies[1](*operands[first : first + second], *carry),
        operands[first + second :],
    )


CONTROL_FLOW = {
    "cond": Control(
        lambda eqn: (eqn.params["branches"], {}),
        lambda bodies, operands: lax.switch(operands[0], bodies, *operands[1:]),
    ),
    "scan": Control(_read_scan, _run_scan),
    "while": Control(_read_while, _run_while),
}


def nested(eqn: Any) -> list[Any]:
    """The jaxprs among an equation's parameters."""
    values = [x if isinstance(x, tuple) else (x,) for x in eqn.params.values()]
    return [x for group in values for x in group if hasattr(x, "eqns")]


def equations(jaxpr: Any) -> Iterator[Any]:
    """Every equation, at any depth."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in nested(eqn):
            yield from equations(inner)


def refuse_narrowed_constants(name: str, function: Any, closed: Any) -> None:
    """Refuses a NumPy value that the function can reach, if its trace holds it spoiled.

    JAX narrows a constant before the trace sees it, so the original has to be looked for.
    """
    constants = list(_host_constants(closed))
    most = 2**16 * max((x.size for x in constants), default=0)  # Spares a data set a pass.
    for array in (x for x in _reachable_arrays(function) if x.size <= most):
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        try:
            refuse_narrowing(f"A value that {name} closes over", array, dtype)
        except ValueError:
            with np.errstate(all="ignore"):
                spoiled = array.astype(dtype)[abs(array.astype(dtype) - array) > 1e-3]
            if any(np.isin(spoiled, value).any() for value in constants):
                raise


def _reachable_arrays(function: Any) -> Iterator[np.ndarray]:
    """Searches closures, globals, containers and attributes, nearest first."""
    queue, seen = [function], set()
    for value in itertools.islice(queue, _MOST_OBJECTS):
        if id(value) in seen or isinstance(value, type | ModuleType | jax.Array):
            continue
        seen.add(id(value))
        if isinstance(value, np.ndarray | np.integer):
            yield np.asarray(value)
        elif isinstance(value, FunctionType):
            queue += [*(value.__closure__ or ()), value.__defaults__, value.__kwdefaults__]
            queue += map(value.__globals__.get, _global_names(value.__code__))
        else:
            queue += gc.get_referents(value)


def _global_names(code: CodeType) -> list[str]:
    inner = [_global_names(x) for x in code.co_consts if isinstance(x, CodeType)]
    return [*code.co_names, *itertools.chain(*inner)]


def _host_constants(jaxpr: Any) -> Iterator[np.ndarray]:
    yield from (np.asarray(x) for x in getattr(jaxpr, "consts", ()) if not isinstance(x, jax.Array))
    for eqn in jaxpr.eqns:
        yield from (np.asarray(atom.val) for atom in eqn.invars if isinstance(atom, Literal))
        for inner in nested(eqn):
            yield from _host_constants(inner)
