import json

import pytest
import torch

from tests.evolution.helpers import rerun, stored, weights
from tests.helpers import ROOT, python


@pytest.mark.long
def test_operations_and_evolve_run_on_two_ranks(society):
    python(ROOT / "tests/evolution/ddp_script.py", society.path, cwd=society.path.parent)
    first, second = (json.loads((society.path.parent / f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert first == second and first["records"]
    # Each rank trains on half of the specialist's 384 rows, for two epochs.
    assert first["rows"] == 384
    members = society.members
    assert list(members)[2:6] == ["specialize-1", "specialize-2", "migrate-1", "scale-1"]
    assert len(members) == 6 + len(first["records"])
    # 601 validation rows do not divide by two, and each must stand once and in its place.
    for member in members.values():
        torch.testing.assert_close(rerun(society, member), stored(society, member))
    body = weights(society, members["base/epoch-001"])["0.weight"]
    assert weights(society, members["specialize-1"])["0.weight"].equal(body)
    assert not weights(society, members["migrate-1"])["0.weight"].equal(body)
    # By name, since evolve may have deactivated either.
    evidence = society.evidence(["migrate-1", "base/epoch-001"])
    assert evidence.accuracy("migrate-1") > evidence.accuracy("base/epoch-001")
