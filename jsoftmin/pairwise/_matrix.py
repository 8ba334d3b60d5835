"""A cost matrix that exists only a block of rows at a time, each against all the candidates."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsoftmin._backend.barriers import computed_once
from jsoftmin._backend.blocks import (
    for_each_row,
    in_blocks,
    is_worth_guarding,
    on_shards,
    only_at,
    with_block_size,
)
from jsoftmin._backend.mesh import varying_along, varying_axes, varying_in
from jsoftmin._backend.pair_program import FUSED_NUMBERS, Program, trace
from jsoftmin._backend.unrolling import split
from jsoftmin._base import checks
from jsoftmin._base.arrays import with_rank
from jsoftmin._base.autodiff import evaluated_by
from jsoftmin._base.checks import Values
from jsoftmin._softmin.arguments import Arguments
from jsoftmin._softmin.candidates import Candidates
from jsoftmin._softmin.prior import Prior, check_prior, has_weight, one_prior

T = TypeVar("T")
PairFunction: TypeAlias = Callable[[Any, Any], Any]

# The value from one pass over the matrix, and its derivatives from another.
in_two_passes = functools.partial(evaluated_by, recompute=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Function:
    """A function of a pair of points, with the values that it closes over."""

    program: Program = dataclasses.field(metadata={"static": True})
    constants: list[Array]

    def table(self, x: Any, y: Any, y_axis: int | None = None, **options: Any) -> Array:
        """Its value at every pair. With ``y_axis=0`` each row has candidates of its own."""

        def pair(a: Any, b: Any) -> Array:
            return self.program(self.constants, a, b, **options)

        return jax.vmap(jax.vmap(pair, (None, 0)), (0, y_axis))(x, y)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Matrix:
    """The checked arguments that every function of a lazy matrix takes.

    If it has `values`, a row for each candidate, a kernel takes them last and returns such a row.
    """

    x: list[Array]
    y: list[Array]
    cost: _Function
    weights: Prior | None
    where: Array | None
    where_fn: _Function | None
    maximize: bool = dataclasses.field(metadata={"static": True})
    values: Array | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of instances and of candidates."""
        return self.x[0].shape[0], self.y[0].shape[0]

    @property
    def dtype(self) -> np.dtype:
        """The type of the costs. Integers take JAX's default float type."""
        dtype = self.cost.program.result_type.dtype
        floating = jnp.issubdtype(dtype, jnp.floating)
        return dtype if floating else jax.dtypes.canonicalize_dtype(float)

    @property
    def outline(self) -> Arguments:
        """The arguments of the dense functions, with only the shape and type of the costs."""
        costs: Any = jax.ShapeDtypeStruct(self.shape, self.dtype)
        return Arguments(costs, self.weights, self.where, 1, self.maximize)

    @property
    def _masks_columns(self) -> bool:
        return self.where is not None and with_rank(self.where, 2).shape[0] == 1

    def map(self, kernel: Callable[..., T], *per_instance: Any) -> T:
        """``kernel(candidates, *per_instance)`` for every row, without derivatives."""
        matrix, per_instance = lax.stop_gradient((self, per_instance))
        return matrix._map(kernel, per_instance, differentiable=False)

    def map_with_derivatives(
        self, kernel: Callable[..., Array], *per_instance: Any, only: Any = None
    ) -> Array:
        """`map`, differentiably. `only` is a mask of the rows to run, and a bound on its count."""
        return self._map(kernel, per_instance, differentiable=True, only=only)

    def row(self, index: int) -> Candidates:
        """One instance."""
        x = [leaf[index][None] for leaf in self.x]
        weights, where = jax.tree.map(
            lambda a: a[index][None] if a.ndim == 2 and len(a) > 1 else a,
            (self.weights, self.where),
        )
        x, y = [*map(split, x)], [*map(split, self.y)]
        return self._block(x, y, weights, where, self.cost, self.where_fn, False)

    def _map(
        self,
        kernel: Callable[..., Any],
        per_instance: Any,
        differentiable: bool,
        only: tuple[Array, int] | None = None,
    ) -> Any:
        chosen, most = only or (None, 0)

        def on_block(rows: Any, shared: Any) -> Any:
            x, weights, where, per_instance = rows
            y, cost, where_fn, values = shared
            block = self._block(x, y, weights, where, cost, where_fn, differentiable)
            if values is not None:
                return kernel(block, *per_instance, values)
            return jax.tree.map(lambda x: x.reshape(x.shape[0]), kernel(block, *per_instance))

        def on_shard(size: int, all_rows: Any, shared: Any) -> Any:
            (rows, chosen), (y, *functions) = all_rows, shared
            if differentiable and self._masks_columns:  # Masked points may hold anything.
                shared = _fill_with_first(y, rows[2][0]), *functions
            run = functools.partial(in_blocks, on_block, size=size)
            return run(rows, shared) if chosen is None else only_at(run, rows, shared, chosen, most)

        weights, where = jax.tree.map(lambda a: with_rank(a, 2), (self.weights, self.where))
        x, y = [*map(split, self.x)], [*map(split, self.y)]
        rows = (x, weights, where, per_instance), chosen
        shared = y, self.cost, self.where_fn, self.values

        def run(size: int) -> Any:
            return on_shards(functools.partial(on_shard, size), rows, shared)

        footprints = [f.program.footprint for f in (self.cost, self.where_fn) if f is not None]
        shape = most or self.shape[0], self.shape[1]
        return with_block_size(run, (rows, shared), shape, footprints, differentiable)

    def _block(
        self,
        x: Any,
        y: Any,
        weights: Prior | None,
        where: Array | None,
        cost: _Function,
        where_fn: _Function | None,
        differentiable: bool,
    ) -> Candidates:
        if where_fn is not None:
            where = lax.stop_gradient(where_fn).table(*lax.stop_gradient((x, y)))
        costs = computed_once(lambda: _Function.table(*lax.stop_gradient((cost, x, y))))
        if differentiable and self.shape[0] != 0 and jnp.issubdtype(costs.dtype, jnp.floating):
            costs = self._with_derivatives(costs, (cost, x, y), lax.stop_gradient(weights), where)
        return Arguments(costs.astype(self.dtype), weights, where, 1, self.maximize).candidates()

    def _with_derivatives(
        self, costs: Array, inputs: Any, weights: Prior | None, where: Array | None
    ) -> Array:
        """Gives a block's costs their derivatives, but none from a pair that cannot be chosen.

        The core gives such a pair a cotangent of 0, which cost_fn may multiply by inf or NaN.
        """
        never, count = -jnp.inf if self.maximize else jnp.inf, costs.shape[0]

        def plain(inputs: Any, *_: Any) -> Array:
            cost, x, y = inputs
            footprint = cost.program.footprint
            if footprint.y > max(footprint.pair, FUSED_NUMBERS):  # The rows share work on y.
                return cost.table(x, y)
            return cost.table(x, jax.tree.map(lambda a: for_each_row(a, count), y), 0)

        def guarded(inputs: Any, weights: Prior | None, where: Array | None) -> Array:
            # Computing the costs again is cheaper than copying them into the branch.
            costs = _Function.table(*lax.stop_gradient(inputs))
            live = costs != never
            if weights is not None:
                live &= has_weight(weights) | jnp.isfinite(costs)
            cost, x, y = inputs
            return _live_costs(cost, x, y, live if where is None else live & where)

        def formula(_: Array, needs_guard: Array, *arguments: Any) -> Array:
            # Without the checkpoints, a branch would store all its intermediate arrays.
            branches = [jax.checkpoint(f, prevent_cse=False) for f in (plain, guarded)]
            return lax.switch(needs_guard.astype(jnp.int32), branches, *arguments)

        has_dead_pair = ~jnp.isfinite(jnp.sum(costs, 1, checks.working_dtype(costs.dtype)))
        if where is not None:
            has_dead_pair |= ~(jnp.any if self._masks_columns else jnp.all)(where, 1)
        needs_guard = is_worth_guarding(has_dead_pair, self.cost.program.footprint)
        return in_two_passes(lambda x, *_: x, formula, costs, needs_guard, inputs, weights, where)


