import shutil

import pytest

from logifold import Society
from tests.evolution.helpers import found


@pytest.fixture(scope="session")
def _founded(tmp_path_factory):
    return found(tmp_path_factory.mktemp("founded") / "society").path


@pytest.fixture
def society(_founded, tmp_path):
    return Society(shutil.copytree(_founded, tmp_path / "society"))
