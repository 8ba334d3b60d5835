"""What defines a criterion: its value, and how the solver should search for its root."""

import math
from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jsoftmin._softmin.candidates import Candidates, Tile


class Search(NamedTuple):
    """One root to find for each row.

    Attributes:
      probe: Maps λ to a residual and a height. The residual is the share of the target left
        unused, so it rises through 0 at the root. The height has the same root and steers the
        search: the closer it is to log(λ/Λ), the fewer the steps. It may be NaN.
      upper: A λ that certainly meets the target.
      known: The answer where no search is needed, and NaN for bad input. Elsewhere negative.
      start: The first λ to try, if not `upper`.
    """

    probe: Callable[[Array], tuple[Array, Array]]
    upper: Array
    known: Array
    start: Array | None = None


class Criterion(NamedTuple):
    """A monotone function of λ, to hold within a tolerance.

    Attributes:
      value: The quantity for each instance. Coverage and the implicit derivatives come from it.
      search: Sets the solver up for a tile and a tolerance.
      worst_value: What `value` is at worst for any costs, given log(1/w_min) and λ.
      bound: Optional. From one evaluation at λ₀, a number u with Λ ≥ u if u > λ₀ and Λ ≤ u if
        u < λ₀; NaN for bad input. It lets calibration skip most rows.
      is_cost_error: Whether the value has cost units and is at most log(1/w_min)/λ. Only then
        is there an `rtol`, and a finite λ that is certain to be large enough.
      limits_above: Whether λ must be small enough, not large enough. `search` then solves for 1/λ.
      is_floor: Whether the value must be at least the tolerance, not at most.
      largest_tol: The largest tolerance that makes sense.
      takes_prior: False if a prior would keep the value from being monotone.
      steps_vary: Whether some roots often take twice as many steps as most. It affects only speed.
    """

    value: Callable[[Candidates, Array], Array]
    search: Callable[[Tile, Array], Search]
    worst_value: Callable[[Array, Array], Array]
    bound: Callable[[Tile, Array, Array], Array] | None = None
    is_cost_error: bool = False
    limits_above: bool = False
    is_floor: bool = False
    largest_tol: float = math.inf
    takes_prior: bool = True
    steps_vary: bool = False

    def is_met(self, value: Array, tol: Array) -> Array:
        """Compares a value with the tolerance."""
        return value >= tol if self.is_floor else value <= tol
