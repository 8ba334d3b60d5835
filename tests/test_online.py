from fractions import Fraction

import chex
import hypothesis
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jsoftmin as jsm
from jsoftmin import experiments, online
from jsoftmin._calibrate.scores import Scores
from jsoftmin._quantile.pool import Pool
from jsoftmin.online import _martingale, _tracker
from tests import oracle

STEPS = 2000
WORST = 50.0


@jax.jit
def play(rule, state, costs, where=None):
    """The last state, each step's result, and the state before each step."""

    def step(state, data):
        result, after = rule.update(data[0], state, where=data[1])
        return after, (result, getattr(state, "inv_temp", None))

    state, (results, inv_temps) = lax.scan(step, state, (costs, where))
    return state, results, inv_temps


@jax.jit
def track(rule, worst, start, thresholds):
    """The tracker on given thresholds, which spares the long runs the solver."""

    def step(state, score):
        covered, after = _tracker._update(
            rule, Scores(score, jnp.array(True), worst), state, Pool()
        )
        return after, (covered, state.inv_temp, state.level)

    return lax.scan(step, _tracker._init(rule, worst, start), thresholds)


@jax.jit
def watch(state, thresholds, false_alarm=0.01):
    """The martingale on given thresholds, a row a step."""

    def step(state, scores):
        batch = Scores(scores, jnp.ones_like(scores, bool), jnp.inf)
        return _martingale._update(false_alarm, batch, state)[::-1]

    return lax.scan(step, state, thresholds)


def watch_many(thresholds, false_alarm=0.01, memory=16):
    keys = jax.random.split(jax.random.key(1), len(thresholds))
    states = jax.vmap(online.martingale(1.0, memory=memory).init)(keys)
    return jax.vmap(watch, (0, 0, None))(states, thresholds, false_alarm)


def assert_same(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)


@pytest.mark.parametrize("offset", [1.7e9, 2**40])
def test_a_step_loses_neither_digits_nor_a_mask(offset):
    costs, tracker, test = np.array([[0, 1], [0, 3]]), online.tracker(0.1), online.martingale(0.1)
    for rule, start in (tracker, tracker.init(2, 3.0)), (test, test.init(jax.random.key(0))):
        assert_same(rule.update(costs + offset, start), rule.update(costs, start))
        with pytest.raises(TypeError, match="masked array"):
            rule.update(list(np.ma.masked_equal(costs, 3)), start)


@pytest.mark.slow_except("float32")
def test_many_near_to_isolated_shift(dtype):
    def draw(seed, size, mixture):
        return np.asarray(experiments.experiment2(jax.random.key(seed), 4000, mixture).costs)[:size]

    calibration, calm = np.split(draw(0, 1800, (0, 0, 1)), [800])
    shifted = draw(1, 4000, (1, 0, 0))
    fixed = jsm.calibrate(calibration, 0.06, 0.1).inv_temp
    assert (oracle.errors(calm, fixed) <= 0.06).mean() == pytest.approx(0.9, abs=0.04)
    assert (oracle.errors(shifted, fixed) <= 0.06).mean() == 0

    test = online.martingale(0.06)
    stream = jnp.concatenate([calibration, calm, shifted[:200]])
    state, evidence, _ = play(test, test.init(jax.random.key(2)), stream)
    assert state.alarm
    assert 1800 <= np.argmax(evidence >= np.log(100)) < 1810

    rule = online.tracker(0.06, 0.1)
    stream = np.concatenate([calm, shifted])
    state, covered, inv_temps = play(rule, rule.init(20, fixed), stream)
    exact = oracle.errors(stream, np.asarray(inv_temps)[:, None]) <= 0.06
    assert (exact >= np.asarray(covered)).all()
    assert exact[1000:].mean() == pytest.approx(0.9, abs=float(rule.bound(4000)))
    assert exact[1200:].mean() == pytest.approx(0.9, abs=0.002)
    assert inv_temps[1500:].min() > 0.97 * np.log(20) / 0.06
    assert state.coverage == pytest.approx(float(covered.mean()), abs=1e-6)
    assert np.median(inv_temps[:1000]) == pytest.approx(float(fixed), rel=0.2)


