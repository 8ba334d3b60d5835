import io
import itertools
import json
import math
import os
import pickle
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose

import jsoftmin as jsm
from jsoftmin.batches import Batch, PartialCalibration, _blocks, _scores
from tests import oracle

FIXTURES = Path(__file__).parent / "fixtures"
TOL = 0.1
COSTS = np.random.default_rng(0).random((1500, 5), np.float32)
THRESHOLDS = oracle.thresholds(COSTS, TOL)
CUTS = [1, 1, 40, 1200]


def kth(scores, alpha=0.1):
    return np.sort(scores)[math.ceil((1 - Fraction(str(alpha))) * (len(scores) + 1)) - 1]


def partial_of(*batches, tol=TOL, **settings):
    partial = PartialCalibration(tol, **settings)
    partial.extend(batches)
    return partial


def assert_same(result, expected):
    assert [(x.dtype, x.shape) for x in result] == [(x.dtype, x.shape) for x in expected]
    chex.assert_trees_all_equal(result[1:], expected[1:])
    assert_allclose(result.inv_temp, expected.inv_temp, 200 * np.finfo(result.inv_temp.dtype).eps)


def test_it_is_the_order_statistic_on_the_safe_side(dtype):
    costs = COSTS.astype(dtype)
    costs[::7] = np.inf
    kept = np.delete(np.arange(len(costs)), np.s_[::7])
    result = jsm.calibrate_batches(iter([[], *np.split(costs, CUTS)]), TOL)
    assert_same(result, jsm.calibrate(costs, TOL))
    assert_allclose(result.inv_temp, kth(THRESHOLDS[kept]), 1e-4 if dtype is np.float32 else 1e-12)
    assert np.sum(oracle.errors(costs[kept], result.inv_temp) <= TOL) >= result.rank == 1158


@given(st.lists(st.integers(0, 1500), min_size=1, max_size=5), st.integers(1, 99), st.randoms())
def test_cuts_and_the_order_of_merging_do_not_matter(cuts, percent, random):
    size, alpha = max(cuts), percent / 100
    parts = [partial_of(x) for x in np.split(COSTS[:size], sorted(cuts))]
    random.shuffle(parts)
    while len(parts) > 1:
        last = parts.pop()
        random.choice(parts).merge(last)
    result = parts[0].finish(alpha)
    assert (result.num_instances, result.is_fallback) == (size, percent * (size + 1) < 100)
    expected = np.log(5) / TOL if result.is_fallback else kth(THRESHOLDS[:size], alpha)
    assert_allclose(result.inv_temp, expected, 1e-4, 1e-3)


