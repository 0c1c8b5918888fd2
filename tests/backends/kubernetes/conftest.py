import pytest

from tests.support.cluster.control_plane import ControlPlane
from tests.support.cluster.network import cluster_network
from tests.support.cluster.node import Node
from tests.support.cluster.programs import build_images, cluster_programs


@pytest.fixture(scope="session")
def programs():
    return cluster_programs()


@pytest.fixture(scope="session")
def images(tmp_path_factory):
    return build_images(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="module")
def plane(programs, tmp_path_factory):
    plane = ControlPlane(programs, tmp_path_factory.mktemp("cluster"))
    with cluster_network():
        try:
            plane.start()
            yield plane
        finally:
            plane.kill()


@pytest.fixture(scope="module")
def node(images, plane):
    node = Node(plane, images)
    yield node
    node.stop()
