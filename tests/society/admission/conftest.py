import sys

import pytest

from logifold import Society
from tests.helpers import CLASSES


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture
def society(tmp_path):
    return Society(tmp_path / "society", CLASSES)
