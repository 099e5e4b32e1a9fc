import pytest
from fake_worker import fake  # noqa: F401
from harness import Stage


@pytest.fixture
def stage(tmp_path):
    """Starts processes for one test, and ends them after it."""
    stage = Stage(tmp_path)
    yield stage
    stage.close()
