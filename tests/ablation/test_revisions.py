"""A stored run is trained again when its mixer's code has changed, and only then."""

import importlib
import sys

import pytest

from jaxattn.config.revisions import code_versions
from jaxattn.layers.mixer import MIXERS
from tests.models import tiny_config

CELL = """
import jax.numpy as jnp
from jaxattn.layers import Attention
GAIN, UNUSED = 2, 7

def squash(x):
    return jnp.tanh(x) * GAIN

class Mine(Attention):
    kind = "test-mine"
    no_decay = ("q",)

    def __call__(self, x, segment_ids=None, *, bias=0):
        return squash(super().__call__(x, segment_ids)) + 1 + bias
"""


@pytest.fixture(autouse=True)
def unregistered():
    yield
    MIXERS.pop("test-mine", None)
    for name in [name for name in sys.modules if name.startswith("users_")]:
        del sys.modules[name]


def version():
    return code_versions(tiny_config("full", "mixers.global.kind=test-mine"))["test-mine"]


def version_of_cell(text):
    exec(text, {"__name__": "__main__"})
    return version()


@pytest.mark.parametrize(
    ("old", "new", "changes"),
    [
        ("+ 1", "+ 3", True),
        ("bias=0", "bias=1", True),
        ("tanh", "sin", True),
        ("= 2,", "= 3,", True),
        ('("q",)', '("k",)', True),
        (", 7", ", 8", False),
        ("class Mine", "# A comment.\n\nclass Mine", False),
    ],
)
def test_a_notebooks_class_is_known_by_its_code_and_what_that_uses(old, new, changes):
    assert (version_of_cell(CELL) != version_of_cell(CELL.replace(old, new))) == changes


def test_a_plugin_is_known_by_its_file_the_users_modules_that_it_imports_and_its_bases_revision(tmp_path, monkeypatch):
    files = {
        "users_plugin.py": "from users_package.constants import LONGEST\n" + CELL,
        "users_package/__init__.py": "",
        "users_package/constants.py": "from . import deeper\nLONGEST = 64\n",
        "users_package/deeper.py": "",
        "users_unrelated.py": "",
    }
    (tmp_path / "users_package").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module("users_plugin")
    for name, text in files.items():
        before = version()
        (tmp_path / name).write_text(text + "EDITED = 1\n")
        assert (version() != before) == (name != "users_unrelated.py"), name
    before = version()
    monkeypatch.setattr(MIXERS["attention"], "revision", 2)
    assert version() != before