def check_matrix(
    cost_fn: PairFunction,
    x: Any,
    y: Any,
    weights: Values | None,
    log_weights: Values | None,
    where: Values | PairFunction | None,
    maximize: bool,
    normalize: bool,
) -> Matrix:
    """Checks the arguments that every function of a lazy matrix takes."""
    if not callable(cost_fn):
        raise TypeError(f"cost_fn must be a function of x[i] and y[j], got {type(cost_fn)}.")
    prior = one_prior(weights, log_weights)
    given = zip(jax.tree.leaves(x), jax.tree.leaves(y), strict=False)
    x, y = _check_points("x", x), _check_points("y", y)
    for a, b in given:  # A single point has gaps only to those of the other set.
        are_numbers = type(a) is type(b) is np.ndarray and {a.dtype.kind, b.dtype.kind} <= {*"iuf"}
        if are_numbers and a.shape[1:] == b.shape[1:]:
            both = np.concatenate([a, b])
            checks.refuse_narrowing("x with y", both, jax.dtypes.canonicalize_dtype(both.dtype))
    where_fn, where = (where, None) if callable(where) else (None, where)
    matrix = _traced(cost_fn, where_fn, x, y, bool(maximize), varying_in((x, y, prior, where)))
    if matrix.shape[1] == 0:
        raise ValueError("y has no candidates. Give at least one; it may be masked with `where`.")
    mask = checks.check_mask(where, matrix.shape, "the cost matrix")
    prior = check_prior(prior, matrix.outline.costs, 1, mask, normalize)
    return dataclasses.replace(matrix, weights=prior, where=mask)


