"""The soft-min, its weights and its thresholds over ragged groups of a flat array.

As in `jax.ops.segment_sum`, entry i of the first axis belongs to segment ``segment_ids[i]``, and
any further axes are features. Each segment and feature is one instance. The ids may come in any
order, and one outside ``range(num_segments)`` marks padding, which is masked.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jsoftmin._backend.layout import Layout
from jsoftmin._backend.segmented import SegmentLayout, Segments, joined
from jsoftmin._base import checks
from jsoftmin._base.arrays import along_axis, with_rank
from jsoftmin._base.checks import Values
from jsoftmin._criteria.criterion import Search
from jsoftmin._softmin.arguments import Arguments, check_arguments
from jsoftmin._softmin.candidates import Candidates, Tile
from jsoftmin._softmin.gibbs import relax
from jsoftmin._softmin.offsets import from_segment_best, on_host, would_round
from jsoftmin._softmin.prior import LogWeights, has_weight, line_up, one_prior
from jsoftmin._softmin.weights import weights_of
from jsoftmin._threshold.goal import Goal, check_goal
from jsoftmin._threshold.threshold import PER_INSTANCE, solve_batch

__all__ = ["gibbs_weights", "softmin", "threshold"]

T = TypeVar("T")


def softmin(
    costs: Values,
    segment_ids: Values,
    inv_temp: Values,
    *,
    num_segments: int,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
    normalize: bool = True,
) -> Array:
    """`jsoftmin.softmin` of each segment. An empty one has no finite candidate, and gives +inf.

    Args:
      costs: An array of shape ``(n, *features)``.
      segment_ids: The n integer ids.
      inv_temp: λ ≥ 0. It broadcasts to the shape of the result.
      num_segments: The number of segments, a static integer.
      weights: The prior, normalised within each segment. It has length n, or broadcasts to `costs`.
      log_weights: As in `jsoftmin.softmin`.
      where: A Boolean mask, shaped likewise.
      maximize: As in `jsoftmin.softmin`.
      normalize: As in `jsoftmin.softmin`. N is the size of the segment.

    Returns:
      An array of shape ``(num_segments, *features)``, in the type of `costs`.

    Examples:
      >>> from jsoftmin import segments
      >>> options = {"num_segments": 3, "maximize": True, "normalize": False}
      >>> values = segments.softmin([1, 900, 2, 901], [0, 2, 0, 2], 1.0, **options)
      >>> print(*(f"{x:.3f}" for x in values))
      2.313 -inf 901.313
    """
    options = weights, log_weights, where, maximize, normalize
    given, ids, count, outline = _check(costs, segment_ids, num_segments, options, keep_level=True)
    return _softmin(given, ids, outline.check_inv_temp(inv_temp), count, bool(normalize))


def gibbs_weights(
    costs: Values,
    segment_ids: Values,
    inv_temp: Values,
    *,
    num_segments: int,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
) -> Array:
    """`jsoftmin.gibbs_weights` within each segment, in the shape of `costs`. Padding gets 0.

    The arguments are those of `softmin`.

    Examples:
      >>> from jsoftmin import segments
      >>> print(segments.gibbs_weights([3, 7, 3, 0], [0, 1, 0, -1], 1.0, num_segments=2))
      [0.5 1.  0.5 0. ]
    """
    options = weights, log_weights, where, maximize, True
    given, ids, count, outline = _check(costs, segment_ids, num_segments, options)
    return _weights(given, ids, outline.check_inv_temp(inv_temp), count)


@checks.refuses(**PER_INSTANCE)
def threshold(
    costs: Values,
    segment_ids: Values,
    tol: Values | None = None,
    *,
    num_segments: int,
    rtol: Values | None = None,
    weights: Values | None = None,
    log_weights: Values | None = None,
    where: Values | None = None,
    maximize: bool = False,
    criterion: str = "error",
    normalize: bool = True,
) -> Array:
    """`jsoftmin.threshold` of each segment. An empty one gives 0.

    The arguments are those of `softmin` and `jsoftmin.threshold`.

    Examples:
      >>> from jsoftmin import segments
      >>> found = segments.threshold([0, 3, 1, 3], [0, 1, 0, 1], 0.1, num_segments=2)
      >>> print(f"{found[0]:.2f} {found[1]:.2f}")
      6.92 0.00
    """
    options = weights, log_weights, where, maximize, normalize
    given, ids, count, outline = _check(costs, segment_ids, num_segments, options)
    goal = check_goal(outline, tol, rtol, criterion, normalize)
    return _threshold(given, ids, goal, count)


def _check(
    costs: Values,
    segment_ids: Values,
    num_segments: int,
    options: tuple[Any, Any, Any, bool, bool],
    keep_level: bool = False,
) -> tuple[Arguments, Any, int, Arguments]:
    """The arguments, the ids, their count, and the outline of a dense batch of the segments."""
    weights, log_weights, where, maximize, normalize = options
    array, prior = checks.as_real("costs", costs), one_prior(weights, log_weights)
    count = checks.static_integer("num_segments", num_segments, 1)
    ids = checks.as_integers("segment_ids", segment_ids, "Number the segments from 0.")
    if not array.ndim or ids.shape != array.shape[:1]:
        raise ValueError(
            f"segment_ids has shape {ids.shape}, and costs {array.shape}. Give one id for "
            "each entry of the first axis of costs."
        )
    if ids.dtype.itemsize > 4:  # An id beyond int32 must not wrap round into the range.
        ids = (ids.clip(max=count) * (ids >= 0) - (ids < 0)).astype(jnp.int32)
    if where is not None:
        where = along_axis(checks.as_real("where", where), 0, array.ndim)
    mask = checks.check_mask(where, array.shape, "costs")

    is_rounded = not keep_level and would_round(array)
    if is_rounded or prior is not None:
        known = on_host(ids).astype(np.int32)
        is_member = along_axis((known >= 0) & (known < count), 0, array.ndim)
        mask = is_member if mask is None else is_member & on_host(mask)
        relative = functools.partial(from_segment_best, known.clip(0, count - 1), count)
        if isinstance(prior, LogWeights) and would_round(prior.values):
            logs = line_up("log_weights", prior.values, 0, array.shape)
            prior = LogWeights(relative(logs, mask, True))
        if is_rounded:
            counts = np.True_ if prior is None else has_weight(on_host(prior))
            array = relative(array, mask & line_up("weights", counts, 0, array.shape), maximize)
    given = check_arguments(array, 0, prior, None, mask, maximize, normalize, keep_level=True)
    like: Any = jax.ShapeDtypeStruct((ids.size, count, *array.shape[1:]), given.costs.dtype)
    return given, ids, count, dataclasses.replace(given, costs=like)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Ragged(Candidates):
    """Candidates whose instances are segments of the *first* axis. One more holds the padding.

    A row value is repeated at each entry of its segment. To `read` one off, every segment needs an
    entry, even an empty one: those anchors are masked, and come last.
    """

    segments: Segments = dataclasses.field(kw_only=True)

    @classmethod
    def of(cls, dense: Candidates, ids: Array, count: int) -> "_Ragged":
        # With no entries, `dense` holds one that stands in for none.
        ids = ids.astype(jnp.int32) if ids.size else jnp.full(1, -1, jnp.int32)
        is_member = (ids >= 0) & (ids < count)
        ids = jnp.where(is_member, ids, count)
        dense = dense.only(with_rank(is_member, dense.costs.ndim))
        dense = jax.tree.map(lambda x: jnp.moveaxis(x, -1, 0), dense)
        ids = joined(ids, jnp.arange(count, dtype=jnp.int32))
        padding = [(0, count)] + [(0, 0)] * (dense.costs.ndim - 1)
        dense = jax.tree.map(lambda x: jnp.pad(x, padding), dense)
        return cls(**vars(dense), segments=Segments.of(ids, dense.where, count + 1))

    @property
    def layout(self) -> Layout:
        return SegmentLayout(segments=self.segments, is_linear=True)

    def map(self, kernel: Callable[..., T], *per_instance: Array, **work: bool) -> T:
        fixed, rest = lax.stop_gradient((self, per_instance))
        return kernel(Tile(fixed, SegmentLayout(segments=fixed.segments)), *rest)

    def per_instance(self, x: Array) -> Array:
        return self.segments.spread(with_rank(x, self.costs.ndim).astype(self.costs.dtype))

    def read(self, x: Array) -> Array:
        """A row value at the anchors, with one entry a segment."""
        return self.segments.read(jnp.broadcast_to(x, self.costs.shape))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _softmin(given: Arguments, ids: Array, inv_temp: Array, count: int, normalize: bool) -> Array:
    ragged = _Ragged.of(given.candidates(allows_overflow=True), ids, count)
    value = ragged.read(relax(ragged, ragged.per_instance(inv_temp), normalize=normalize).value)
    return value.astype(given.costs.dtype)


@functools.partial(jax.jit, static_argnums=3)
def _weights(given: Arguments, ids: Array, inv_temp: Array, count: int) -> Array:
    ragged = _Ragged.of(given.candidates(allows_overflow=True), ids, count)
    weights = weights_of(ragged, ragged.per_instance(inv_temp))
    return weights[: ids.shape[0]].astype(given.costs.dtype)


@functools.partial(jax.jit, static_argnums=3)
def _threshold(given: Arguments, ids: Array, goal: Goal, count: int) -> Array:
    """The solver keeps one λ a segment. Copies at the entries might stop at different steps."""

    def search(tile: Any, tol: Array) -> Search:
        read, spread = tile.candidates.read, tile.candidates.segments.spread
        probe, *rest = goal.criterion.search(tile, spread(tol))
        return Search(lambda x: jax.tree.map(read, probe(spread(x))), *jax.tree.map(read, rest))

    def value(ragged: Any, inv_temp: Array) -> Array:
        return ragged.read(goal.criterion.value(ragged, ragged.segments.spread(inv_temp)))

    ragged = _Ragged.of(given.candidates(), ids, count)
    criterion = goal.criterion._replace(search=search, value=value)
    return solve_batch(criterion, ragged, ragged.read(goal.tolerance(ragged)))
