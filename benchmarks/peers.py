"""What a careful user would write in JAX and Optimistix. Each subtracts the minimum only once."""

import functools
import importlib.util
import math

import jax
import jax.numpy as jnp

import jsoftmin as jsm
from benchmarks.inputs import ALPHA

# The peers locate a root to this share of log(N)/tol, about as closely as jsoftmin's margin.
PRECISION = 1e-5


def is_installed(name):
    return importlib.util.find_spec(name) is not None


def softmin(costs, inv_temp, axis=-1, where=None, weights=None):
    logits = -_each(inv_temp, axis) * costs
    if weights is not None:
        return -jax.nn.logsumexp(logits, axis, b=weights / weights.sum()) / inv_temp
    return -jax.nn.logmeanexp(logits, axis, where=where) / inv_temp


def gibbs_weights(costs, inv_temp, axis=-1, where=None, weights=None, softmax=jax.nn.softmax):
    logits = -_each(inv_temp, axis) * costs
    return softmax(logits if weights is None else logits + jnp.log(weights), axis, where)


log_gibbs_weights = functools.partial(gibbs_weights, softmax=jax.nn.log_softmax)


def _each(x, axis):
    return jnp.expand_dims(x, axis) if jnp.ndim(x) else x


def _excess(costs):
    return costs - costs.min(-1, keepdims=True)


def _error(excess, inv_temp):
    return -jnp.log(jnp.exp(-inv_temp[..., None] * excess).mean(-1)) / inv_temp


def plain_optimistix_threshold(costs, tol):
    """The first thing one would write: `logmeanexp` takes the maximum again at every step."""
    return optimistix_threshold(costs, tol, softmin)


def optimistix_threshold(costs, tol, error=_error):
    import optimistix as optx

    upper = math.log(costs.shape[-1]) * (1 + PRECISION) / tol

    def solve(excess):
        # In units of the upper bound, so that the solver's one `atol` suits both axes.
        return (
            upper
            * optx.root_find(
                lambda x, _: error(excess, x * upper) - tol,
                optx.Bisection(rtol=0, atol=PRECISION, flip=True),
                jnp.float32(0.5),
                options={"lower": PRECISION, "upper": 1.0},
                max_steps=math.ceil(-math.log2(PRECISION)),
                throw=False,
            ).value
        )

    excess = _excess(costs)
    return jnp.where(excess.mean(-1) <= tol, 0, jax.vmap(solve)(excess))


def bisect(meets, low, upper):
    def halve(_, bracket):
        low, high = bracket
        middle = (low + high) / 2
        is_met = meets(middle)
        return jnp.where(is_met, low, middle), jnp.where(is_met, middle, high)

    return jax.lax.fori_loop(0, math.ceil(-math.log2(PRECISION)), halve, (low, low + upper))[1]


def bisection_threshold(costs, tol):
    excess, upper = _excess(costs), math.log(costs.shape[-1]) / tol
    root = bisect(lambda x: _error(excess, x) <= tol, jnp.zeros(len(costs)), upper)
    return jnp.where(excess.mean(-1) <= tol, 0, root)


def implicit_threshold(costs, tol, axis=-1, where=None, weights=None):
    """The same bisection with the core's options, and an implicit gradient."""
    costs = costs.astype(jnp.promote_types(costs.dtype, jnp.float32))
    costs = costs if where is None else jnp.where(where, costs, 1e30)
    excess = costs - costs.min(axis, keepdims=True)
    total = costs.shape[axis] if where is None else where.sum(axis)
    rarest = 1 / costs.shape[axis] if weights is None else weights.min() / weights.sum()

    def error(excess, inv_temp):
        terms = jnp.exp(-jnp.expand_dims(inv_temp, axis) * excess)
        mean = terms.sum(axis) / total if weights is None else terms @ (weights / weights.sum())
        return -jnp.log(mean) / inv_temp

    fixed = jax.lax.stop_gradient(excess)
    low = jnp.zeros_like(fixed.sum(axis))
    root = bisect(lambda x: error(fixed, x) <= tol, low, -jnp.log(rarest) / tol)

    @jax.custom_jvp
    def solved(excess, root):
        return root

    @solved.defjvp
    def _(primals, tangents):
        excess, root = primals
        slope = jax.jvp(lambda x: error(excess, x), (root,), (jnp.ones_like(root),))[1]
        return root, -jax.jvp(lambda x: error(x, root), (excess,), tangents[:1])[1] / slope

    return solved(excess, root)


def then_sort(threshold):
    def calibrate(*args, **options):
        roots = threshold(*args, **options).ravel()
        return jnp.sort(roots)[rank(roots) - 1]

    return calibrate


def grid_search(costs, tol):
    """The paper's rule on its 600 points. It counts where the paper sorts, which is faster."""
    grid = jnp.linspace(1, 1.5 * math.log(costs.shape[-1]) / tol, 600)
    excess = _excess(costs)
    covered = jax.lax.map(lambda x: jnp.sum(_error(excess, x) <= tol), grid)
    return grid[jnp.argmax(covered >= rank(costs))]


def rank(costs):
    return jsm.conformal_rank(len(costs), ALPHA)
