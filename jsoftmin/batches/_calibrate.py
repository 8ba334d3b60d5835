"""`calibrate` in one pass over an iterable of batches."""

from collections.abc import Iterable
from fractions import Fraction
from typing import Any

from jax.typing import ArrayLike

from jsoftmin._base import checks
from jsoftmin._base.checks import Axis, Values
from jsoftmin._calibrate.conclude import Calibration
from jsoftmin._quantile.rule import check_rule
from jsoftmin.batches._blocks import Batch, as_batch
from jsoftmin.batches._partial import REFUSED, PartialCalibration, add_each


@checks.refuses(**REFUSED)
def calibrate_batches(
    batches: Iterable[Values | Batch],
    tol: float | None = None,
    alpha: ArrayLike | Fraction = 0.1,
    *,
    rtol: float | None = None,
    axis: Axis = -1,
    weights: Values | None = None,
    log_weights: Values | None = None,
    maximize: bool = False,
    criterion: str = "error",
    normalize: bool = True,
    confidence: ArrayLike | None = None,
    num_groups: int | None = None,
    test_weight: Values | None = None,
    max_candidates: int | None = None,
    progress: bool = True,
) -> Calibration:
    """What `calibrate` gives on all the batches joined, while holding one float an instance.

    It runs on the host, so not under jit, and has no derivatives. To merge, save or resume the
    work, use `jsoftmin.batches.PartialCalibration`. Arguments not listed below are those of
    `calibrate`.

    Args:
      batches: Any iterable, read once, of arrays of costs of any sizes. An item may be a
        `jsoftmin.batches.Batch`, which adds a mask, prior, tolerance, groups or sample weights. A
        single array, such as a `numpy.memmap`, is one batch.
      tol: The tolerance τ > 0, a scalar.
      rtol: As in `threshold`, a scalar.
      axis: The axis of the candidates in each batch, or a tuple of axes.
      weights: A 1-D prior that all instances share, along a single `axis`.
      log_weights: Its logarithm, in place of `weights`.
      num_groups: As in `calibrate`. Each `Batch` brings its `groups`.
      test_weight: As in `calibrate`. Each `Batch` brings its `sample_weight`.
      max_candidates: Lets the batches differ in their number of candidates, up to this. The
        missing ones count as masked, and the worst case holds for this many.
      progress: Whether to show a progress bar, if standard error is a terminal.

    Raises:
      ValueError: If a cost is NaN or −inf, naming its batch and instance; if the batches differ in
        working type or number of candidates; or if they hold more than 2³¹ − 2 instances.

    Examples:
      >>> import jsoftmin as jsm
      >>> batches = ([[0.0, gap / 50] for gap in gaps] for gaps in (range(1, 8), range(8, 20)))
      >>> result = jsm.calibrate_batches(batches, tol=0.1)
      >>> print(f"{result.inv_temp:.2f} of {result.worst_case:.2f}, rank {result.rank}")
      5.74 of 6.93, rank 18
    """
    # Bad arguments are refused before any batch is read.
    stand_in = None if test_weight is None else 1
    check_rule((), alpha, confidence, sample_weight=stand_in, test_weight=test_weight)
    partial = PartialCalibration(
        tol,
        rtol=rtol,
        weights=weights,
        log_weights=log_weights,
        maximize=maximize,
        criterion=criterion,
        normalize=normalize,
        num_groups=num_groups,
        max_candidates=max_candidates,
    )

    def add(item: Any, **options: Any) -> None:
        batch = as_batch(item)  # `finish` would refuse it too, but only once all had been read.
        if (batch.sample_weight is None) != (test_weight is None) and batch.costs.shape != (0,):
            raise ValueError("sample_weight and test_weight go together. Pass both, or neither.")
        partial.add(batch, **options)

    add_each(add, batches, axis, progress)
    return partial.finish(alpha, confidence=confidence, test_weight=test_weight)
