import pytest
from fake_engine import FakeEngine


@pytest.fixture
def engines():
    """Makes fake engines for one test, and stops them after it."""
    made = []

    def make(**options):
        made.append(FakeEngine(**options))
        return made[-1]

    yield make
    for engine in made:
        engine.stop()
