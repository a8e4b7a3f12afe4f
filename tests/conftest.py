import logging
import os

# Tests run side by side on few cores, and W&B must never reach for the network.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
os.environ.setdefault("MPLBACKEND", "Agg")

from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

# A busy machine must not fail a property test.
settings.register_profile("untimed", deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("untimed")

SHARED = Path(__file__).resolve().parents[2] / "shared"
#: The tests of these folders and files work on tensors and small files. Most others train, export or run a
#: command, so all others are marked `integration`.
UNIT = ("data", "logic", "models", "pools", "voting", "report/test_views.py", "test_layout.py")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    tests = Path(__file__).parent
    for item in items:
        is_doctest = not item.path.is_relative_to(tests)
        if not is_doctest and not any(item.path.is_relative_to(tests / place) for place in UNIT):
            item.add_marker(pytest.mark.integration)


@pytest.fixture(scope="session")
def shared():
    """The folder of real pools and data beside the checkout."""
    if not (SHARED / "pools").is_dir():
        pytest.skip("the real pools are not in ../shared")
    return SHARED


@pytest.fixture(autouse=True)
def _fresh_start():
    """No test depends on which ran before it."""
    torch.manual_seed(0)
    # A command quiets Lightning's log, and with it the summary that ends a fit.
    logging.getLogger("lightning.pytorch").setLevel(logging.INFO)


@pytest.fixture(autouse=True)
def _own_environment():
    """Lightning and W&B write to the environment, which would leak into later tests' subprocesses."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)
