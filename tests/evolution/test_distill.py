from torch.utils.data import DataLoader, TensorDataset

from logifold import LogifoldModule, Society
from logifold.cli import main
from logifold.evolution import Training, distill
from tests.helpers import CLASSES, blobs, chart, loader, network, only_epochs, trainer


def test_partial_charts_become_one_complete_network_without_labels(tmp_path):
    society, build = Society(tmp_path, CLASSES), {}
    for name, targets in {"a": ["cat", "dog"], "b": ["fox", "dog"], "c": ["cat", "fox"]}.items():
        build[name] = (module := chart(targets)).net
        trainer(only_epochs(society, name, keep=1)).fit(module, loader(192, 0, shuffle=True), loader(240, 1))
    unlabelled = DataLoader(TensorDataset(blobs(641, 2).tensors[0]), 64)
    training = Training(
        unlabelled,
        loader(240, 1),
        epochs=6,
        recipe={"lr": 0.03},
        build=build,
        trainer={"enable_progress_bar": False},
    )
    student, inputs = distill(society, training, ["a", "b", "c"]), blobs(600, 3).tensors[0]
    assert (
        student.targets == [[name] for name in CLASSES]
        and distill(society, training, ["a", "b", "c"]) == student
    )
    (plain := network().eval()).load_state_dict(society.state_dict(student.name))
    teacher = LogifoldModule(society, committee=["a", "b", "c"], build=build)(inputs)
    assert (plain(inputs).argmax(1) == teacher.prediction).float().mean() > 0.9
    assert society.check(loader(240, 1), build) == []


def test_the_commands_average_view_and_distill(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "data: {name: digits}\nnetwork: {name: mlp}\nrecipe: {lr: 0.02}\nepochs: 2\ncharts: {a: {keep: 2}}\n"
        "grow: [{operation: average}, {operation: view, views: [shift]}]\ntrainer: {enable_progress_bar: "
        "false}"
    )
    assert main(["run", str(tmp_path / "c.yaml"), f"out={tmp_path}", "metric=macro_f1"]) == 0
    path = str(tmp_path / "society")
    assert main(["grow", path, "distill", "epochs=2", "name=student", "metric=balanced_accuracy"]) == 0
    society = Society(path)
    assert list(society.members)[2:] == ["a/mean-1", "a/view-shift-se", "a/view-shift-nw", "student"]
    assert society.evidence().accuracy("student") > 0.9
    assert main(["export", path, "committee=null", "metric=macro_f1", f"out={tmp_path / 'out'}"]) == 0
