"""Reads what is nested in JAX's traces, and rebuilds their branches and loops."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
from jax import lax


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
