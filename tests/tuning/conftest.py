import pytest

from jaxattn.tuning import trials
from jaxattn.tuning.isolation import RUNNING, Chip
from tests.training.tiny import Tiny


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return Tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(autouse=True)
def own_record(isolated, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


class Trials:
    """Stands in for the trials, in threads of this process. All pass, unless `failures` has an error for the label."""

    def __init__(self):
        self.checked, self.timed, self.calls = [], [], []
        self.failures, self.seconds = {}, {}

    def check(self, call, candidate, chip):
        yield {}
        self.checked.append((call["op"], candidate.label))
        self.calls.append(call)
        yield {"doing": RUNNING}
        if candidate.label in self.failures:
            raise self.failures[candidate.label]

    def timing(self, call, candidate, chip):
        yield {}
        self.timed.append((call["op"], candidate.label))
        yield {"seconds": self.seconds.get(candidate.label, 1.0)}


@pytest.fixture
def pretended(monkeypatch):
    pretended = Trials()
    monkeypatch.setattr(trials, "check", pretended.check)
    monkeypatch.setattr(trials, "timing", pretended.timing)
    monkeypatch.setattr(Chip, "jobs_at_once", lambda chip: 0)
    return pretended
