"""On large input most rows are never solved. The answer must still be the sorted threshold."""

import numpy as np
import pytest
from numpy import inf
from numpy.testing import assert_allclose

import jsoftmin as jsm
from tests.geometries import isolated, mixed

TOL = 0.1


def awkward_populations(rng, size, length, dtype):
    base, lone = mixed(rng, size, length, dtype), isolated(rng, size, length, dtype)
    ordered = base[np.argsort(jsm.threshold(base, TOL))]
    pick = rng.random((size, 1))
    yield "mixed", base
    yield "sorted", ordered
    yield "reversed", ordered[::-1]
    yield "periodic", np.where(np.arange(size)[:, None] % 64 == 0, lone, base)
    yield "identical", np.tile(ordered[size // 2], (size, 1))
    yield "three kinds", ordered[rng.choice([size // 3, size // 2, -1], size)]
    yield "all zero", base * dtype(1e-3)
    yield "barely above zero", base / np.float32(1e-3 + np.ptp(base, axis=1, keepdims=True)) * 0.4
    for share in (0.05, 0.1, 0.34, 1):
        yield f"{share} at the worst case", np.where(pick < share, lone, base)
    for share in (0.89, 0.9, 0.95):
        yield f"{share} zero", np.where(pick < share, 0, base)
    for share in (0.5, 0.99, 1):
        yield f"{share} empty", np.where(pick < share, inf, base)
    holes = np.where(rng.random(base.shape) < 0.02, inf, base * dtype(0.01))
    yield "infinite costs", holes


def assert_order_statistic(costs, tol, alpha, label, **options):
    result = jsm.calibrate(costs, tol, alpha, **options)
    reading = {name: x for name, x in options.items() if name != "criterion"}
    counted = np.isfinite(jsm.softmin(costs, inf, **reading))
    roots = np.sort(np.asarray(jsm.threshold(costs, tol, **options))[counted])
    roots = roots[::-1] if options.get("criterion") in ("kl", "ess", "entropy") else roots
    rank = jsm.conformal_rank(len(roots), alpha)
    assert (result.rank, result.num_instances) == (rank, len(roots)), label
    expected = np.append(roots, result.worst_case)[rank - 1]
    # Two programs may round a root differently, by the same amount in the error.
    # The other criteria are flatter at their roots, and have twice the error's evaluation noise.
    rounding = (128 if "criterion" in options else 16) * np.finfo(roots.dtype).eps
    assert_allclose(result.inv_temp, expected, rounding, rounding / TOL, err_msg=label)


@pytest.mark.slow_except("float32-8801x4")
@pytest.mark.parametrize("shape", [(700, 5), (8801, 4), (1801, 20), (41, 1000)])
def test_awkward_populations(shape, dtype, rng, small_tiles):
    check_populations(shape, dtype, rng)


@pytest.mark.slow
def test_awkward_populations_at_full_size(rng):
    check_populations((14_003, 20), np.float32, rng)


@pytest.mark.slow_except("float32-ess")
@pytest.mark.parametrize(
    ("criterion", "tol"), [("regret", 0.1), ("kl", 0.3), ("ess", 0.5), ("entropy", 1.5)]
)
def test_the_other_criteria(criterion, tol, dtype, rng, small_tiles):
    check_populations((2203, 8), dtype, rng, tol, criterion=criterion)


def check_populations(shape, dtype, rng, tol=TOL, **options):
    for name, costs in awkward_populations(rng, *shape, dtype):
        for alpha in (0.1, 0.5, 0.004, 0.999):
            assert_order_statistic(costs.astype(dtype), tol, alpha, f"{name}, α={alpha}", **options)


@pytest.mark.slow_except("mask")
@pytest.mark.parametrize("option", ["prior", "priors", "mask", "tols", "maximize", "unnormalized"])
def test_every_option(option, rng):
    costs = mixed(rng, 9_000, 30).reshape(90, 100, 30)
    tol = rng.uniform(0.05, 0.2, (90, 1)) if option == "tols" else TOL
    options = {
        "prior": {"weights": rng.random(30)},
        "priors": {"weights": rng.random((100, 30))},
        "mask": {"where": (rng.random(costs.shape) < 0.7) & (rng.random((90, 1, 1)) < 0.8)},
        "maximize": {"maximize": True},
        "unnormalized": {"normalize": False},
    }.get(option, {})
    for alpha in (0.1, 0.6):
        assert_order_statistic(costs, tol, alpha, option, **options)
