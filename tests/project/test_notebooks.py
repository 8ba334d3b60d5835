import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]


@pytest.fixture(params=sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def path(request):
    return request.param


@pytest.mark.slow
def test_it_runs(path, tmp_path, monkeypatch):
    for name in "IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR":
        monkeypatch.setenv(name, str(tmp_path))  # The user's kernels and profile play no part.
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    nbformat.validate(notebook)
    NotebookClient(notebook, timeout=600, force_raise_errors=True).execute(cwd=str(tmp_path))


def test_it_is_small_and_portable(path):
    assert path.stat().st_size < 200_000
    for cell in nbformat.read(path, as_version=4).cells:
        printed = "".join(output.get("text", "") for output in cell.get("outputs", []))
        assert not re.search(r"(?<![\w.])/(home|Users|root|tmp|usr)/", cell.source + printed)
        if cell.cell_type == "code":
            assert not re.search(r"(\.|import )_[a-z]", cell.source), "a private name"
