"""Runs the Python blocks of each page in order. A text block right after one is its output."""

import contextlib
import io
import multiprocessing
import re
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import jax
import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = re.compile(r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", re.DOTALL)
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if EXAMPLE.search(page.read_text("utf-8"))
]


@pytest.fixture(scope="module")
def interpreter():
    """A fresh Python. It has one CPU device, as a user's does, where the other tests have two."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


def outputs(blocks, name, folder):
    assert jax.device_count("cpu") == 1
    names, printed = {}, []
    with contextlib.chdir(folder), warnings.catch_warnings(action="error"):
        for code in blocks:
            with contextlib.redirect_stdout(io.StringIO()) as stdout:
                exec(compile(code, name, "exec"), names)
            printed.append(stdout.getvalue())
    return printed


@pytest.mark.slow_except("README.md", "behaviour.md", "scaling.md")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, interpreter, tmp_path):
    (tmp_path / "docs" / "images").mkdir(parents=True)
    blocks, documented = zip(*EXAMPLE.findall(page.read_text("utf-8")), strict=True)
    found = interpreter.submit(outputs, blocks, page.name, tmp_path).result()
    for printed, expected in zip(found, documented, strict=True):
        assert not expected or printed == expected
