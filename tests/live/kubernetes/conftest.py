import itertools

import pytest
from control_plane import ControlPlane
from harness import Stage
from node import Node
from release import Release

NUMBERS = itertools.count()


@pytest.fixture(scope="session")
def node(tmp_path_factory):
    stage = Stage(tmp_path_factory.mktemp("cluster"))
    try:
        Node.make_network()
        with Node(ControlPlane(stage), stage.folder) as running:
            yield running
    finally:
        stage.close()


@pytest.fixture
def release(node):
    """A namespace of its own, in which the chart has yet to be installed."""
    made = Release(node, f"test-{next(NUMBERS)}")
    yield made
    made.close()
