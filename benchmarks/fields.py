"""The recipes' solves, segments and `gibbs_mean`, each beside what its users run today.

Where a peer has several forms, each row reports the fastest.
"""

import functools
from statistics import geometric_mean

import jax
import jax.numpy as jnp
import numpy as np

import jsoftmin as jsm
from benchmarks import peers, timing
from benchmarks.pairwise import difference, distance_forms
from jsoftmin import pairwise, segments

INV_TEMP = 3.0


def _jitted(function, *arguments):
    return timing.compile_timed(function, *jax.device_put(arguments))[0]


def _row(job, case, ours, *others, rtol=1e-3):
    expected = jax.tree.leaves(ours())
    for other in others:
        for a, b in zip(jax.tree.leaves(other()), expected, strict=True):
            np.testing.assert_allclose(a, b, rtol, rtol * np.median(np.abs(b)), err_msg=job)
    ours, *others = timing.race(dict(enumerate([ours, *others])), rounds=3).values()
    return {"job": job, "input": case, "ms": 1e3 * ours, "vs peer": min(others) / ours}


def _bisected_temperature(logits, target):
    """17 steps in log λ on (0.01, 100) leave 3.5e-5. Each is two sums over the vocabulary."""
    excess = logits.max() - logits

    def halve(_, bracket):
        middle = sum(bracket) / 2
        exponents = jnp.exp(middle) * excess
        terms = jnp.exp(-exponents)
        meets = jnp.log(terms.sum()) + (exponents * terms).sum() / terms.sum() >= target
        return jnp.where(meets, middle, bracket[0]), jnp.where(meets, bracket[1], middle)

    return jnp.exp(sum(jax.lax.fori_loop(0, 17, halve, (-np.log(100), np.log(100)))) / 2)


def _bisected_temperatures(rows, logits, target):
    """`vmap` over this many rows at a time. A few stay in cache."""
    return jax.lax.map(lambda x: _bisected_temperature(x, target), logits, batch_size=rows)


def language_model(rng):
    for tokens, target in (32, 2.0), (257, 1.0), (257, 3.0):
        logits = rng.normal(size=(tokens, 50_000)) - 1.1 * np.log(1 + rng.permutation(50_000))
        given = np.float32(logits), np.float32(target)
        ours = functools.partial(jsm.threshold, criterion="entropy", maximize=True)
        call, case = _jitted(ours, *given), f"{tokens}x50000, {target} nats"
        for peer, rows in ("vmapped bisection", tokens), ("the same by 8 rows", 8):
            theirs = _jitted(functools.partial(_bisected_temperatures, rows), *given)
            yield _row(f"entropy, {peer}", case, call, theirs)


def perplexity(rng):
    from sklearn.manifold._utils import _binary_search_perplexity
    from sklearn.neighbors import NearestNeighbors

    def ours(distances):
        inv_temp = jsm.threshold(distances, np.log(30), criterion="entropy")
        return jsm.gibbs_weights(distances, inv_temp)

    for points, neighbours in (20_011, 91), (3001, 1000):
        cloud = rng.normal(size=(points, 20)) * rng.uniform(0.5, 2, 20)
        distances = np.float32(NearestNeighbors().fit(cloud).kneighbors(None, neighbours)[0] ** 2)
        theirs = functools.partial(_binary_search_perplexity, distances, 30.0, 0)
        case = f"{points}x{neighbours}"
        yield _row("perplexity, scikit-learn", case, _jitted(ours, distances), theirs)


def tempering(rng):
    from blackjax.smc import ess, solver

    def ours(log_likelihood):
        return jsm.threshold(log_likelihood, 0.5, criterion="ess", maximize=True).clip(max=1)

    def theirs(log_likelihood):
        return ess.ess_solver(lambda x: x, log_likelihood, 0.5, 1.0, solver.dichotomy)

    for particles in 10_007, 300_007, 4_000_037:
        log_likelihood = np.float32(-20 * rng.chisquare(10, particles))
        calls = (_jitted(f, log_likelihood) for f in (ours, theirs))
        yield _row("tempering, BlackJAX", f"{particles}", *calls)


def _usual_segments(job, count, costs, ids):
    logits = -INV_TEMP * costs
    most = jax.ops.segment_max(jax.lax.stop_gradient(logits), ids, count)
    terms = jnp.exp(logits - most[ids])
    total = jax.ops.segment_sum(terms, ids, count)
    if job == "gibbs_weights":
        return terms / total[ids]
    sizes = jax.ops.segment_sum(jnp.ones(len(ids)), ids, count)
    return -(most + jnp.log(total.T / sizes).T) / INV_TEMP


def _of_gradient(function):
    return jax.grad(lambda *x: jnp.sum(function(*x) ** 2))


def ragged(rng):
    for kind, size, count, features in [
        ("shuffled", 2_000_003, 50_021, ()),
        ("sorted", 2_000_003, 50_021, ()),
        ("shuffled", 300_007, 101, ()),
        ("skewed", 1_000_003, 10_007, ()),
        ("shuffled", 250_007, 6007, (8,)),
    ]:
        ids = np.int32(count * rng.random(size) ** (3 if kind == "skewed" else 1))
        given = rng.random((size, *features), np.float32), np.sort(ids) if kind == "sorted" else ids
        case = f"{'x'.join(map(str, (size, *features)))} in {count}, {kind}"
        for job in "softmin", "gibbs_weights":
            ours = functools.partial(getattr(segments, job), inv_temp=INV_TEMP, num_segments=count)
            pair = ours, functools.partial(_usual_segments, job, count)
            yield _row(f"segments.{job}", case, *(_jitted(f, *given) for f in pair))
            calls = (_jitted(_of_gradient(f), *given) for f in pair)
            yield _row(f"segments.{job}, gradient", case, *calls, rtol=1e-2)


def means(rng):
    def ours(cost, x, y, values):
        return pairwise.gibbs_mean(cost, x, y, values, INV_TEMP)

    def dense(costs, x, y, values):
        return jnp.dot(jax.nn.softmax(-INV_TEMP * costs(x, y)), values, precision="highest")

    scores = [lambda x, y: -jnp.dot(x, y.T, precision="highest") / 8]
    for name, n, m, dimension, width, cost, forms in [
        ("regression", 2003, 8009, 3, 1, difference, distance_forms(3)),
        ("mean shift", 40_009, 401, 3, 3, difference, distance_forms(3)),
        ("attention", 4001, 4001, 64, 64, scores[0], scores),
    ]:
        given = [rng.random(x, np.float32) for x in [(n, dimension), (m, dimension), (m, width)]]
        functions = [functools.partial(ours, cost), *(functools.partial(dense, f) for f in forms)]
        for job, wrap in ("gibbs_mean", lambda f: f), ("gibbs_mean, gradient", _of_gradient):
            calls = (_jitted(wrap(f), *given) for f in functions)
            yield _row(job, f"{n}x{m} {name}", *calls, rtol=1e-2)


def measure(parts=(language_model, perplexity, tempering, ragged, means)):
    needs = {perplexity: "sklearn", tempering: "blackjax"}
    for part in parts:
        if part not in needs or peers.is_installed(needs[part]):
            rows = list(part(np.random.default_rng(0)))
            yield from rows
            for job in dict.fromkeys(row["job"] for row in rows):
                ratios = [row["vs peer"] for row in rows if row["job"] == job]
                yield {"job": job, "input": "**geometric mean**", "vs peer": geometric_mean(ratios)}
