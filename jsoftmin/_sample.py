"""What the statistics of a pooled sample of instances share."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jsoftmin import _checks
from jsoftmin._arguments import Arguments
from jsoftmin._candidates import Candidates, Tile
from jsoftmin._criteria import Criterion
from jsoftmin._selection import count


def counted_instances(candidates: Candidates) -> Array:
    """The instances that have a finite candidate."""
    return ~candidates.map(Tile.is_empty, work="streams")


def pooled_mean(x: Array, counted: Array) -> Array:
    """The mean over the counted instances; 0 if there are none. No NaN is left out."""
    share = 1 / jnp.maximum(count(counted), 1).astype(x.dtype)
    return jnp.sum(jnp.where(counted | jnp.isnan(x), x * share, 0))


def as_loss(criterion: Criterion, x: Array) -> Array:
    """Converts between a criterion's value and a loss, of which less is always better."""
    return 0 - x if criterion.is_floor else x


def or_raise(given: Arguments, result: Array) -> Array:
    """`result`, unless it is known to hold a NaN that a bad cost explains."""
    if not _checks.is_traced(result) and np.isnan(result).any():
        name_bad_instance(given)
    return result


def name_bad_instance(given: Arguments) -> None:
    """Raises if a concrete cost is NaN or −inf."""
    candidates = given.candidates()
    signed = candidates.signed(candidates.costs)
    bad = Tile(candidates).if_present(~(signed > -jnp.inf), False)
    if _checks.is_traced(bad) or not bad.any():
        return
    *instance, candidate = (int(i) for i in np.unravel_index(np.asarray(bad).argmax(), bad.shape))
    name = tuple(instance) if len(instance) > 1 else sum(instance)
    worst = -np.inf if given.maximize else np.inf
    raise ValueError(
        f"costs has {candidates.costs[*instance, candidate]} in instance {name}, candidate "
        f"{candidate}. Mask it with `where`, or write {worst} for a candidate that must never be "
        "chosen."
    )
