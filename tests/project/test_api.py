"""The public surface, its reference pages, the docs' links and the direction of imports."""

import ast
import collections
import graphlib
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import jsoftmin

ROOT = Path(__file__).parents[2]
API = runpy.run_path(str(ROOT / "docs" / "make_api.py"))
MARKDOWN = MarkdownIt("commonmark").enable(["table", "strikethrough"])


@pytest.fixture(scope="module")
def modules():
    return API["load_modules"]()


@pytest.fixture(scope="module")
def entries(modules):
    return [*modules, *(entry for module in modules for entry in API["entries"](module))]


def test_pages_are_fresh(modules):
    fresh = API["pages"](modules)
    stored = {page.name: page.read_text("utf-8") for page in API["FOLDER"].glob("*.md")}
    stale = sorted(name for name in fresh | stored if fresh.get(name) != stored.get(name))
    assert not stale, "Refresh docs/api with: python docs/make_api.py"


def test_every_public_name_has_a_docstring(entries):
    assert {"jsoftmin.softmin", "jsoftmin.nnx.SoftMin.calibrate"} <= {e.path for e in entries}
    assert [e.path for e in entries if not (e.docstring and e.docstring.value)] == []


def test_every_name_without_an_underscore_is_exported(modules):
    defined = [x for m in modules for x in m.members.values() if not x.is_alias and not x.is_module]
    public = [x for x in defined if x.name[0] != "_" and not x.is_attribute]
    assert [x.path for x in public if x.name not in x.parent.exports] == []


def test_documented_arguments_are_parameters(entries):
    unknown = [
        f"{entry.path}({item.name})"
        for entry in entries
        for section in API["sections"](entry)
        if section.kind.value == "parameters"
        for item in section.value
        if item.name not in entry.parameters
    ]
    assert unknown == []


def shown(inline):
    """The text that a reader sees."""
    return "".join(" " if x.type == "softbreak" else x.content for x in inline.children)


@pytest.mark.parametrize(
    "text", ["λ* and V* are |a| or |b|", "a <b> c", "_x_ [w](y) \\{", "~a~~b~~", "a\n> b"]
)
def test_docstring_text_stays_text(text):
    _, inline, _ = MARKDOWN.parse(API["escape"](text))
    assert {x.type for x in inline.children} <= {"text", "softbreak"}
    assert shown(inline) == text.replace("\n", " ")


def test_the_top_level_is_small():
    assert len(jsoftmin.__all__) < 25


def test_import_loads_no_framework():
    code = "import sys, jsoftmin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert not {"flax", "equinox", "optax", "matplotlib"} & set(loaded)


def test_a_topic_module_loads_on_first_use():
    code = "import jsoftmin as jsm; print(jsm.rl.__name__, hasattr(jsm, 'softmax'))"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert printed.split() == ["jsoftmin.rl", "False"]


def anchors(tokens):
    """The anchors of a page's headings, as Git hosts name them."""
    titles = [shown(tokens[i + 1]) for i, x in enumerate(tokens) if x.type == "heading_open"]
    counts = collections.Counter(
        re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles
    )
    return {f"{name}-{i}" if i else name for name, count in counts.items() for i in range(count)}


def test_links_resolve(monkeypatch):
    monkeypatch.setattr(MARKDOWN, "normalizeLink", str)
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]
    parsed = {page.resolve(): MARKDOWN.parse(page.read_text("utf-8")) for page in pages}
    targets = {page: anchors(tokens) for page, tokens in parsed.items()}
    broken = []
    for page, tokens in parsed.items():
        for x in (child for token in tokens for child in token.children or ()):
            link = x.attrGet("href") or x.attrGet("src")
            if link and not re.match(r"\w+:", link):
                path, _, anchor = link.partition("#")
                target = (page.parent / path).resolve() if path else page
                if not target.exists() or (anchor and anchor not in targets.get(target, ())):
                    broken.append(f"{page.name}: {link}")
    assert broken == []


@pytest.fixture(scope="module")
def imports():
    """The modules of the package that each one imports, inside functions too."""
    files = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in ROOT.glob("jsoftmin/**/*.py")
    }
    graph = {name: set() for name in files}
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                graph[name] |= {x.name for x in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{name} has a relative import."
                paths = (f"{node.module}.{x.name}" for x in node.names)
                graph[name] |= {x if x in files else node.module for x in paths}
    return {name: imported & files.keys() for name, imported in graph.items()}


def test_imports_have_no_cycle(imports):
    graphlib.TopologicalSorter(imports).prepare()


def test_the_core_imports_no_topic_module(imports):
    command_line = {"jsoftmin.__main__", "jsoftmin._cli", "jsoftmin._file_batches"}
    core = {name for name in imports if name.startswith("jsoftmin._")} - command_line
    assert {name: imports[name] - core for name in core if imports[name] - core} == {}
