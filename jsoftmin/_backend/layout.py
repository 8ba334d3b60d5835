"""The verbs that a formula uses on its rows. Each schedule may carry them out in its own way.

A *kernel* is a function ``kernel(layout, *rows)``. Its arguments are pytrees of arrays of one
rank that broadcast to the shape of the first leaf. It returns one value a row, with the reduced
axis kept, or one value an element. It treats rows independently, and is never differentiated.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
from jax import Array

T = TypeVar("T")


class Work(NamedTuple):
    """What a kernel does, from which its schedule follows. It affects only the speed.

    Attributes:
      has_temporaries: False if it is a chain of arithmetic into one row sum at a time.
      output_is_elementwise: Whether it returns an array as large as its input.
      branches: Whether it calls `Layout.only_if` or selects between large arrays.
      loops: Whether it iterates, and returns the result of `Layout.finish_rows` with its sign.
      steps_vary: Whether some rows often need twice as many steps as most.
      is_masked: Whether it first writes over the entries that a mask or prior leaves out.
      stored_as: The half-precision type in memory that its first array was widened from, if any.
    """

    has_temporaries: bool = True
    output_is_elementwise: bool = False
    branches: bool = True
    loops: bool = False
    steps_vary: bool = False
    is_masked: bool = False
    stored_as: Any = None


@dataclasses.dataclass(frozen=True)
class Layout:
    """The verbs in plain JAX: all rows at once, with no branch.

    Attributes:
      axis: The axis to reduce. Every reduction keeps it, with length 1.
      fixed_steps: If not 0, an iteration takes this many steps, and has no loop. Further sums
        over the same terms are then free, so each step may use derivatives.
    """

    axis: int = -1
    fixed_steps: int = 0

    def min(self, x: Array) -> Array:
        """Row minimum. It may skip a NaN."""
        return x.min(self.axis, keepdims=True)

    def max(self, x: Array) -> Array:
        """Row maximum. It may skip a NaN."""
        return x.max(self.axis, keepdims=True)

    def sum(self, x: Array) -> Array:
        """Row sum."""
        return jnp.sum(x, self.axis, keepdims=True)

    def inner_sum(self, x: Array) -> Array:
        """A row sum that serves only the terms of a later one."""
        return self.sum(x)

    def count(self, where: Array, dtype: Any) -> Array:
        """The number of true entries in each row."""
        return self.sum(jnp.where(where, jnp.ones((), dtype), 0))

    def step(self, x: Array) -> Array:
        """1 where x > 0, and else 0. A NaN may give anything."""
        return (x > 0).astype(x.dtype)

    def least_positive(self, x: Array) -> Array:
        """The row minimum without the zeros of x ≥ 0; +inf if nothing is left."""
        return self.min(jnp.where(x > 0, x, jnp.inf))

    def dot(self, finite: Array, x: Array) -> Array:
        """Row sum of a product."""
        return self.sum(finite * x)

    def difference(self, a: Array, b: Array) -> Array:
        """a − b, and exactly 0 where they are equal and finite."""
        # XLA may recompute a fused producer with FMA, and so round the same number in two ways.
        return jnp.where(a == b, 0, a - b)

    def sums_at_once(self, *operands: Any, **options: Any) -> Any:
        """`merging.merged_sums`, or None where a pass for each sum is faster."""
        return None

    def first_attempt(self, quick: Callable[[], Array], careful: Callable[[], Array]) -> Array:
        """Chooses by how a first pass runs, whose failures an `only_if` computes again."""
        return careful()  # Both passes always run here, so they may as well share their terms.

    def only_if(
        self,
        needed: Array,
        kernel: Callable[..., T],
        otherwise: Callable[..., T] | None,
        rows: Any,
        work: Work,
    ) -> T:
        """Runs a kernel. If no row needs it, the result may be that of `otherwise`, or zeros.

        Its results, and all its arguments but the first, have one value a row.
        """
        return kernel(self, *rows)

    @property
    def retries_nan(self) -> bool:
        """Whether `with_infinite_differences` runs a kernel again, in a layout that does not."""
        return False

    def with_infinite_differences(self, kernel: Callable[..., T], *rows: Any) -> T:
        """Runs a kernel in which `difference` must be 0 for equal infinities too.

        A NaN from such a difference must reach the first entry of each row of its first result.
        """
        return kernel(self, *rows)

    def keeps_looping(self, is_unfinished: Array) -> Array:
        """Whether to take another step, given 1 for each unfinished row and 0 for the others."""
        return jnp.sum(is_unfinished) > 0

    def finish_rows(self, found: Array, is_unfinished: Array, finish: Callable[[], Array]) -> Array:
        """The non-negative result of a loop. `finish` completes the rows that it left."""
        return finish()
