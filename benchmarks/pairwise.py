"""`pairwise_softmin` of squared distances, beside dense JAX and OTT-JAX's batched point cloud.

Each peer is timed in its fastest form for the input. The gradient is in both clouds.
"""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np

import jsoftmin as jsm
from benchmarks import peers, timing

INV_TEMP = 30.0
OTT_BATCHES = 64, 256, 1024


def difference(a, b):
    return jnp.sum((a - b) ** 2)


def expanded(a, b):
    dot = functools.partial(jnp.dot, precision="highest")
    return dot(a, a) + dot(b, b) - 2 * dot(a, b)


CASES = [
    (2003, 8009, 3, difference),
    (40_009, 401, 3, difference),
    (307, 100_003, 3, difference),
    (2003, 8009, 64, expanded),
    (2003, 8009, 64, difference),
]
LARGE_CASES = [(2000, 100_000, 3, difference), (20_000, 100_000, 3, difference)]


def distance_forms(dimension):
    def broadcast(x, y):
        return jnp.sum((x[:, None] - y[None]) ** 2, -1)

    def matmul(x, y):
        products = jnp.matmul(x, y.T, precision="highest")
        return jnp.sum(x**2, 1)[:, None] + jnp.sum(y**2, 1) - 2 * products

    def by_coordinate(x, y):
        return sum((a[:, None] - b) ** 2 for a, b in zip(x.T, y.T, strict=True))

    return [matmul, broadcast, by_coordinate] if dimension <= 3 else [matmul]


def _dense_forms(dimension):
    def softmin(costs, x, y):
        return -jax.nn.logmeanexp(-INV_TEMP * costs(x, y), axis=1) / INV_TEMP

    return {form.__name__: functools.partial(softmin, form) for form in distance_forms(dimension)}


def _ott_forms(n):
    if not peers.is_installed("ott"):
        return {}
    from jax.interpreters import batching
    from ott.geometry.pointcloud import PointCloud

    # OTT-JAX 0.6.0 passes this as `is_leaf`, and JAX has removed it. It was false for arrays.
    if not hasattr(batching, "is_vmappable"):
        batching.is_vmappable = lambda _: False

    def softmin(batch_size, x, y):
        cloud, zeros = PointCloud(x, y, batch_size=batch_size), (jnp.zeros(len(a)) for a in (x, y))
        with jax.default_matmul_precision("highest"):
            values, _ = cloud.apply_lse_kernel(*zeros, 1 / INV_TEMP, axis=1)
        return np.log(len(y)) / INV_TEMP - values

    sizes = [size * (4 if n > 10_000 else 1) // (8 if n < 1000 else 1) for size in OTT_BATCHES]
    return {f"batch {size}": functools.partial(softmin, size) for size in sizes}


def _with_gradient(softmin):
    return jax.value_and_grad(lambda x, y: softmin(x, y).mean(), (0, 1))


def _once(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def _fastest(forms, clouds, expected):
    """The name, call and temporary bytes of the fastest form. All must agree with ours."""
    trials = []
    for name, form in forms.items():
        call, _, temporary = timing.compile_timed(form, *clouds)
        for a, b in zip(jax.tree.leaves(call()), jax.tree.leaves(expected), strict=True):
            np.testing.assert_allclose(a, b, 0, 1e-3 * np.abs(b).max(), err_msg=name)
        trials.append((min(_once(call), _once(call)), name, call, temporary))
    return min(trials)[1:]


def _row(case, job, with_peers):
    n, m, dimension, cost = case
    rng = np.random.default_rng(0)
    scale = np.float32(np.sqrt(3 / dimension))
    clouds = jax.device_put([scale * rng.random((size, dimension), np.float32) for size in (n, m)])
    wrap = _with_gradient if job == "gradient" else lambda f: f
    ours = wrap(lambda x, y: jsm.pairwise_softmin(cost, x, y, INV_TEMP))
    call, _, temporary = timing.compile_timed(ours, *clouds)
    expected = jax.block_until_ready(call())
    assert all(np.isfinite(x).all() for x in jax.tree.leaves(expected))

    families = {"dense": _dense_forms(dimension), "OTT": _ott_forms(n)} if with_peers else {}
    best = {
        family: _fastest({name: wrap(f) for name, f in forms.items()}, clouds, expected)
        for family, forms in families.items()
        if forms
    }
    seconds = timing.race({"ours": call, **{family: x[1] for family, x in best.items()}})
    row = {"input": f"{n}x{m}, {dimension}-D {cost.__name__}", "job": job}
    row |= {"ms": 1e3 * seconds["ours"], "temp MB": temporary / 1e6}
    for family, (name, _, theirs) in best.items():
        row[f"vs {family}"] = seconds[family] / seconds["ours"]
        row |= {f"{family} form": name, f"{family} MB": theirs / 1e6}
    return row


def measure():
    for case in CASES:
        for job in "value", "gradient":
            yield _row(case, job, with_peers=True)
    for case in LARGE_CASES:
        yield _row(case, "gradient", with_peers=False)
