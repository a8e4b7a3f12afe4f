import multiprocessing

import pytest


@pytest.fixture
def context():
    """Processes forked from a clean server: new ones import for seconds, and pytest's own has threads."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["logifold.training.chart", "logifold.training.harvest", "torch._dynamo"])
    return context
