import pytest

from tests.training.tiny import Tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def finished(tiny, tmp_path_factory):
    """A trainer that has run. While it lives, others of its shape compile nothing."""
    trainer = tiny.trainer(tmp_path_factory.mktemp("unbroken"))
    trainer.run()
    return trainer


@pytest.fixture(scope="session")
def unbroken(finished):
    return finished.folder.path
