"""What the commands may replace and delete in a folder that the user names."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from logifold import Society
from logifold.cli import main
from logifold.report.output_folder import LIST, fill_folder
from tests.deploy.helpers import CLASSES, images, society_with_networks
from tests.helpers import python
from tests.pools.helpers import FRAME, IDS, NAMES, write_pool

QUICK = ["trainer.max_epochs=1", "data.max_train=100", "trainer.enable_progress_bar=false"]
#: Per command: its arguments, and one of the files that it writes.
COMMANDS = {
    "vote": (["pool.yaml"], "predictions.csv"),
    "blend": (["oof.csv", "test.csv", "kind=logits"], "wrong_labels.csv"),
    "predict": (["society", "inputs.npy"], "report.json"),
    "evaluate": (["society", "data=signs.npz"], "report.html"),
    "compress": (["society", "shape=[1,4,6]", "committee=general", "loss=0.1"], "compression.json"),
    "export": (["society", "shape=[1,4,6]", "committee=general"], "runner.py"),
    "run": (["quickstart", *QUICK], "config.yaml"),
}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("project")
    society_with_networks(folder / "society")
    write_pool(folder)
    FRAME.assign(id=IDS, label=NAMES).to_csv(folder / "oof.csv", index=False)
    FRAME.assign(id=IDS).to_csv(folder / "test.csv", index=False)
    inputs, labels = images(60, 1)
    np.save(folder / "inputs.npy", inputs.clamp(0, 1).numpy())
    pixels = (inputs[:, 0].clamp(0, 1) * 255).byte().numpy()
    names = np.array(CLASSES)[labels]
    np.savez(folder / "signs.npz", x_train=pixels, y_train=names, x_test=pixels, y_test=names)
    return folder


@pytest.fixture(autouse=True)
def _in_the_project(project, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "project"))
    Path("out").mkdir()


def command(name, *settings, out="out"):
    return main([name, *COMMANDS[name][0], f"out={out}", *settings])


def held():
    return {path.name: path.read_bytes() for path in Path("out").glob("[!.]*")}


@pytest.mark.parametrize("name", COMMANDS)
def test_a_users_file_is_a_clash(name, capsys):
    file = COMMANDS[name][1]
    Path("out", file).write_text("mine")
    assert command(name) == 2
    assert repr(file) in capsys.readouterr().err
    assert held() == {file: b"mine"}


def test_compress_refuses_before_it_saves_a_committee():
    Path("out/compression.json").write_text("mine")
    assert command("compress") == 2
    assert Society("society").committees == {}


def test_run_refuses_before_it_trains():
    Path("out/probabilities.csv").write_text("mine")
    assert command("run", "probabilities=true") == 2
    assert not Path("out/society").exists()


def test_a_result_that_was_edited_is_a_clash():
    assert command("vote") == 0
    Path("out/wrong_labels.csv").write_text("checked by me")
    before = held()
    assert command("vote", "accuracy=0.8") == 2
    assert held() == before


def test_a_folder_holds_one_commands_results():
    assert command("vote", "probabilities=true", "prior=uniform") == 0
    assert command("predict") == 0
    assert set(held()) == {"predictions.csv", "report.json"}


def test_an_edited_result_is_not_deleted():
    assert command("vote", "probabilities=true") == 0
    Path("out/probabilities.csv").write_text("mine now")
    assert command("vote") == 0
    assert held()["probabilities.csv"] == b"mine now"


def test_an_export_leaves_files_that_only_look_like_its_own():
    mine = dict.fromkeys(["network-v1.onnx", "network-0123456789ab.pt2", "heads-2025.npz"], b"mine")
    for name, content in mine.items():
        Path("out", name).write_bytes(content)
    assert command("export") == 0
    assert command("export", "committee=null") == 0
    assert mine.items() <= held().items()


@pytest.mark.parametrize(("first", "second"), [("export", "vote"), ("vote", "export")])
def test_neither_an_export_nor_results_displace_the_other(first, second):
    assert command(first) == 0
    before = held()
    assert command(second) == 2
    assert held() == before


def test_a_file_that_is_already_equal_is_no_clash():
    Path("out/a.csv").write_bytes(b"same")
    fill_folder(Path("out"), {"a.csv": b"same", "b.csv": b"new"})
    assert held() == {"a.csv": b"same", "b.csv": b"new"}


def test_a_damaged_list_makes_every_file_the_users():
    assert command("vote") == 0
    Path("out", LIST).write_text(json.dumps({"files": 3}))
    assert command("vote") == 2


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs a process to kill")
@pytest.mark.parametrize("n_steps", range(5))
def test_the_next_command_clears_up_after_a_kill(n_steps):
    out = Path("out")
    fill_folder(out, {"kept": b"1", "dropped": b"1"})
    child = os.fork()
    if child == 0:
        steps = iter(range(n_steps))

        def dying(action):
            def act(path, *arguments, **keywords):
                if path.exists() and next(steps, None) is None:
                    os._exit(9)
                return action(path, *arguments, **keywords)

            return act

        try:
            Path.replace = dying(Path.replace)
            Path.unlink = dying(Path.unlink)
            fill_folder(out, {"kept": b"2", "added": b"2"})
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9
    fill_folder(out, {"kept": b"3"})
    left = {path.name: path.read_bytes() for path in out.iterdir() if not path.name.startswith(".logifold")}
    assert left == {"kept": b"3"}


@pytest.mark.long
def test_two_ranks_replace_their_earlier_results():
    assert command("evaluate", "probabilities=true") == 0
    ranks = ["trainer.devices=2", "trainer.accelerator=cpu"]
    python("-m", "logifold", "evaluate", *COMMANDS["evaluate"][0], "out=out", *ranks)
    assert set(held()) == {"predictions.csv", "wrong_labels.csv", "report.json", "report.html"}


@pytest.mark.parametrize("file", ["out/best.pt", "out/best.safetensors"])
def test_weights_may_be_written_again(file):
    assert main(["weights", "society", file, "member=general"]) == 0
    assert main(["weights", "society", file, "member=general"]) == 0


def test_weights_never_replace_other_weights():
    assert main(["weights", "society", "out/best.pt", "member=general"]) == 0
    before = held()
    assert main(["weights", "society", "out/best.pt", "member=filter"]) == 2
    assert held() == before


def test_later_results_leave_the_weights():
    assert main(["weights", "society", "out/best.pt"]) == 0
    assert command("vote") == 0
    assert "best.pt" in held()


@pytest.mark.parametrize(
    "arguments",
    [
        *([name, *given, "out=memory://bucket/out"] for name, (given, _) in COMMANDS.items()),
        ["weights", "society", "memory://bucket/best.pt"],
        ["add", "memory://bucket/society", "a", "net.npy", "labels=labels.npy", "kind=logits"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_a_url_is_refused(arguments, capsys):
    assert main(arguments) == 2
    assert "is a URL" in capsys.readouterr().err
