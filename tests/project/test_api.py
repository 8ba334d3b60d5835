"""The public surface. `make docs` checks the links, and that documented arguments exist."""

import subprocess
import sys
from pathlib import Path

import griffe
import pytest

import jsoftmin

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def modules():
    """The package and its public modules, read but not imported."""
    package = griffe.load("jsoftmin", search_paths=[ROOT], allow_inspection=False)
    return [package, *(x for name, x in package.modules.items() if name[0] != "_")]


def test_every_public_name_has_a_docstring(modules):
    exported = [module[name] for module in modules for name in module.exports]
    methods = [
        member
        for entry in exported
        if entry.is_class
        for name, member in entry.all_members.items()
        if name[0] != "_" or name == "__call__"
        if member.is_function or "property" in member.labels
    ]
    entries = [*modules, *exported, *methods]
    assert {"jsoftmin.softmin", "jsoftmin.nnx.SoftMin.calibrate"} <= {e.path for e in entries}
    assert [e.path for e in entries if not (e.docstring and e.docstring.value)] == []


def test_every_name_without_an_underscore_is_exported(modules):
    defined = [x for m in modules for x in m.members.values() if not x.is_alias and not x.is_module]
    public = [x for x in defined if x.name[0] != "_" and not x.is_attribute]
    assert [x.path for x in public if x.name not in x.parent.exports] == []


def test_the_top_level_is_small():
    assert len(jsoftmin.__all__) < 25


def test_import_loads_no_framework_and_a_topic_module_loads_on_first_use():
    code = "import sys, jsoftmin as j; print(*sys.modules); print(j.rl.__name__, hasattr(j, 'max'))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    loaded, used = printed.splitlines()
    assert not {"flax", "equinox", "optax", "matplotlib"} & set(loaded.split())
    assert used == "jsoftmin.rl False"
