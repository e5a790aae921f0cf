"""Runs the manual as its reader would: each page's Python examples, the notebook, and the site's build."""

import html
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxattn
from jaxattn import layers, ops, retrofit, tasks, testing, tuning
from jaxattn.layers.mixer import MIXERS
from tests.models import KINDS, tiny_layer

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page.read_text() for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = {name: re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE) for name, text in PAGES.items()}


@pytest.fixture(scope="module")
def readers_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("reader")


@pytest.fixture(autouse=True)
def in_readers_folder(readers_folder, monkeypatch):
    monkeypatch.chdir(readers_folder)
    monkeypatch.syspath_prepend(readers_folder)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    yield
    sys.modules.pop("moving_average", None)
    MIXERS.pop("moving-average", None)
    sys.modules.pop("moba", None)
    MIXERS.pop("moba", None)
    tasks.TASKS.pop("echo", None)


def run_examples(page, count=None):
    """In order, and in one namespace. One that starts with a file's name is saved, for the next to import."""
    namespace = {"__name__": "__main__"}
    for number, example in enumerate(EXAMPLES[page][:count], start=1):
        if file := re.match(r"# (\w+\.py)\n", example):
            Path(file[1]).write_text(example)
        else:
            exec(compile(example, f"{page}, example {number}", "exec"), namespace)


@pytest.mark.parametrize("page", [name for name in PAGES if EXAMPLES[name] and name != "your-own-model.md"])
def test_a_pages_examples_run(page):
    if page != "python.md" and "runs/first" in "".join(EXAMPLES[page]):
        run_examples("python.md", count=1)  # as the page tells its reader to
    run_examples(page)


def test_the_page_that_asks_for_four_devices_runs_in_a_process_of_its_own(tmp_path):
    (tmp_path / "page.py").write_text("\n".join(EXAMPLES["your-own-model.md"]))
    subprocess.run([sys.executable, tmp_path / "page.py"], check=True)


@pytest.mark.parametrize("kind", KINDS)
def test_every_layer_can_roll_back_and_have_its_rows_rearranged(kind):
    imports, *examples = EXAMPLES["decoding.md"]
    namespace = {"layer": tiny_layer(kind, **({"sink_tokens": 2} if "window" in kind else {}))}
    exec(re.sub(r"^layer = .*$", "", imports, flags=re.MULTILINE), namespace)
    exec("\n".join(examples), namespace)
    assert namespace["cache"].can_truncate == (kind in ("attention", "mla", "dsa", "mla-dsa"))


def test_the_notebook_runs_and_draws_its_plots(tmp_path, monkeypatch):
    import nbclient
    import nbformat
    from jupyter_client import AsyncKernelManager

    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR"):  # so that the kernel is this Python's
        monkeypatch.setenv(name, str(tmp_path / name))
    notebook = nbformat.read(ROOT / "docs/tutorial.ipynb", as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "it is stored without outputs"
    (comparison,) = (cell for cell in notebook.cells if '"flops": 6e10' in cell.source)
    comparison.source = comparison.source.replace("6e10", "3e9")  # more steps would run no more code

    kernel = AsyncKernelManager(transport="ipc", ip="kernel")
    nbclient.NotebookClient(notebook, kernel).execute(cleanup_kc=True)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2


def test_the_site_builds_strictly_and_its_reference_is_complete(tmp_path):
    subprocess.run([sys.executable, "-m", "mkdocs", "build", "--strict", "-d", tmp_path], cwd=ROOT, check=True)
    reference = html.unescape(re.sub("<[^>]*>", "", (tmp_path / "reference/index.html").read_text()))
    for module in (jaxattn, layers, ops, retrofit, testing, tuning):
        for name in module.__all__:
            summary = getattr(module, name).__doc__.splitlines()[0]
            assert summary.replace("`", "") in reference, f"the reference lacks {module.__name__}.{name}"
