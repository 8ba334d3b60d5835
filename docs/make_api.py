"""Writes docs/api/ from the docstrings, without importing the package: python docs/make_api.py"""

import re
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "docs" / "api"
NOTICE = "<!-- Written by `python docs/make_api.py`. Edit the docstrings, not this page. -->"
Entry = griffe.Object | griffe.Alias


def load_modules() -> list[griffe.Module]:
    """The package, then its public modules."""
    package = griffe.load("jsoftmin", search_paths=[ROOT], allow_inspection=False)
    return [package] + [package[name] for name in sorted(package.modules) if name[0] != "_"]


def entries(parent: Entry) -> Iterator[Entry]:
    """A module's `__all__`, with each class followed by its public methods and properties."""
    if parent.is_module:
        for name in parent.exports:
            yield parent[name]
            if parent[name].is_class:
                yield from entries(parent[name])
        return
    inherited = {name for base in public_bases(parent) for name in base.all_members}
    for name, member in parent.all_members.items():
        is_public = name[0] != "_" or name == "__call__"
        is_new = name in parent.members or name not in inherited
        if is_public and is_new and (member.is_function or "property" in member.labels):
            yield member


def public_bases(entry: Entry) -> list[griffe.Class]:
    """The bases of a class that have an entry of their own on its page."""
    return [base for base in entry.resolved_bases if base.name in entry.parent.exports]


def sections(entry: Entry) -> list[griffe.DocstringSection]:
    """The parts of a docstring."""
    if not entry.docstring:
        return []
    return entry.docstring.parse(
        "google", warnings=False, returns_multiple_items=False, returns_named_value=False
    )


def escape(text: str) -> str:
    """Markdown that shows `text` as it is, but for its code and *emphasis*."""
    kept = r"(^ {4}.*|``.+?``|`[^`]+`|(?<!\S)\*[a-z]+\*(?!\w))"
    parts = re.split(kept, text, flags=re.MULTILINE)
    special = r"[\\*<|~$]|(?<!\w)_|_(?!\w)|\](?=\()|^[>#+]"
    parts[::2] = [re.sub(special, r"\\\g<0>", part, flags=re.MULTILINE) for part in parts[::2]]
    return "".join(parts)


def signature(entry: Entry) -> str:
    """How an entry is called or defined, on one line if that fits."""
    if entry.is_attribute:
        text = entry.name + (f": {entry.annotation}" if entry.annotation else "")
        return text if entry.value is None else f"{text} = {entry.value}"
    parameters = [p for p in entry.parameters if p.name not in ("self", "cls")]
    if entry.is_class and "NamedTuple" in map(str, entry.bases):
        fields = [f for f in entry.attributes.values() if "property" not in f.labels]
        parameters = [
            griffe.Parameter(f.name, annotation=f.annotation, default=f.value) for f in fields
        ]
    items: list[str] = []
    for p in parameters:
        kind = p.kind and p.kind.name
        stars = {"var_positional": "*", "var_keyword": "**"}.get(kind, "")
        if kind == "keyword_only" and not any(item[0] == "*" for item in items):
            items.append("*")
        item = stars + p.name + (f": {p.annotation}" if p.annotation else "")
        items.append(item if stars or p.default is None else f"{item} = {p.default}")
    end = f") -> {entry.returns}" if entry.is_function else ")"
    start = f"class {entry.name}(" if entry.is_class else f"{entry.name}("
    line = start + ", ".join(items) + end
    return (
        line if len(line) <= 88 else "\n    ".join([start, *(f"{x}," for x in items)]) + f"\n{end}"
    )


def blocks(entry: Entry) -> Iterator[str]:
    """A docstring, as blocks of Markdown."""
    for section in sections(entry):
        kind = section.kind.value
        if kind == "text":
            yield escape(section.value)
        elif kind == "examples":
            for part, text in section.value:
                yield escape(text) if part.value == "text" else f"```pycon\n{text}\n```"
        elif kind == "returns":
            yield f"**Returns:** {escape(section.value[0].description)}"
        else:
            title = {"parameters": "Argument", "attributes": "Attribute", "raises": "Raises"}[kind]
            rows = [f"| {title} | Meaning |", "|---|---|"]
            for item in section.value:
                name = item.annotation if kind == "raises" else item.name
                meaning = re.sub(r"(?<!\\)\|", r"\|", escape(" ".join(item.description.split())))
                rows.append(f"| `{name}` | {meaning} |")
            yield "\n".join(rows)


def summary(entry: Entry) -> str:
    """The first line of a docstring, as a table's cell."""
    return escape(entry.docstring.lines[0]) if entry.docstring else ""


def page(module: griffe.Module) -> Iterator[str]:
    """A module's page, as blocks of Markdown."""
    yield f"# `{module.path}`"
    yield from blocks(module)
    rows = [f"| [`{n}`](#{anchor(module, n)}) | {summary(module[n])} |" for n in module.exports]
    yield "\n".join(["| Name | Summary |", "|---|---|", *rows])
    for entry in entries(module):
        name = entry.path.removeprefix(f"{module.path}.")
        yield f"{'###' if '.' in name else '##'} `{name}`"
        yield f"```python\n{signature(entry)}\n```"
        yield from blocks(entry)
        for base in public_bases(entry) if entry.is_class else ():
            yield f"It also has the members of [`{base.name}`](#{anchor(module, base.name)})."


def anchor(module: griffe.Module, name: str) -> str:
    """A heading's anchor. Those that differ only in case are numbered, from the second on."""
    headings = [module.path.replace(".", ""), *module.exports]
    repeats = [x for x in headings if x.lower() == name.lower()].index(name)
    return name.lower() + (f"-{repeats}" if repeats else "")


def pages(modules: list[griffe.Module]) -> dict[str, str]:
    """The text of each page, by file name."""
    rows = [f"| [`{m.path}`]({m.name}.md) | {summary(m)} |" for m in modules]
    index = [
        "# API reference",
        "`Values` in a signature is a number, a NumPy or JAX array, or nested lists. "
        "[Behaviour](../behaviour.md) has the symbols, shapes and edge cases.",
        "\n".join(["| Module | Summary |", "|---|---|", *rows]),
    ]
    texts = {"README.md": index} | {f"{m.name}.md": page(m) for m in modules}
    return {name: "\n\n".join([NOTICE, *text]) + "\n" for name, text in texts.items()}


if __name__ == "__main__":
    fresh = pages(load_modules())
    FOLDER.mkdir(exist_ok=True)
    for old in FOLDER.glob("*.md"):
        old.unlink()
    for name, text in fresh.items():
        (FOLDER / name).write_text(text, "utf-8", newline="\n")
