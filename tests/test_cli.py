import json
import pickle
import re
import subprocess
import sys
import zipfile

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jsoftmin as jsm
from jsoftmin._cli import main
from tests import oracle

COSTS = np.random.default_rng(0).integers(0, 40, (39, 5))
EXPECTED = np.sort(oracle.thresholds(COSTS, 4))[35]


@pytest.fixture
def calibrate(capsys):
    def run(*arguments):
        main(["calibrate", "--tol", "4", "--json", *map(str, arguments)])
        return json.loads(capsys.readouterr().out)

    return run


@pytest.fixture
def refusal(calibrate, capsys):
    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            calibrate(*arguments)
        output = capsys.readouterr()
        assert (stop.value.code, output.out, output.err.count("\n")) == (1, "", 1)
        return output.err

    return run


@pytest.fixture
def saved(tmp_path):
    def save(*arrays):
        paths = [tmp_path / f"{i}.npy" for i in range(len(arrays))]
        for path, array in zip(paths, arrays, strict=True):
            np.save(path, array)
        return paths

    return save


@pytest.mark.slow
def test_demo():
    command = [sys.executable, "-m", "jsoftmin", "demo"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    calibrated, worst, covered = map(float, re.findall(r"(?:inv_temp|coverage) +([\d.]+)", output))
    assert calibrated < 0.8 * worst
    assert_allclose(worst, np.log(20) / 0.06, 1e-4)
    assert_allclose(covered, 0.9, atol=0.015)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["f2", "f4", ">f4", "f8", ">f8", "g", "u1", ">i2", "i8", ">u8"])
def test_any_real_array(calibrate, tmp_path, dtype, order):
    np.save(tmp_path / "x.npy", np.array(COSTS, dtype, order=order))
    result = calibrate(tmp_path / "x.npy")
    assert_allclose(result.pop("inv_temp"), EXPECTED, 1e-4)
    assert_allclose(result.pop("worst_case"), np.log(5) / 4, 1e-4)
    assert result == {
        "rank": 36,
        "num_instances": 39,
        "is_fallback": False,
        "tol": 4,
        "alpha": 0.1,
        "rtol": None,
        "criterion": "error",
        "confidence": None,
        "dtype": "float32",
    }


@pytest.mark.parametrize("offset", [1e12, 2**62])
def test_a_large_offset_is_not_rounded_away(calibrate, tmp_path, offset):
    np.save(tmp_path / "x.npy", COSTS + offset)
    assert_allclose(calibrate(tmp_path / "x.npy")["inv_temp"], EXPECTED, 1e-4)
    assert_allclose(calibrate(tmp_path / "x.npy", "--float64")["inv_temp"], EXPECTED, 1e-10)
    np.save(tmp_path / "x.npy", (offset - COSTS).T)
    result = calibrate(tmp_path / "x.npy", "--maximize", "--axis", "0", "--float64")
    assert_allclose(result["inv_temp"], EXPECTED, 1e-10)


def test_the_default_result_is_safe_in_both_types(calibrate, saved, rng, dtype, capsys):
    costs = rng.random((1000, 10)) * 200
    inv_temp = calibrate(*saved(costs), "--tol", 0.1)["inv_temp"]
    assert jsm.coverage(costs, inv_temp, 0.1) >= 0.9
    assert np.mean(oracle.errors(costs, inv_temp) <= 0.1) >= 0.9
    main(["calibrate", str(*saved(costs)), "--tol", "0.1"])
    assert "float32 and float64" in capsys.readouterr().out


def test_bfloat16_as_jax_saves_it(calibrate, tmp_path):
    jnp.save(tmp_path / "x.npy", jnp.asarray(COSTS, jnp.bfloat16))
    assert_allclose(calibrate(tmp_path / "x.npy")["inv_temp"], EXPECTED, 1e-4)


def test_other_goals(calibrate, tmp_path):
    np.save(tmp_path / "x.npy", COSTS)
    result = calibrate(
        tmp_path / "x.npy", "--criterion", "regret", "--rtol", "0.1", "--confidence", "0.9"
    )
    expected = np.sort(jsm.threshold(COSTS, 4, rtol=0.1, criterion="regret"))[37]
    assert (result["rank"], result["worst_case"]) == (38, "inf")
    assert_allclose(result["inv_temp"], expected, 1e-4)


def test_archives(calibrate, tmp_path):
    np.savez_compressed(tmp_path / "one.npz", COSTS)
    np.savez(tmp_path / "two.npz", labels=np.array([{}]), costs=COSTS)
    assert_allclose(calibrate(tmp_path / "one.npz", "--float64")["inv_temp"], EXPECTED, 1e-10)
    result = calibrate(tmp_path / "two.npz", "--key", "costs", "--float64")
    assert_allclose(result["inv_temp"], EXPECTED, 1e-10)


def test_several_files_are_pooled_whatever_their_types(calibrate, saved, tmp_path):
    paths = saved(COSTS[0], COSTS[1:13].astype("f2").reshape(3, 4, 5), COSTS[13:20] + 2**62)
    np.savez(tmp_path / "rest.npz", np.asfortranarray(COSTS[20:], ">f4"))
    result = calibrate(*paths, tmp_path / "rest.npz", "--float64")
    assert (result["rank"], result["num_instances"]) == (36, 39)
    assert_allclose(result["inv_temp"], EXPECTED, 1e-10)


