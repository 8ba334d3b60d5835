"""A rule says which guarantee to give: on average or with confidence, by group, or under shift."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax

from jsoftmin._backend.mesh import AxisName, across
from jsoftmin._base import checks
from jsoftmin._base.checks import Values
from jsoftmin._quantile.pool import Pool, check_pool, check_ratios
from jsoftmin._quantile.rank import Level, check_level


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rule:
    """The checked arguments that choose a guarantee."""

    level: Level
    pool: Pool = dataclasses.field(default_factory=Pool)
    test_weight: Array | None = None
    episode_axis: int | None = dataclasses.field(default=None, metadata={"static": True})

    @property
    def is_plain(self) -> bool:
        """Whether the answer is one unweighted order statistic of one array."""
        return self.pool.is_plain and self.episode_axis is None and not self.level.shape


def check_rule(
    batch_shape: tuple[int, ...],
    alpha: Any,
    confidence: Any = None,
    groups: Values | None = None,
    num_groups: int | None = None,
    sample_weight: Values | None = None,
    test_weight: Values | None = None,
    axis_name: AxisName = None,
    episode_axis: int | None = None,
) -> Rule:
    """Checks the arguments that choose a guarantee, and refuses those that together give none."""
    pool = check_pool(batch_shape, groups, num_groups, None, axis_name)
    level = _strictest(lax.pmin, check_level(alpha, confidence), axis_name)
    if episode_axis is not None and (groups is not None or sample_weight is not None):
        raise ValueError(
            "episode_axis cannot be combined with groups or sample_weight, which are for instances "
            "that are exchangeable on their own. Calibrate each kind of episode apart."
        )
    if sample_weight is None and test_weight is None:
        return Rule(level, pool, None, episode_axis)
    if sample_weight is None or test_weight is None:
        raise ValueError(
            "sample_weight and test_weight go together: without the new instance's own weight the "
            "rule under-covers. Pass that weight, or an upper bound on it."
        )
    if confidence is not None:
        raise ValueError(
            "confidence cannot be combined with sample_weight: it rests on the calibration and "
            "test instances sharing one distribution. Drop one of them."
        )
    sample, test = check_ratios(sample_weight=sample_weight, test_weight=test_weight)
    checks.check_broadcasts("sample_weight", sample.shape, batch_shape, "the batch shape")
    if pool.num_groups is not None:
        checks.check_broadcasts("test_weight", test.shape, (pool.num_groups,), "one for each group")
    test = _strictest(lax.pmax, test, axis_name)
    return Rule(level, dataclasses.replace(pool, sample_weight=sample), test)


def _strictest(collective: Callable[..., Array], tree: Any, axes: AxisName) -> Any:
    """One value for all the shards of a pool, which select together and must agree on the rank."""

    def shared(x: Any) -> Any:
        return across(collective, lax.stop_gradient(x), axes) if checks.is_traced(x) else x

    return jax.tree.map(shared, tree)
