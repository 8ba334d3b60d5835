"""The schedule for a GPU or TPU: few reads, few launches, and no question to the host."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.barriers import as_unknown
from jsoftmin._backend.layout import Layout, Work
from jsoftmin._backend.merging import Sums, merged_sums
from jsoftmin._backend.passes import count_wide_steps, in_passes
from jsoftmin._backend.shards import can_gather_rows, each_shard
from jsoftmin._backend.stragglers import finish_stragglers
from jsoftmin._backend.tiling import shape_of

T = TypeVar("T")

# Rows up to this long are written out column by column, if that takes no more than this many
# operations. Beyond that, XLA may take minutes to compile. A solver saves more reads by it.
_FEW_COLUMNS, _FEW_OPERATIONS, _FEW_OPERATIONS_IF_SOLVING = 24, 1500, 3500
_STEPS = 3  # Each is a read. On typical costs they finish all but a few rows in a hundred.
_STEPS_IF_CHEAP = 4  # With few rows, or no further read, a step costs less than a straggler.
_FEW_ELEMENTS = 2**21
_STRAGGLERS_ONE_IN = 64


@dataclasses.dataclass(frozen=True)
class AcceleratorLayout(Layout):
    """The verbs of a kernel that has neither a loop nor a branch.

    Attributes:
      merges: Whether `sums_at_once` has an answer.
    """

    merges: bool = True

    def sum(self, x: Array) -> Array:
        return super().sum(_with_flat_limits(x))

    def sums_at_once(self, *operands: Any, **options: Any) -> Sums | None:
        return merged_sums(self.axis, *operands, **options) if self.merges else None

    def finish_rows(self, found: Array, is_unfinished: Array, finish: Callable[[], Array]) -> Array:
        return jnp.where(is_unfinished, -1, found)


@jax.custom_jvp
def _with_flat_limits(x: Array) -> Array:
    """`x`, with a slope of 0 where the chain rule gives 0·inf: at a cost too high to count."""
    return x


@_with_flat_limits.defjvp
def _flat_limits_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    slope = jnp.where(jnp.isnan(tangents[0]), 0, tangents[0])
    return _with_flat_limits(*primals), _with_flat_limits(slope)


def on_accelerator(kernel: Callable[..., T], rows: Any, work: Work, axis: int) -> T:
    """Runs a kernel over every row."""
    shape, specs = shape_of(rows), [jax.typeof(x).sharding.spec for x in jax.tree.leaves(rows)]
    length, size = shape[axis], math.prod(shape)
    if not isinstance(length, int) or length == 1 or any(spec[axis] for spec in specs):
        return kernel(Layout(axis), *as_unknown(rows))
    is_few = isinstance(size, int) and size <= _FEW_ELEMENTS
    is_one_pass = not (work.has_temporaries or work.output_is_elementwise)
    run = functools.partial(kernel, AcceleratorLayout(axis, _STEPS_IF_CHEAP, merges=False))
    budget = _FEW_OPERATIONS_IF_SOLVING if work.loops else _FEW_OPERATIONS
    by_columns = length <= _FEW_COLUMNS and length * count_wide_steps(run, rows, axis) <= budget
    if not by_columns:
        steps = _STEPS_IF_CHEAP if is_few else _STEPS
        run = functools.partial(kernel, AcceleratorLayout(axis, steps))
    # Each pass must see the same costs, which XLA might round differently if it recomputed them.
    if not is_one_pass and work.stored_as is None:
        rows = jax.tree.map(as_unknown, rows)
    results = in_passes(run, rows, axis, by_columns)
    return _finish(kernel, rows, results, work, axis, is_few) if work.loops else results


def _finish(
    kernel: Callable[..., Any], rows: Any, results: Any, work: Work, axis: int, is_few: bool
) -> Any:
    """Gives the loop to the rows that the fixed steps left. Asking if there are any is one sync."""
    (costs, *others), tree = jax.tree.flatten(rows)

    def of_shard(shard: Any, *_: Any) -> tuple[Array, None]:
        rows, results = shard
        size = max(2, len(results) // _STRAGGLERS_ONE_IN)
        return finish_stragglers(
            lambda picked: kernel(Layout(), *picked), rows, results, size
        ), None

    def finish(stored: Array, results: Array) -> Array:
        rows = jax.tree.unflatten(tree, [stored.astype(results.dtype), *others])
        rows, results = jax.tree.map(lambda x: jnp.moveaxis(x, axis, -1), (rows, results))
        if is_few or not can_gather_rows(rows) or results.size < 2 * _STRAGGLERS_ONE_IN:
            found = jnp.where(results < 0, kernel(Layout(), *rows), results)
        else:
            found, _ = each_shard(of_shard, (rows, results), None, ())
        return jnp.moveaxis(found, -1, axis)

    # The operands of a branch are stored, so it takes the costs as they were.
    stored = costs if work.stored_as is None else costs.astype(work.stored_as)
    return lax.cond(jnp.any(results < 0), finish, lambda _, results: results, stored, results)