@pytest.mark.parametrize(("axis", "order"), [(0, "C"), (1, "F"), (2, "C"), (2, "F")])
def test_a_file_of_many_windows(calibrate, refusal, saved, rng, axis, order):
    rows = rng.random((3, 600, 5)) * 40
    costs = np.array(np.moveaxis(rows, -1, axis), order=order)
    expected = np.sort(oracle.thresholds(rows.reshape(-1, 5), 4))[1620]
    result = calibrate(*saved(costs), "--axis", axis, "--float64")
    assert_allclose(result["inv_temp"], expected, 1e-10)
    np.moveaxis(costs, axis, -1)[2, 555, 4] = np.nan
    message = refusal(*saved(np.zeros_like(costs), costs), "--axis", axis)
    assert "1.npy': costs has nan in instance (2, 555), candidate 4" in message


def test_files_of_different_widths(calibrate, refusal, saved):
    message = refusal(*saved(COSTS * np.nan, COSTS[:, :3]))
    assert re.search(r"1\.npy': .* 3 candidates.* have 5.*--max-candidates", message)
    options = "--max-candidates", 5, "--alpha", 0.5, "--float64"
    result = calibrate(*saved(COSTS[:9, :3], COSTS[9:]), *options)
    thresholds = [*oracle.thresholds(COSTS[:9, :3], 4), *oracle.thresholds(COSTS[9:], 4)]
    assert_allclose(result["inv_temp"], np.median(thresholds), 1e-10)


def test_a_file_given_twice_is_refused(refusal, saved, tmp_path):
    (path,) = saved(COSTS)
    (tmp_path / "link.npy").hardlink_to(path)
    assert re.search(r"link\.npy': the same file as .*0\.npy", refusal(path, tmp_path / "link.npy"))


def test_too_many_instances_are_refused_from_the_headers(refusal, tmp_path):
    for name in "ab":  # Sparse files, whose first cost would be refused if it were read.
        np.lib.format.open_memmap(tmp_path / name, "w+", "f2", (2**30, 1))[0] = np.nan
    assert "At most 2,147,483,646 instances" in refusal(tmp_path / "a", tmp_path / "b")


def test_the_command_imports_only_what_it_needs():
    code = "import sys, jsoftmin._cli; print(*sys.modules)"
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout
    heavy = {b"jsoftmin.experiments", b"matplotlib", b"optax", b"tabulate", b"tqdm"}
    assert not heavy & set(output.split())


def test_the_text_report_owns_up_to_a_fallback(tmp_path, capsys):
    np.save(tmp_path / "x.npy", COSTS)
    main(["calibrate", str(tmp_path / "x.npy"), "--tol", "4", "--alpha", "0.01"])
    assert "too few instances (39)" in capsys.readouterr().out


def test_the_text_report_owns_up_to_a_target_out_of_reach(saved, capsys):
    main(["calibrate", str(*saved(COSTS)), "--tol", "3", "--criterion", "entropy"])
    assert "out of reach" in capsys.readouterr().out


class Tripwire:
    def __reduce__(self):
        return pytest.fail, ("The file was unpickled.",)


def cut(save, keep):
    def write(file):
        save(file, COSTS)
        file.truncate(keep)

    return write


def flipped_bit(file):
    np.savez(file, np.zeros((2000, 5)))
    file.seek(70_000)
    file.write(b"\1")


def zip_of_text(file):
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("a.csv", "1,2")


@pytest.mark.parametrize(
    ("write", "options", "cause"),
    [
        (None, [], "No such file"),
        (lambda f: None, [], "file is empty"),
        (cut(np.save, 7), [], "truncated"),
        (cut(np.save, 40), [], "truncated"),
        (cut(np.save, 400), [], "truncated"),
        (cut(np.savez, 400), [], "truncated"),
        (flipped_bit, [], "damaged.*CRC"),
        (lambda f: f.write(b"\x93NUMPY\x09\0" + bytes(99)), [], "damaged.*version"),
        (lambda f: f.write(b"1,2\n3,4\n"), [], "not a .npy or .npz"),
        (lambda f: pickle.dump(Tripwire(), f), [], "not a .npy or .npz"),
        (zip_of_text, [], "not a .npz"),
        (lambda f: (np.save(f, COSTS), np.save(f, COSTS)), [], "several arrays"),
        (lambda f: np.save(f, COSTS), ["--criterion", "kl", "--rtol", "1"], "takes no rtol"),
        (lambda f: np.save(f, np.array([Tripwire()])), [], "Python objects"),
        (lambda f: np.savez(f, np.array([Tripwire()])), [], "Python objects"),
        (lambda f: np.save(f, [["a"]]), [], "non-numeric"),
        (lambda f: np.save(f, np.zeros(3, "f4,f4")), [], "non-numeric"),
        (lambda f: np.save(f, COSTS * 1j), [], "complex"),
        (lambda f: np.save(f, COSTS[:0]), [], "array is empty"),
        (lambda f: np.save(f, COSTS[..., None]), [], "length 1.*--axis"),
        (lambda f: np.save(f, COSTS * 1e300), [], "too large.*--float64"),
        (lambda f: np.save(f, 3.0), [], "a single number"),
        (lambda f: np.save(f, [[1, 2], [1, np.nan]]), [], "nan in instance 1"),
        (lambda f: np.savez(f), [], "archive is empty"),
        (
            lambda f: np.savez(f, **{"a\nb": COSTS, "c": COSTS}),
            [],
            r"ambiguous.*'a\\nb', 'c'.*--key",
        ),
        (lambda f: np.savez(f, a=COSTS), ["--key", "b"], "no array named 'b'"),
        (lambda f: np.save(f, COSTS), ["--key", "b"], "--key is for .npz"),
        (lambda f: np.save(f, COSTS), ["--alpha", "1"], "alpha must"),
        (lambda f: np.save(f, COSTS), ["--tol", "0"], "tol must"),
    ],
)
def test_bad_input_gets_one_line(refusal, tmp_path, write, options, cause):
    if write:
        with (tmp_path / "x").open("wb") as file:
            write(file)
    assert re.search(cause, refusal(tmp_path / "x", *options))
