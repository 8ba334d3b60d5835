"""Nothing depends on the units or the digits of a cost, and a penalty is as good as +inf."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jsoftmin as jsm
from jsoftmin import layer
from tests import oracle
from tests.layer.helpers import (
    DEFAULT,
    LENGTH,
    RELATIVE,
    ROWS,
    RTOL,
    after,
    certify,
    draw,
    exact_quantile,
    running,
    spreads,
    train,
)

SHORT = layer.configure(anneal_steps=20)


def temperatures(costs):
    """At the start and the end of annealing; and under rtol, running and certified."""
    annealed, certified = after(30, costs, SHORT), certify(costs, RELATIVE)[0]
    return np.array([running(costs), annealed.inv_temp, running(costs, RELATIVE), certified[0]])


@pytest.mark.parametrize("unit", [1e-8, 1e-2, 1.01, 1e4, 1e8])
def test_units_and_offsets_do_not_matter(unit):
    expected = temperatures(draw())
    for costs in draw(), draw() + 30, draw() - draw().min(-1, keepdims=True):
        assert_allclose(temperatures(np.float32(unit) * costs) * unit, expected, rtol=2e-3)


def test_a_round_price_is_no_penalty(rng):
    prices = rng.uniform(100, 1000, (ROWS, LENGTH)).astype(np.float32)
    prices[:, -2:] = 10_000, 100_000
    assert_allclose(1.01 * temperatures(np.float32(1.01) * prices), temperatures(prices), rtol=2e-3)


PLACES = {
    "one": lambda rng: np.arange(LENGTH) == 3,
    "three_quarters": lambda rng: rng.permuted(np.tile(np.arange(LENGTH) > 1, (ROWS, 1)), axis=1),
    "half_at_random": lambda rng: rng.random((ROWS, LENGTH)) < 0.5,
    "most_at_random": lambda rng: rng.random((ROWS, LENGTH)) < 0.75,
}


@pytest.mark.parametrize("place", PLACES)
def test_a_penalty_is_as_good_as_infinity(place, rng):
    costs, mask = draw(), PLACES[place](rng) | np.zeros((ROWS, 1), bool)
    mask[mask.all(-1), 0] = False  # With +inf such an instance would not exist.
    blocked = np.where(mask, np.float32(np.inf), costs)
    size = np.ma.mean(np.ma.masked_invalid(blocked - blocked.min(-1, keepdims=True)))
    expected = temperatures(blocked)
    for penalty in np.float32([1000 * size, 31_415 * size, 1e9, 1e30, np.finfo("f").max]):
        for written in np.where(mask, penalty, costs), costs + penalty * mask:
            assert_allclose(temperatures(written), expected, rtol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [999, 3e4, 5e4, np.inf])
def test_a_penalty_that_is_not_a_round_number(penalty, rng):
    costs = rng.random((512, 8))
    costs[:, -2:] = penalty
    values, _ = layer.apply(DEFAULT, certify(costs)[1], costs, training=False)
    assert_allclose(values.mean(), 0.19, atol=0.01)


@pytest.mark.slow
def test_an_additive_mask(rng):
    chosen, logits = layer.configure(rtol=RTOL, maximize=True), 50 + 5 * draw(rows=2000)
    masked, blocked = (logits - np.float32([0] * 6 + [x] * 2) for x in (10_000, np.inf))
    result, state = certify(masked[:1000], chosen)
    assert_allclose(result.inv_temp, certify(blocked[:1000], chosen)[0].inv_temp, rtol=1e-5)
    met = oracle.errors(-masked[1000:], result.inv_temp) <= RTOL * spreads(-logits[1000:, :6])
    assert_allclose(met.mean(), 0.9, atol=0.03)
    assert layer.coverage(chosen, state, masked[1000:]) == 1  # Its own spreads are huge.


def test_ordinary_gaps_are_no_penalties(rng):
    two_modes = np.where(np.arange(LENGTH) < 4, 0.0, 3.0) + 0.2 * draw(1)
    close_pair = np.hstack([draw()[:, :7], draw()[:, :1] + 1e-6])
    some_flat = np.where(np.arange(ROWS)[:, None] < 4, 1e-5 * draw(), draw())
    for costs in map(np.float32, (two_modes, close_pair, some_flat, draw() ** 4)):
        assert_allclose(running(costs, RELATIVE), exact_quantile(costs), rtol=1e-3)
    assert_allclose(running(some_flat), running(draw()), rtol=0.2)


def test_near_twins_make_no_penalties_of_the_rest():
    exact, near = (np.hstack([draw()[:, :7], draw()[:, :1] + x]) for x in np.float32([0, 1e-6]))
    assert_allclose(np.log2(temperatures(near) / temperatures(exact))[[0, 2, 3]], 0, atol=1)
    assert_allclose(after(10, near, SHORT).inv_temp, after(10, exact, SHORT).inv_temp, rtol=0.5)


def test_the_guard_never_loosens_on_heavy_tails(rng):
    shares = []
    for _ in range(100):
        margins = rng.normal(4, 4, (2, ROWS, 1)) + rng.normal(0, 2, (2, ROWS, LENGTH))
        held_out, test = np.logaddexp(0, -margins).astype(np.float32)
        result, state = certify(held_out, RELATIVE)
        assert result.inv_temp >= exact_quantile(held_out)
        shares.append(layer.coverage(RELATIVE, state, test))
        assert shares[-1] == jsm.coverage(test, result.inv_temp, rtol=RTOL)
    assert 0.89 < np.mean(shares) < 0.94


@pytest.mark.slow_except("8x8")
@pytest.mark.parametrize("shape", [(8, 8), (64, 4), (1, 8)])
def test_an_unlucky_batch_does_not_mistake_penalties_for_costs(shape, rng):
    @jax.jit
    def temperatures(batches):
        def step(state, costs):
            state = train(costs, DEFAULT, state)[1]
            return state, state.inv_temp

        return jax.lax.scan(step, layer.init(DEFAULT), batches)[1][50:]

    costs, barred = rng.random((300, *shape), np.float32), rng.random((300, *shape)) < 0.75
    ratio = np.divide(*(temperatures(np.where(barred, x, costs)) for x in (1e9, np.inf)))
    assert np.abs(np.log2(ratio)).max() < 1