def test_a_scale_of_the_worst_case_gives_the_linear_rule(dtype, rng):
    thresholds = np.concatenate([rng.uniform(0, 20, 800), np.zeros(700), np.full(500, WORST)])
    thresholds = thresholds.astype(dtype)
    theta, expected = Fraction(103, 10), []
    for score in thresholds:
        expected.append(float(min(max(theta, 0), WORST)))
        theta += 2 * (int(float(score) > theta) - Fraction(1, 10))
    rule = online.tracker(1.0, 0.1, step_size=2 / WORST, scale=WORST)
    _, (_, inv_temps, _) = track(rule, dtype(WORST), dtype(10.3), thresholds)
    np.testing.assert_allclose(inv_temps, expected, atol=500 * np.finfo(dtype).eps * WORST)


@hypothesis.given(
    runs=st.lists(st.sampled_from([0, 1e-30, 0.3, 7, 49.999, WORST, np.inf]), min_size=1),
    alpha=st.floats(0.01, 0.9),
    step_size=st.floats(0.01, 0.9),
    start=st.sampled_from([0, 1e-3, 5, np.inf]),
    kind=st.sampled_from([("error", WORST), ("error", np.inf), ("kl", 0)]),
)
def test_the_bound_holds_on_every_window(runs, alpha, step_size, start, kind):
    criterion, worst = kind
    thresholds = np.repeat(np.resize(np.float32(runs), 10), STEPS // 10)
    thresholds = np.minimum(thresholds, worst or np.inf)
    rule = online.tracker(1.0, alpha, criterion=criterion, step_size=step_size)
    _, results = track(rule, np.float32(worst), np.float32(start), thresholds)
    covered, inv_temps, levels_before = results
    really = inv_temps <= thresholds if criterion == "kl" else inv_temps >= thresholds
    is_hopeless = (thresholds == 0) & (criterion == "kl")
    assert np.mean((really & ~is_hopeless) != covered) < 0.01
    covered = np.where(is_hopeless & (levels_before >= 1), 1, covered)
    surplus = np.cumsum(np.r_[0, np.asarray(covered, float) - (1 - alpha)])
    allowed = float(rule.bound(STEPS)) * STEPS + 1e-3
    assert (np.maximum.accumulate(surplus) - surplus).max() <= allowed
    if (np.inf if criterion == "kl" else 0) not in thresholds:
        assert np.ptp(surplus) <= allowed


def test_an_instance_that_no_temperature_covers_is_missed():
    costs, rule = np.float32([0, 1, np.inf, np.inf, np.inf]), online.tracker(0.5, criterion="ess")
    state, covered = lax.scan(lambda s, _: rule.update(costs, s)[::-1], rule.init(5), length=500)
    assert (covered.max(), state.coverage) == (0, 0)
    assert state.level < 1.1


def test_the_bound_is_nearly_reached():
    rule = online.tracker(1.0)
    state, _ = track(rule, np.float32(WORST), np.float32(0), np.full(STEPS, WORST, np.float32))
    assert 0.95 * rule.bound(STEPS) < 0.9 - state.coverage <= rule.bound(STEPS)


def test_a_run_of_zero_thresholds_does_not_wind_up():
    thresholds = np.float32([0] * (STEPS - 500) + [10] * 500)
    _, (covered, inv_temps, levels) = track(
        online.tracker(1.0), np.float32(WORST), np.float32(5), thresholds
    )
    assert levels.min() >= -0.02 * 0.1 - 1e-6
    assert inv_temps[1000:1500].max() < 0.2
    assert covered[-500:].mean() > 0.8


@pytest.mark.parametrize("worst", [WORST, 1e6, np.inf])
@pytest.mark.parametrize("size", [1e-4, 1.0])
def test_the_default_step_finds_the_quantile_at_any_size(worst, size, rng):
    thresholds = np.float32(size * rng.lognormal(0, 0.5, STEPS))
    thresholds[:300] *= 1e-3
    worst = np.float32(worst)
    _, (_, inv_temps, _) = track(online.tracker(1.0), worst, worst, thresholds)
    ratio = inv_temps[1000:] / (size * np.exp(0.5 * 1.2816))
    assert np.median(ratio) == pytest.approx(1, abs=0.12)
    assert ratio.max() < 2.5


@pytest.mark.optimized
def test_a_million_float32_steps(rng):
    steps, alpha, step_size = 10**6, 0.01, 1e-4
    thresholds = rng.uniform(1, 40, steps).astype(np.float32)
    rule = online.tracker(1.0, alpha, step_size=step_size)
    state, (covered, _, levels) = track(rule, np.float32(WORST), np.float32(39), thresholds)
    misses = steps - np.asarray(covered, float).sum()
    exact = float(levels[0]) + step_size * (misses - alpha * steps)
    assert state.level == pytest.approx(exact, abs=1e-6)
    assert state.coverage == pytest.approx(1 - misses / steps, abs=1e-7)
    assert state.num_steps == steps
    assert state.inv_temp == pytest.approx(39.61, abs=0.1)


def criterion_values(name, costs, inv_temps, prior):
    """Each criterion from its definition, in float64. A prior of 0 stands for a mask."""
    prior = prior / prior.sum(-1, keepdims=True)
    excess = np.where(prior > 0, costs - np.where(prior > 0, costs, np.inf).min(-1)[..., None], 0)
    rate = np.clip(np.asarray(inv_temps, float), 1e-9, 1e30)[:, None, None]
    factor = np.exp(-rate * excess)
    partition = (prior * factor).sum(-1)
    regret = (prior * factor * excess).sum(-1) / partition
    return {
        "error": -np.log(partition) / rate[..., 0],
        "regret": regret,
        "kl": -np.log(partition) - rate[..., 0] * regret,
        "ess": partition**2 / (prior * factor**2).sum(-1),
        "spread": (prior * excess).sum(-1),
    }[name]


@pytest.mark.parametrize(
    ("criterion", "tol", "rtol"),
    [("regret", 0.02, None), ("error", None, 0.2), ("kl", 0.1, None), ("ess", 0.8, None)],
)
def test_criteria_with_masks_priors_and_rewards(criterion, tol, rtol, rng):
    costs = rng.uniform(size=(STEPS, 3, 5)).astype(np.float32)
    costs[STEPS // 2 :] *= 30
    prior, where = np.array([1.0, 2, 3, 1, 2]), rng.uniform(size=costs.shape) < 0.8
    where[..., :3] = True
    rule = online.tracker(
        tol, 0.2, rtol=rtol, criterion=criterion, weights=prior, maximize=True, axis=0
    )
    rewards = np.where(where, -costs, np.nan).swapaxes(1, 2)
    state, covered, inv_temps = play(rule, rule.init(5), rewards, where.swapaxes(1, 2))
    values = criterion_values(criterion, costs, inv_temps, prior * where)
    limit = tol or rtol * criterion_values("spread", costs, inv_temps, prior * where)
    met = (values >= limit if criterion == "ess" else values <= limit).mean(-1)
    assert (met >= covered - 1e-6).all()
    assert met.mean() == pytest.approx(0.8, abs=float(rule.bound(STEPS)))
    assert met[-500:].mean() == pytest.approx(0.8, abs=0.02)
    assert state.coverage == pytest.approx(met.mean(), abs=1e-3)
    assert 0 < inv_temps[-500:].min() < inv_temps[-500:].max() < 3 * inv_temps[-500:].min()


def test_a_change_of_units_and_vmap(rng):
    costs = rng.uniform(size=(300, 4)).astype(np.float32)

    def inv_temps(unit):
        rule = online.tracker(0.1 * unit)
        return play(rule, rule.init(4, 3 / unit), costs * unit)[2] * unit

    small, plain, large = jax.vmap(inv_temps)(jnp.array([1e-6, 1, 1e6]))
    np.testing.assert_allclose(small, plain, rtol=1e-3)
    np.testing.assert_allclose(large, plain, rtol=1e-3)


PAIR = np.float32([[0, 0.3], [0, 1], [0, 1], [0, 0.1]])


def test_padding_is_left_out():
    rule = online.tracker(0.1)
    start = rule.init(2, 6.0)
    padded = np.float32([[0, 0.3], [0, 1], [np.inf, np.inf], [np.nan, 5]])
    covered, state = rule.update(padded, start, where=np.arange(4)[:, None] < 3)
    assert covered == 0.5
    assert state.level == pytest.approx(float(start.level) + 0.02 * (0.5 - 0.1))
    covered, state = rule.update(padded, start, where=np.zeros((4, 1), bool))
    assert np.isnan(covered)
    assert_same(state, start)

    test = online.martingale(0.1)
    _, state = test.update(padded, test.init(jax.random.key(0)), where=np.arange(4)[:, None] < 3)
    assert state.num_instances == 2
    assert sorted(state.ranks[:2]) == [1, 2]


@pytest.fixture(params=["tracker", "martingale"])
def started(request):
    rule = getattr(online, request.param)(0.1)
    return rule, rule.init(2 if request.param == "tracker" else jax.random.key(0))


def test_a_bad_batch_is_reported_and_changes_nothing_else(started):
    rule, start = started
    costs = np.stack([PAIR] * 3)
    costs[1, 2, 1] = np.nan
    state, results, _ = play(rule, start, costs)
    clean, _, _ = play(rule, start, np.stack([PAIR, PAIR * np.nan, PAIR]))
    assert np.isnan(results).tolist() == [False, True, False]
    assert state.num_rejected == 1
    assert_same(state, clean)
    expected = rule.update(PAIR, rule.update(PAIR, start)[1])[1]
    for got, wanted in zip(state._replace(num_rejected=0), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-7)
    with pytest.raises(ValueError, match="nan in instance 2"):
        rule.update(costs[1], start)


def test_a_checkpoint_resumes(started, tmp_path):
    rule, start = started
    _, state = rule.update(PAIR, start)
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, start)
    np.savez(tmp_path / "state.npz", **state._asdict())
    with np.load(tmp_path / "state.npz") as saved:
        assert_same(rule.update(PAIR, type(state)(**saved)), rule.update(PAIR, state))
    assert len({x.unsafe_buffer_pointer() for x in start}) == len(start)


def test_strict_promotion_and_gradients(started):
    rule, start = started

    def loss(costs):
        result, _ = rule.update(costs, start)
        return result + costs.sum()

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        np.testing.assert_array_equal(jax.jit(jax.grad(loss))(PAIR), 1)


def test_sharded_batches(started):
    rule, start = started
    expected = rule.update(PAIR, start)[0]
    mesh = jax.make_mesh(
        (2,), ("x",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")
    )
    with jax.set_mesh(mesh):
        costs, start = jax.device_put(PAIR, jax.P("x")), jax.device_put(start, jax.P())
        np.testing.assert_allclose(jax.jit(rule.update)(costs, start)[0], expected, rtol=1e-4)
        each = jax.shard_map(lambda c, s: rule.update(c, s)[0][None], out_specs=jax.P("x"))
        chex.assert_shape(jax.eval_shape(each, costs, start), (2,))


def test_half_precision_costs_keep_a_float32_state():
    rule = online.tracker(0.1)
    costs = PAIR.astype(np.float16)
    covered, state = rule.update(costs, rule.init(costs, 6.0))
    assert (covered, state.level.dtype, state.inv_temp.dtype) == (0.5, np.float32, np.float32)


def test_the_worst_case_follows_the_stream():
    rule = online.tracker(0.1)
    assert rule.init(2).inv_temp == rule.init(2, 99.0).inv_temp == pytest.approx(6.9315, rel=1e-4)
    assert rule.init(2, weights=[1, 3]).inv_temp == np.inf
    covered, state = online.tracker(0.05).update(PAIR, rule.init(2))
    assert covered == 0.25
    assert state.worst_case == state.inv_temp == pytest.approx(13.863, rel=1e-4)
    assert rule.update(PAIR, state)[1].worst_case == state.worst_case


def test_a_worst_case_rounded_down_still_covers():
    rule = online.tracker(0.1)
    state = rule.init(2)
    lower = np.nextafter(state.worst_case, np.float32(0))
    assert rule.update(PAIR * 100, state._replace(inv_temp=lower, worst_case=lower))[0] == 1


def test_traced_nonsense_gives_nan():
    def first(alpha, step_size, start):
        rule = online.tracker(0.1, alpha, step_size=step_size)
        return rule.update(PAIR, rule.init(2, start))

    settings = np.float32([[0.1, 0.1, 6], [1.5, 0.1, 6], [0.1, 0, 6], [0.1, 0.1, -1]])
    covered, state = jax.jit(jax.vmap(first))(*settings.T)
    np.testing.assert_array_equal(covered, [0.5, np.nan, np.nan, np.nan])
    assert np.isnan(state.inv_temp).tolist() == state.num_rejected.tolist() == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: online.tracker(0.1, 90), ValueError, "alpha must be .* got 90"),
        (lambda: online.tracker(0.1, [0.1, 0.2]), ValueError, "alpha must be a scalar"),
        (lambda: online.tracker(0.1, step_size=2), ValueError, "step_size .* no units"),
        (lambda: online.tracker(0.1, scale=0), ValueError, "scale must be positive"),
        (lambda: online.tracker(0.1, criterion="mean"), ValueError, "criterion"),
        (lambda: online.tracker().init(2), ValueError, "tol"),
        (lambda: online.tracker(-1).init(2), ValueError, "tol"),
        (lambda: online.tracker(rtol=0.1, criterion="kl").init(2), ValueError, "rtol"),
        (lambda: online.tracker(0.1).init(2.5), ValueError, "like must be"),
        (lambda: online.tracker(0.1).init(2, -1), ValueError, "inv_temp must be at least 0"),
        (lambda: online.tracker(0.1).init(2, [1, 2]), ValueError, "inv_temp must be a scalar"),
        (lambda: online.tracker(0.1, weights=[1, 2]).init(2, weights=[1, 2]), ValueError, "both"),
        (lambda: online.tracker(0.1).update(PAIR, PAIR), TypeError, "must be a TrackerState"),
        (lambda: online.tracker(0.1).bound(-1), ValueError, "num_steps"),
        (lambda: online.martingale(0.1, 0), ValueError, "false_alarm"),
        (lambda: online.martingale(0.1, memory=0), ValueError, "memory"),
        (lambda: online.martingale(0.1, memory=2.5), TypeError, "memory"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()


@jax.jit
def p_values(state, scores, tiebreaks, uniforms):
    return lax.scan(
        lambda s, x: _martingale._rank(s, *x)[::-1], state, (scores, tiebreaks, uniforms)
    )


def test_p_values_and_bets_match_their_definitions(dtype, rng):
    size, memory = 60, 40
    scores = rng.choice([0, 1, 2.5, np.inf], size).astype(dtype)
    tiebreaks, uniforms = rng.permutation(size).astype(np.uint32), rng.uniform(size=size)
    start = online.martingale(1.0, memory=memory).init(jax.random.key(0))
    _, got = p_values(start, scores, tiebreaks, uniforms.astype(dtype))
    pairs, expected = list(zip(scores, tiebreaks, strict=True)), []
    for n, pair in enumerate(pairs):
        kept = pairs[: min(n, memory)]
        low = max((x for x in kept if x < pair), default=(-1, 0))
        high = min((x for x in kept if x > pair), default=(np.inf, size))
        gaps = 1 + sum(low < x < high for x in pairs[:n])
        expected.append((sum(x <= low for x in pairs[:n]) + uniforms[n] * gaps) / (n + 1))
    p = np.stack([expected, 1 - np.array(expected)], -1)
    np.testing.assert_allclose(got, p, atol=4 * np.finfo(dtype).eps)

    def bet(state, p):
        state = state._replace(num_instances=state.num_instances + 1)
        return _martingale._bet(state, p, np.inf), None

    state, _ = lax.scan(bet, start, p.astype(dtype))
    unstaked = 1 / (1 + np.log1p(np.arange(size + 1) / 100))
    powers = np.array([0.1, 0.25, 0.5, 0.75, 0.9])
    payoffs = powers * p[..., None] ** (powers - 1)
    value = unstaked[-1] - np.diff(unstaked) @ [payoffs[t:].prod(0).mean() for t in range(size)]
    assert abs(float(state.log_martingale) - np.log(value)) < 200 * np.finfo(dtype).eps


def test_p_values_are_uniform_and_independent_past_the_memory(rng):
    shape = (20_000, 12)
    scores = rng.choice(np.float32([0, 1, 5]), shape, p=[0.2, 0.1, 0.7])
    start = online.martingale(1.0, memory=3).init(jax.random.key(0))
    draws = rng.integers(2**32, size=shape, dtype=np.uint32), rng.random(shape, np.float32)
    p = np.asarray(jax.vmap(p_values, (None, 0, 0, 0))(start, scores, *draws)[1][..., 0])
    assert np.abs(np.sort(p, 0) - np.linspace(0, 1, len(p))[:, None]).max() < 0.015
    assert np.abs(np.corrcoef(p.T) - np.eye(12)).max() < 0.03


STREAMS = (600, 40, 10)


@pytest.mark.slow_except("distinct", "tied")
@pytest.mark.parametrize("kind", ["distinct", "tied", "zero", "sorted batches", "exchangeable"])
def test_false_alarm_rate(kind, rng):
    thresholds = {
        "distinct": rng.lognormal(size=STREAMS),
        "tied": rng.choice([0, 1, WORST, np.inf], STREAMS, p=[0.3, 0.1, 0.5, 0.1]),
        "zero": np.zeros(STREAMS),
        "sorted batches": np.sort(rng.lognormal(size=STREAMS)),
        "exchangeable": rng.lognormal(size=STREAMS) * rng.lognormal(0, 3, (STREAMS[0], 1, 1)),
    }[kind]
    state, _ = watch_many(np.float32(thresholds), false_alarm=0.2)
    # 400 instances stake 62% of the capital, so the rate cannot be much above 0.2 × 0.62.
    assert 0.03 < state.alarm.mean() < 0.14


@pytest.mark.parametrize("factor", [0.2, 5])
def test_drift_either_way_is_detected(factor, rng):
    thresholds = rng.lognormal(size=STREAMS)
    thresholds[:, 30:] *= factor
    state, evidence = watch_many(np.float32(thresholds))
    assert (evidence[:, :30].max(1) >= np.log(100)).mean() <= 0.01
    assert state.alarm.mean() > 0.95


@pytest.mark.optimized
@pytest.mark.slow
def test_power_after_a_million_calm_instances(rng):
    start = online.martingale(1.0, memory=64).init(jax.random.key(0))
    state, _ = watch(start, rng.uniform(1, 2, (1000, 1000)).astype(np.float32))
    assert not state.alarm
    assert state.num_instances == 10**6
    assert jax.tree.map(jnp.shape, state) == jax.tree.map(jnp.shape, start)
    state, evidence = watch(state, np.float32([3] * 15 + [1.5] * 200)[:, None])
    assert evidence[14] > np.log(100) > evidence[-1]
    assert state.alarm


def test_the_count_starts_a_new_epoch_before_it_overflows():
    test = online.martingale(0.1, memory=4)
    _, state = test.update(PAIR, test.init(jax.random.key(0)))
    state = state._replace(num_instances=jnp.int32(2**31 - 3), ranks=state.ranks * (2**31 // 5))
    evidence, state = test.update(PAIR, state)
    assert (state.num_epochs, state.num_instances, state.alarm) == (1, 3, False)
    assert sorted(state.ranks[:3]) == [1, 2, 3]
    assert np.isfinite(evidence)


def test_a_last_bit_is_not_drift():
    thresholds = np.full(STREAMS, 7, np.float32)
    thresholds[:, 20:] = np.nextafter(np.float32(7), np.float32(8))
    assert watch_many(thresholds)[0].alarm.mean() <= 0.015