@pytest.mark.slow_except("criterion", "weights")
@pytest.mark.parametrize(
    "options",
    [
        {"rtol": 0.3, "criterion": "regret", "tol": None},
        {"criterion": "ess", "tol": 0.5, "confidence": 0.9, "alpha": 0.2},
        {"normalize": False, "maximize": True},
        {"weights": [1, 2, 0, 4, 5]},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_keywords_of_calibrate(options):
    options = {"tol": TOL} | options
    result = jsm.calibrate_batches(np.split(COSTS, CUTS), **options)
    assert_same(result, jsm.calibrate(COSTS, **options))


def test_arguments_by_instance(rng):
    where, weights = rng.random(COSTS.shape) < 0.6, rng.random(COSTS.shape)
    tol, rtol = rng.uniform(0.05, 0.2, (2, len(COSTS)))
    weights[0] = 0  # The whole of the first batch.
    whole = Batch(np.where(where, COSTS, np.nan), where, weights, tol, rtol)
    parts = zip(*(np.split(x, CUTS) for x in whole[:5]), strict=True)
    expected = jsm.calibrate(**whole._asdict())
    assert expected.num_instances < len(COSTS)
    assert_same(jsm.calibrate_batches(itertools.starmap(Batch, parts)), expected)


def test_one_batch_with_its_own_tolerance_voids_the_worst_case():
    partial = partial_of(COSTS[:2])
    assert_allclose(partial.finish().inv_temp, np.log(5) / TOL, 1e-4)
    partial.merge(partial_of(Batch(COSTS[2:4], tol=0.01)))
    partial.add(COSTS[4:6])
    assert partial.finish().inv_temp == partial.finish().worst_case == np.inf


@pytest.mark.parametrize(("axis", "order"), list(itertools.product([0, 1, -1], "CF")))
def test_a_single_array_is_one_batch(tmp_path, axis, order):
    costs = np.array(np.moveaxis(COSTS.reshape(60, 25, 5), -1, axis), ">f4", order=order)
    np.save(tmp_path / "x.npy", costs)
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    result = jsm.calibrate_batches(mapped, TOL, axis=axis)
    assert result.num_instances == 1500
    assert_allclose(result.inv_temp, kth(THRESHOLDS), 1e-4)

    np.moveaxis(costs, axis, -1)[47, 21, 3] = np.nan
    with pytest.raises(ValueError, match=r"nan in instance \(47, 21\), candidate 3"):
        jsm.calibrate_batches(costs, TOL, axis=axis)


class OnDisk:
    """What h5py and Zarr offer: a shape, a type and slices."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.reads = array, array.shape, array.dtype, []

    def __getitem__(self, index):
        self.reads.append(self.array[index].size)
        return self.array[index]


def test_every_kind_of_batch():
    lazy = OnDisk(COSTS[100:])
    batches = [COSTS[0], COSTS[1:9].tolist(), jnp.asarray(COSTS[9:100]), lazy]
    assert_allclose(jsm.calibrate_batches(batches, TOL).inv_temp, kth(THRESHOLDS), 1e-4)
    assert max(lazy.reads) < sum(lazy.reads) == lazy.array.size

    rounded = COSTS.astype(jnp.bfloat16)
    expected = kth(oracle.thresholds(rounded.astype(float), TOL))
    assert_allclose(jsm.calibrate_batches([rounded], TOL).inv_temp, expected, 1e-4)


def test_sharded_batches_are_solved_where_they_lie(monkeypatch):
    seen, solve = [], _scores._solve
    monkeypatch.setattr(_scores, "_solve", lambda *x: seen.append(x[0].costs) or solve(*x))
    monkeypatch.setattr("jsoftmin.batches._partial._DEVICE_SHAPES", 1)
    mesh = jax.make_mesh((2,), "i", devices=jax.devices("cpu"))
    sharding = NamedSharding(mesh, PartitionSpec("i"))
    batches = [jax.device_put(x, sharding) for x in np.split(COSTS, [600, 900])]
    assert_allclose(jsm.calibrate_batches(batches, TOL).inv_temp, kth(THRESHOLDS), 1e-4)
    assert [len(x.devices()) for x in seen] == [2, 1, 2]


def test_a_reused_buffer():
    raw = np.zeros(512 * 5 + 16, np.float32)
    buffer = raw[-raw.ctypes.data % 64 // 4 :][: 512 * 5].reshape(512, 5)  # JAX aliases this.

    def batches():
        for start in (0, 512):
            buffer[:] = COSTS[start : start + 512]
            yield buffer
            buffer[:] = np.nan

    assert_allclose(jsm.calibrate_batches(batches(), TOL).inv_temp, kth(THRESHOLDS[:1024]), 1e-4)


def test_ragged_batches():
    batches = [COSTS[:700, :3], COSTS[700:]]
    with pytest.raises(ValueError, match=r"batch 1: .* 5 candidates.* have 3.*max_candidates"):
        jsm.calibrate_batches(batches, TOL)
    with pytest.raises(ValueError, match=r"batch 1: .* 5 candidates.*max_candidates is 4"):
        jsm.calibrate_batches([np.zeros((0, 3)), COSTS], TOL, max_candidates=4)
    result = jsm.calibrate_batches(batches, TOL, 0.4, max_candidates=5)
    thresholds = [*oracle.thresholds(batches[0], TOL), *THRESHOLDS[700:]]
    assert_allclose(result.inv_temp, kth(thresholds, 0.4), 1e-4)
    fallback = jsm.calibrate_batches([COSTS[:2, :2]], TOL, max_candidates=5)
    assert_allclose(fallback.inv_temp, np.log(5) / TOL, 1e-4)


def test_working_types_do_not_mix():
    with jax.enable_x64():
        double = partial_of(COSTS.astype(float))
        with pytest.raises(ValueError, match=r"in float32, and earlier ones were in float64"):
            double.add(COSTS)
    with pytest.raises(ValueError, match=r"dtype \('float32' here, 'float64' there\)"):
        partial_of(COSTS).merge(double)
    with pytest.raises(ValueError, match="enable_x64"):
        double.finish()


def test_no_instances():
    result = jsm.calibrate_batches([COSTS[:0]], TOL)
    assert (result.rank, result.num_instances, result.is_fallback) == (1, 0, True)
    assert_allclose(result.inv_temp, np.log(5) / TOL, 1e-4)


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_bad_cost_is_named_and_loses_nothing(bad):
    costs = COSTS.copy()
    costs[1400, 2] = bad
    partial = PartialCalibration(TOL)
    with pytest.raises(ValueError, match=f"batch 1: costs has {bad} in instance 1300, candidate 2"):
        partial.extend(np.split(costs, [100]))
    assert partial.num_instances == 100
    partial.add(COSTS[100:])
    assert_same(partial.finish(), partial_of(COSTS).finish())


def test_threads_lose_no_batch():
    partial, batches = PartialCalibration(TOL), np.split(COSTS, 10)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(partial.add, batches))
    assert partial.num_instances == len(COSTS)
    assert_allclose(partial.finish().inv_temp, kth(THRESHOLDS), 1e-4)


def test_groups_and_sample_weights_are_merged_and_saved(tmp_path, rng):
    groups, ratios = rng.integers(2, size=len(COSTS)), rng.random(len(COSTS)) * 1e-200
    first, second = (
        partial_of(Batch(COSTS[i], groups=groups[i], sample_weight=ratios[i]), num_groups=2)
        for i in (np.s_[:40], np.s_[40:])
    )
    first.save(tmp_path / "x")
    second.merge(PartialCalibration.load(tmp_path / "x"))
    options = {"groups": groups, "num_groups": 2, "sample_weight": ratios, "test_weight": 1e-200}
    assert_same(second.finish(test_weight=1e-200), jsm.calibrate(COSTS, TOL, **options))
    with pytest.raises(ValueError, match="sample_weight and test_weight go together"):
        second.finish()
    with pytest.raises(ValueError, match="groups and num_groups go together"):
        second.add(COSTS)
    with pytest.raises(ValueError, match="only some batches"):
        second.add(Batch(COSTS, groups=0))


def test_an_interrupt_leaves_whole_batches():
    def interrupt(_):
        raise KeyboardInterrupt

    partial = partial_of(COSTS[:100])
    with pytest.raises(KeyboardInterrupt):
        partial.add(COSTS[100:], on_read=interrupt)
    assert_allclose(partial.finish().inv_temp, kth(THRESHOLDS[:100]), 1e-4)


def never_read():
    pytest.fail("A batch was read before the arguments were checked.")
    yield


LATE = np.where(np.arange(1500) == 1300, -1.0, 1.0)


@pytest.mark.parametrize(
    ("batches", "options", "kind", "message"),
    [
        (never_read(), {"alpha": 1}, ValueError, "alpha must"),
        (never_read(), {"confidence": 95}, ValueError, "confidence must"),
        (never_read(), {"tol": -1}, ValueError, "tol must be positive"),
        (never_read(), {"tol": [1, 2]}, ValueError, r"scalar.*Batch\(costs, tol="),
        (never_read(), {"criterion": "mse"}, ValueError, "criterion must"),
        (never_read(), {"weights": [1, -1]}, ValueError, "weights must be finite"),
        (never_read(), {"weights": [1, 1], "max_candidates": 3}, ValueError, "weights has shape"),
        (never_read(), {"max_candidates": 0}, ValueError, "at least 1"),
        (never_read(), {"max_candidates": 2.5}, TypeError, "a static integer"),
        ([Batch(COSTS, sample_weight=1)], {}, ValueError, "batch 0: .*test_weight"),
        ([], {}, ValueError, "no batches"),
        ("costs.npy", {}, TypeError, "mmap_mode"),
        ([COSTS], {"tol": None}, ValueError, "tol is required"),
        ([COSTS], {"axis": 2}, ValueError, r"batch 0: axis=2 .* \(1500, 5\)"),
        ([COSTS * 1j], {}, TypeError, "batch 0: costs must hold real"),
        ([(COSTS, COSTS > 0.5)], {}, TypeError, r"tuple of arrays.*Batch\(costs, where"),
        ([np.ma.masked_less(COSTS, 0.5)], {}, TypeError, "masked array"),
        ([[0, np.nan]], {}, ValueError, "nan in instance 0, candidate 1"),
        ([Batch(COSTS, COSTS)], {}, TypeError, "where must be Boolean"),
        ([Batch(COSTS, COSTS[:9] > 0)], {}, ValueError, r"where has shape \(9, 5\)"),
        ([Batch(COSTS, tol=LATE)], {}, ValueError, r"tol must .* index \[1300\]"),
        ([Batch(COSTS, weights=LATE[:, None])], {}, ValueError, r"index \[1300, 0\]"),
    ],
)
def test_bad_arguments(batches, options, kind, message):
    with pytest.raises(kind, match=message):
        jsm.calibrate_batches(batches, **{"tol": TOL} | options)


def test_tracing_is_refused():
    with pytest.raises(TypeError, match=r"concrete.*jsm\.calibrate"):
        jax.jit(lambda costs: jsm.calibrate_batches([costs], TOL))(COSTS)


@pytest.mark.parametrize(
    "change",
    [
        {"tol": 0.2},
        {"rtol": 0.2},
        {"weights": [1, 2, 3, 4, 5]},
        {"maximize": True},
        {"criterion": "regret"},
        {"normalize": False},
        {"max_candidates": 6},
    ],
    ids=lambda change: next(iter(change)),
)
def test_merging_names_the_difference(change):
    name = next(iter(change)).replace("max_c", "num_c")
    with pytest.raises(ValueError, match=rf"differ in {name}\b"):
        partial_of(COSTS[:9]).merge(PartialCalibration(**{"tol": TOL} | change))


def test_merging_never_counts_an_instance_twice(tmp_path):
    blank = pickle.dumps(PartialCalibration(TOL))
    total, first, second = (pickle.loads(blank) for _ in range(3))
    first.add(COSTS[:9])
    first.save(tmp_path / "first")
    second.add(COSTS[9:20])
    for part in (first, pickle.loads(blank), second):
        total.merge(part)
    for again in (total, second, PartialCalibration.load(tmp_path / "first")):
        with pytest.raises(ValueError, match="twice"):
            total.merge(again)
    assert (total.num_instances, first.num_instances) == (20, 9)


@pytest.mark.slow
def test_compiles_are_bounded(rng):
    compiles = []

    def listen(event, *_, **__):
        compiles.extend([event] * event.endswith("backend_compile_duration"))

    costs = rng.random((2100, 7), np.float32)
    batches = [wrap(costs[:n]) for n in range(0, 2100, 23) for wrap in (np.array, jax.device_put)]
    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        partial = PartialCalibration(0.123)
        for alpha, batch in zip(np.linspace(0.01, 0.5, len(batches)), batches, strict=True):
            partial.add(batch)
            partial.finish(alpha)
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert 1 <= len(compiles) <= 3
    assert len({_blocks._block_rows(int(1.1**i), 7) for i in range(220)}) == 4


@pytest.mark.slow
def test_counts_are_exact_past_2_to_the_24_in_few_bytes():
    # Rows of no spread cost the solver nothing, and the few others decide the answer.
    flat, few = 2**24 + 1, COSTS[:20, :2] * 0.1 + np.float32([0, 0.3])
    partial = partial_of(few, np.zeros((2**19, 2), np.float32))
    tracemalloc.start()
    try:
        partial.add(np.broadcast_to(np.float32(0), (flat - 2**19, 2)))
        tracemalloc.reset_peak()  # The blocks being solved are not what is measured.
        result = partial.finish(Fraction(8, flat + 21))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (int(result.num_instances), int(result.rank)) == (flat + 20, flat + 13)
    assert_allclose(result.inv_temp, np.sort(oracle.thresholds(few, TOL))[12], 1e-4)
    # The first 2**19 thresholds were stored before tracing began.
    assert 4 * (flat - 2**19) < peak < 5 * flat


def test_too_many_instances_are_refused_unread():
    half = OnDisk(np.broadcast_to(np.float32(0), (2**30, 5)))
    with pytest.raises(ValueError, match="At most 2,147,483,646 instances"):
        jsm.calibrate_batches([half, half], TOL)
    whole = OnDisk(np.broadcast_to(np.float32(0), (2**31 - 10, 5)))
    with pytest.raises(ValueError, match=r"batch 1: At most .* got 2,147,483,647"):
        jsm.calibrate_batches(iter([COSTS[:9], whole]), TOL)
    assert half.reads == whole.reads == []


@pytest.mark.parametrize(("is_terminal", "progress"), [(True, True), (True, False), (False, True)])
def test_progress(monkeypatch, capsys, is_terminal, progress):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda _: is_terminal})()
    monkeypatch.setattr(sys, "stderr", screen)
    jsm.calibrate_batches(np.split(COSTS, CUTS), TOL, progress=progress)
    assert "/1.50k" in screen.getvalue() if is_terminal and progress else not screen.getvalue()
    assert not capsys.readouterr().out


def test_saving_and_resuming(tmp_path, dtype):
    costs, path = COSTS.astype(dtype), tmp_path / "partial"
    partial = PartialCalibration(TOL)
    for batch in np.split(costs, CUTS):
        partial.save(path)
        partial = PartialCalibration.load(path)
        partial.add(batch)
    assert_same(partial.finish(), partial_of(costs).finish())
    assert os.listdir(tmp_path) == ["partial"]
    with pytest.raises(ValueError, match="earlier ones have 5"):
        partial.add(costs[:, :3])


def test_saving_keeps_every_setting(tmp_path):
    partial = PartialCalibration(
        np.inf, rtol=0.2, maximize=True, criterion="regret", normalize=False, max_candidates=5
    )
    partial.save(tmp_path / "x")
    assert repr(PartialCalibration.load(tmp_path / "x")) == repr(partial)
    partial_of(Batch(COSTS[:2], tol=0.2), max_candidates=5).save(tmp_path / "x")
    loaded = PartialCalibration.load(tmp_path / "x")
    loaded.add(COSTS[:2, :3])
    assert loaded.finish().worst_case == np.inf


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    partial_of(COSTS[:9]).save(tmp_path / "x")
    partial = partial_of(COSTS[:20])
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        partial.save(tmp_path / "x")
    assert os.listdir(tmp_path) == ["x"]
    assert PartialCalibration.load(tmp_path / "x").num_instances == 9
    partial.add(COSTS[20:])
    assert_allclose(partial.finish().inv_temp, kth(THRESHOLDS), 1e-4)


def test_saving_keeps_a_link_and_a_mode(tmp_path):
    (tmp_path / "x").touch(0o600)
    (tmp_path / "link").symlink_to("x")
    partial_of(COSTS[:9]).save(tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert (tmp_path / "x").stat().st_mode & 0o777 == 0o600
    assert PartialCalibration.load(tmp_path / "x").num_instances == 9


def test_files_of_version_2_still_load():
    # It holds [0, gap / 50] for gap from 1 to 19, in groups gap % 2, with weights 2.
    result = PartialCalibration.load(FIXTURES / "partial-v2.npz").finish(0.2, test_weight=2)
    expected = oracle.thresholds(np.array([[0, 16 / 50], [0, 17 / 50]]), 0.1)
    assert_allclose(result.inv_temp, expected, 1e-4)


def test_version_1_keeps_its_meaning_of_an_infinite_cost(tmp_path):
    PartialCalibration.load(FIXTURES / "partial-v1-kl.npz").save(tmp_path / "x")
    old = PartialCalibration.load(tmp_path / "x")
    with pytest.raises(ValueError, match="format 1"):
        old.merge(PartialCalibration(0.1, criterion="kl"))
    old.add([[0, np.inf]] * 100)  # With the infinite cost masked, every λ will do.
    assert old.finish(0.5).inv_temp == np.inf


def test_files_of_version_1_still_load():
    # Both hold the instances [0, gap / 50] for gap from 1 to 19, at a tolerance of 0.1.
    result = PartialCalibration.load(FIXTURES / "partial-v1.npz").finish()
    assert (result.rank, result.num_instances) == (18, 19)
    expected = oracle.Instance([0, 18 / 50], [1, 3]).threshold(0.1)
    assert_allclose(result[:2], [float(expected), np.log(4) / 0.1], 1e-4)

    inv_temp = PartialCalibration.load(FIXTURES / "partial-v1-kl.npz").finish().inv_temp
    gibbs = oracle.floats(oracle.Instance([0, 18 / 50]).gibbs(inv_temp))
    assert_allclose(gibbs @ np.log(2 * gibbs), 0.1, 1e-4)


def rewritten(scores=None, **changes):
    with np.load(FIXTURES / "partial-v1.npz") as stored:
        header = json.dumps(json.loads(stored["header"].item()) | changes).encode()
        scores = stored["scores"] if scores is None else scores
    np.savez(file := io.BytesIO(), header=header, scores=scores)
    return file.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (rewritten()[:-30], "damaged"),
        (rewritten(np.float32([1.5] * 9)).replace(b"\xc0?", b"\xc1?", 1), "damaged.*CRC"),
        (rewritten(np.ones(6000, "f4")).replace(b"(6000,)", b"(2000,)"), "damaged.*CRC"),
        (pickle.dumps([1]), "not a saved"),
        (rewritten(format="other"), "not a saved"),
        (rewritten(version=3), "version 3.*Upgrade"),
        (rewritten(settings={"tol": -1}), "damaged.*tol must"),
        (rewritten(np.float32([1, np.nan])), "damaged"),
        (rewritten(np.ones(3)), "damaged"),
        (rewritten(np.array([{}])), "damaged.*allow_pickle"),
    ],
    ids=range(11),
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "x").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        PartialCalibration.load(tmp_path / "x")
