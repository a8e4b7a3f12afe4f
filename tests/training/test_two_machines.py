"""Two machines with no shared disk: each a process with a network and a file system of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from logifold import LogifoldModule, Society
from logifold.members.runner import Runner
from tests.helpers import ROOT, trainer
from tests.training.machine_script import VIEWS, Counted
from tests.training.plain_project import loaders, pictures

#: It runs in a network of its own, so the cable between the two touches nothing outside.
MACHINES = """
set -e
mount -t tmpfs tmpfs /run
ip netns add machine0
ip netns add machine1
ip link add cable netns machine0 type veth peer name cable netns machine1
for rank in 0 1; do
    ip -n machine$rank address add 192.0.2.$((rank + 1))/24 dev cable
    ip -n machine$rank link set cable up
    ip -n machine$rank link set lo up
    # Each sees its own folder at one and the same path, in place of both.
    NODE_RANK=$rank ip netns exec machine$rank bash -c \
        'mount --bind "$1/$NODE_RANK" "$1" && cd "$1" && shift && exec "$@"' - "$@" &
    ranks[rank]=$!
done
wait "${ranks[0]}"
wait "${ranks[1]}"
"""
ALONE = ["unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc"]
BUILD = {"run": Counted, **VIEWS}


def test_two_machines_harvest_test_and_predict_as_one_process_does(tmp_path):
    if not (shutil.which("ip") and shutil.which("unshare")) or subprocess.run([*ALONE, "true"]).returncode:
        pytest.skip("needs iproute2, and the right to make namespaces")
    for rank in "01":
        (tmp_path / rank).mkdir()
    network = {"MASTER_ADDR": "192.0.2.1", "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "cable"}
    script = [sys.executable, Path(__file__).with_name("machine_script.py"), "2"]
    environment = os.environ | network | {"PYTHONPATH": str(ROOT), "WORLD_SIZE": "2", "LOCAL_RANK": "0"}
    command = [*ALONE, "bash", "-c", MACHINES, "-", tmp_path, *script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr[-3000:]

    society = Society(tmp_path / "0" / "society")
    assert {member.role for member in society.members.values()} == {"epoch", "mean", "view", "head"}
    assert not Society(tmp_path / "1" / "society").members
    runner, inputs = Runner(society, BUILD), loaders()[1].dataset.tensors[0]
    for name, member in society.members.items():
        torch.testing.assert_close(
            society.evidence().logits[name], runner.logits(member, [inputs]), atol=1e-4, rtol=1e-4
        )

    module = LogifoldModule(society, build=BUILD)
    (alone,) = trainer().test(module, DataLoader(pictures(101, 2), 16), verbose=False)
    shares = [torch.load(tmp_path / rank / "results.pt", weights_only=False) for rank in "01"]
    for share in shares:
        assert share["metrics"] == pytest.approx(alone, rel=1e-5)
        assert torch.allclose(share["vote"].probabilities, module.evaluation.vote.probabilities, atol=1e-5)
    # Rank 0 also proves each member, on a few rows.
    assert shares[1]["rows"] > shares[0]["rows"] / 3