def _traced(
    cost_fn: PairFunction,
    where_fn: PairFunction | None,
    x: Any,
    y: Any,
    maximize: bool,
    axes: frozenset[Any],
) -> Matrix:
    """Inside `shard_map` a program fits only the types it was traced for, so all vary alike."""
    x, y = varying_along(axes, (x, y))
    cost = _Function(*trace("cost_fn", cost_fn, x, y))
    mask = None if where_fn is None else _Function(*trace("where", where_fn, x, y))
    types = [f.program.result_type for f in (cost, mask) if f is not None]
    if jnp.issubdtype(types[0].dtype, jnp.complexfloating):
        raise TypeError(f"cost_fn must return a real number, got {types[0].dtype}.")
    if mask is not None and types[1].dtype != bool:
        raise TypeError(f"where must return a Boolean, got {types[1].dtype}. Compare the result.")
    found = axes.union(*(kind.manual_axis_type.varying for kind in types))
    if found != axes:
        return _traced(cost_fn, where_fn, x, y, maximize, found)
    return Matrix(jax.tree.leaves(x), jax.tree.leaves(y), cost, None, None, mask, maximize)


def _check_points(name: str, points: Any) -> Any:
    leaves = jax.tree.leaves(points)
    shapes: list[Any] = [getattr(leaf, "shape", ()) for leaf in leaves]
    if not shapes or not all(shapes) or any(shape[0] != shapes[0][0] for shape in shapes):
        raise ValueError(
            f"{name} must be an array, or a pytree of arrays, with one leading axis over the "
            f"points, got leaves of shapes {shapes[:8]}. Convert a list of numbers to an array, "
            "and let cost_fn close over whatever all the points share."
        )

    def convert(leaf: Any) -> Array:
        if isinstance(leaf, jax.Array):
            return leaf
        leaf = np.asanyarray(leaf)
        is_float = isinstance(leaf, np.ma.MaskedArray) or leaf.dtype.kind in "fO"
        array = checks.as_floats(name, leaf) if is_float else jnp.asarray(leaf)
        checks.refuse_narrowing(name, leaf, array.dtype)
        return array

    return jax.tree.map(convert, points)


def _select(keep: Array, leaf: Array, other: Array) -> Array:
    """`leaf` where `keep`, which lines up with its leading axes, is true."""
    keep = keep.reshape(keep.shape + (1,) * (leaf.ndim - keep.ndim))
    return jnp.where(keep, leaf, lax.stop_gradient(other))


def _fill_with_first(points: Any, keep: Array) -> Any:
    """Replaces the points that are not kept with the first that is."""
    first = jnp.argmax(keep)
    return jax.tree.map(lambda x: _select(keep, x, lax.dynamic_index_in_dim(x, first)), points)


def _live_costs(cost: _Function, x: Any, y: Any, live: Array) -> Array:
    """The costs of the live pairs. Each of the others is evaluated at a live pair instead."""
    has_live = jnp.any(live, 1)
    partners = jnp.argmax(live, 1)
    x, partners = _fill_with_first((x, partners), has_live)

    def on_block(rows: Any, shared: Any) -> Array:
        (live, partners, x), (cost, y, any_live) = rows, shared

        def candidates(leaf: Array) -> Array:
            others = jax.vmap(functools.partial(lax.dynamic_index_in_dim, leaf))(partners)
            return _select(live, for_each_row(leaf, live.shape[0]), others)

        def if_any_live(value: Any) -> Any:
            is_float = jnp.issubdtype(jax.typeof(value).dtype, jnp.inexact)
            if not is_float or not varying_axes(value) >= varying_axes(any_live):
                return value
            return jnp.where(any_live, value, lax.stop_gradient(value))

        costs = cost.table(x, jax.tree.map(candidates, y), 0, on_entry=if_any_live)
        return jnp.where(live, costs, 0)

    footprint = cost.program.footprint
    before, after = (max(n, FUSED_NUMBERS) for n in (footprint.pair, footprint.pair + footprint.y))
    size = max(1, len(live) * before // after) if isinstance(live.shape[0], int) else 1
    return in_blocks(on_block, (live, partners, x), (cost, y, jnp.any(has_live)), size)
