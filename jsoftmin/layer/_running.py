"""The running temperature: the conformal quantile over a window of the latest instances."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jsoftmin._backend.mesh import AxisName, count, gather_vmapped
from jsoftmin._quantile.rank import check_alpha, rank_at
from jsoftmin._softmin.candidates import Candidates
from jsoftmin.layer._pool import Axes, sample
from jsoftmin.layer._settings import Settings
from jsoftmin.layer._spread import FLAT, Spreads, at_least_one_positive, thresholds
from jsoftmin.layer._state import RUNNING, UNCALIBRATED, State, stored

# A step solves about this many costs, but at least this many instances.
_SAMPLE_COSTS, _SAMPLE_INSTANCES = 2**13, 32

# The scale has changed if, of the latest instances, all but one in 8 are 3 times off the typical.
_LATEST, _EXCEPTION_ONE_IN, _JUMP = 16, 8, 3.0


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
    state = state._replace(status=jnp.minimum(state.status, RUNNING))
    if candidates.costs.size == 0:
        return state
    affordable = max(_SAMPLE_COSTS // candidates.costs.shape[-1], _SAMPLE_INSTANCES)
    rows = sample(candidates, min(settings.window, affordable), state.step, axes)
    new = Spreads.of(rows)
    enters = new.size[:, 0] > 0
    source = _sources(enters, settings.window)

    def push(newer: Array, older: Array) -> Array:
        return jnp.concatenate([newer[:, 0], older]).at[source].get(mode="promise_in_bounds")

    window = Spreads(push(stored(new.size), state.spreads), push(new.is_suspect, state.suspects))
    window = _since_last_jump(window, count(enters), state.typical_spread)
    typical = window.typical(select=_kth_of_window)
    scores = thresholds(settings, rows, new.beside(typical), typical)
    scores = push(stored(scores), state.thresholds)

    ranked = window.beside(typical) > FLAT * typical
    n = count(ranked)
    rank = jnp.minimum(rank_at(n, check_alpha(settings.alpha)), n)
    ranked_scores = jnp.where(ranked, scores, jnp.inf)
    inv_temp = at_least_one_positive(_kth_of_window(ranked_scores, rank), ranked_scores)
    moved = state._replace(
        status=jnp.full_like(state.status, RUNNING),
        inv_temp=inv_temp,
        typical_spread=typical,
        spreads=window.size,
        thresholds=scores,
        suspects=window.is_suspect,
    )
    # Without any spread λ changes no weight, so any will do until there is some.
    if settings.temperature != "learned":
        state = state._replace(inv_temp=jnp.where(state.status == UNCALIBRATED, 1, state.inv_temp))
    accepted = jnp.any(enters) & (inv_temp > 0) & (inv_temp < jnp.inf)
    state = jax.tree.map(functools.partial(jnp.where, accepted), moved, state)
    return state._replace(step=state.step + jnp.any(new.size >= 0).astype(jnp.uint32))


def _kth_of_window(values: Array, rank: Array, _: AxisName = None) -> Array:
    """`kth_smallest` of a few non-negative floats, where one integer sort beats 32 rounds."""
    keys = lax.sort(lax.bitcast_convert_type(values, jnp.int32), is_stable=False)
    return lax.bitcast_convert_type(keys[jnp.maximum(rank - 1, 0)], values.dtype)


def _sources(enters: Array, window: int) -> Array:
    """For each slot, its entry's index among the new instances followed by the old slots."""
    slots, taken = jnp.arange(window, dtype=jnp.int32), jnp.cumsum(enters, dtype=jnp.int32)
    newer = jnp.searchsorted(taken, slots, side="right", method="scan_unrolled")
    return newer + jnp.maximum(slots - taken[-1], 0)


def _since_last_jump(window: Spreads, fresh: Array, typical: Array) -> Spreads:
    """Keeps only the `fresh` instances, if the latest agree that the scale has changed."""
    age = jnp.arange(len(window.size), dtype=jnp.int32)
    latest = age < jnp.maximum(fresh, _LATEST)
    size = window.beside(typical)
    above = count(latest & (size > _JUMP * typical))
    below = count(latest & (size > 0) & (size < typical / _JUMP))
    jumped = (count(latest) - jnp.maximum(above, below)) * _EXCEPTION_ONE_IN <= count(latest)
    return window._replace(size=jnp.where(jumped & (age >= fresh), 0, window.size))
