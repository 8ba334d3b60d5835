"""What a training batch does to the state."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.mesh import Axes, axis_names, count, gather_vmapped, manual_axes, varying_in
from jsoftmin._backend.rows import sample_rows
from jsoftmin._backend.selection import kth_smallest
from jsoftmin._calibrate.scores import oriented
from jsoftmin._quantile.pool import check_pool
from jsoftmin._quantile.rank import check_alpha, rank_at
from jsoftmin._softmin.arguments import Arguments
from jsoftmin._softmin.candidates import Candidates
from jsoftmin.layer._anneal import anneal
from jsoftmin.layer._penalties import excess_of, guarded_thresholds, typical_spread
from jsoftmin.layer._settings import Settings
from jsoftmin.layer._state import RUNNING, UNUSED, State, reopened, stored

# A step solves about this many costs, but at least this many instances.
_SAMPLE_COSTS, _SAMPLE_INSTANCES = 2**13, 32
_ANNEAL_INSTANCES = 64  # A mean needs fewer than a quantile does.


def pooled_axes(settings: Settings, state: State, given: Arguments) -> Axes:
    """The mapped axes to pool over: those named, or those on which replicas would diverge."""
    if settings.axis_name is not None:
        return axis_names(check_pool(given.batch_shape, axis_name=settings.axis_name).axis_name)
    manual = manual_axes()
    if manual and not varying_in(lax.axis_index(manual[0])):
        raise ValueError(
            "Inside pmap, or shard_map with check_vma=False, the layer cannot tell whether the "
            f"devices along {manual} share its state. Give it axis_name= the data-parallel axis, "
            "or axis_name=() to keep the devices apart."
        )
    return tuple(x for x in manual if x in varying_in(given) - varying_in((state, settings)))


def update(settings: Settings, state: State, candidates: Candidates, axes: Axes) -> State:
    """The state after a training batch. It has no derivatives."""
    settings, state, candidates = lax.stop_gradient((settings, state, candidates))
    candidates, manual = gather_vmapped(candidates, axes)
    plain = functools.partial(_update, manual)
    if candidates.costs.ndim > 1:
        return plain(settings, state, candidates)

    # A vmap over single instances is a batch. One over batches may as well be independent runs
    # whose states happen to start equal, so it is pooled only if it is named.
    single = jax.custom_batching.custom_vmap(lambda *arguments: plain(*arguments))

    @single.def_vmap
    def as_batch(
        size: int, batched: Any, settings: Settings, state: State, rows: Candidates
    ) -> Any:
        is_ensemble = any(jax.tree.leaves(batched[:2]))
        if is_ensemble:
            in_axes = tuple(jax.tree.map(lambda x: 0 if x else None, batched))
            result = jax.vmap(plain, in_axes)(settings, state, rows)
        elif settings.gradient != "stop" and settings.temperature == "calibrated":
            raise ValueError(
                f"gradient={settings.gradient!r} joins the instances of a batch, which an unnamed "
                "vmap hides. Give the vmap and the layer the same axis_name."
            )
        else:
            rows = jax.tree.map(lambda x, has: x if has else x[None], rows, batched[2])
            if not batched[2].costs:
                rows = dataclasses.replace(rows, costs=jnp.repeat(rows.costs, size, 0))
            result = plain(settings, state, rows)
        return result, jax.tree.map(lambda _: is_ensemble, result)

    return single(settings, state, candidates)


def _update(axes: Axes, settings: Settings, state: State, candidates: Candidates) -> State:
    state = reopened(settings, state)
    if candidates.costs.size == 0:
        return state
    affordable = max(_SAMPLE_COSTS // candidates.costs.shape[-1], _SAMPLE_INSTANCES)
    most = min(affordable, _ANNEAL_INSTANCES if settings.anneals else settings.window)
    rows = sample_rows(candidates, candidates.costs.shape, most, state.step, axes)
    excess = excess_of(rows)
    typical = typical_spread(excess, state.typical_spread)
    state = with_typical(state, typical)
    if settings.anneals:
        return anneal(settings, state, excess, typical)
    scores = guarded_thresholds(settings.goal(state.step), rows, typical)[:, 0]
    return _follow(settings, state, stored(settings, scores), rows.counted()[:, 0] & (scores >= 0))


def with_typical(state: State, typical: Array) -> State:
    """The state with a batch's typical spread, if it had one."""
    found = jnp.where(typical > 0, typical.astype(jnp.float32), state.typical_spread)
    return state._replace(typical_spread=found)


def _follow(settings: Settings, state: State, scores: Array, enters: Array) -> State:
    """Adds thresholds to the window. λ is its conformal quantile, or with too few, the safest."""
    slots = jnp.where(enters, jnp.cumsum(enters, dtype=jnp.int32) - 1, settings.window)
    window = jnp.roll(state.thresholds, count(enters)).at[slots].set(scores, mode="drop")
    n, flip = count(window != UNUSED), settings.limited.limits_above
    rank = jnp.minimum(rank_at(n, check_alpha(settings.alpha)), n)
    found = kth_smallest(jnp.where(window != UNUSED, oriented(window, flip), jnp.inf), rank)
    moves = jnp.any(enters)
    return state._replace(
        status=jnp.where(moves, RUNNING, state.status),
        inv_temp=jnp.where(moves, oriented(found, flip), state.inv_temp),
        step=state.step + 1,
        thresholds=window,
    )
