import copy
import json

import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torchvision import models

from logifold import LogifoldError
from logifold.models import build_network, describe_network, prime_network

NAMES = ["fast", "mlp", "simple_cnn", "resnet_v1", "resnet_v2", "torchvision:resnet18"]


def build(name, shape=(3, 8, 8), **options):
    return build_network({"name": name, "outputs": 7, "shape": shape, **options})


def twin_of(net):
    twin = build_network(json.loads(json.dumps(describe_network(net))))
    twin.load_state_dict(net.state_dict())
    return twin.eval()


@pytest.mark.parametrize("shape", [(1, 8, 8), (1, 28, 28), (3, 32, 32), (3, 37, 50)])
@pytest.mark.parametrize("name", NAMES)
def test_the_last_linear_layer_gives_the_logits(name, shape):
    net, seen = build(name, shape), []
    head = [layer for layer in net.modules() if isinstance(layer, nn.Linear)][-1]
    head.register_forward_hook(lambda _, inputs, output: seen.append(output))
    logits = net(torch.rand(2, *shape))
    assert logits.shape == (2, 7) and seen[0] is logits
    logits.square().sum().backward()
    assert all(weight.grad is not None for weight in net.parameters())


@pytest.mark.parametrize("name", NAMES)
def test_settings_and_weights_rebuild_the_same_function(name):
    net, images = build(name, mirror=True), torch.rand(4, 3, 8, 8)
    prime_network(net, images)
    net(images)
    assert torch.equal(twin_of(net.eval())(images), net(images))


@pytest.mark.parametrize("name", ["fast", *(pytest.param(n, marks=pytest.mark.long) for n in NAMES[1:])])
def test_export_with_any_number_of_rows(name):
    net, images = build(name, mirror=True).eval(), torch.rand(5, 3, 8, 8)
    program = torch.export.export(net, (images[:2],), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.testing.assert_close(program.module()(images), net(images))


def test_mirror_averages_in_evaluation_only():
    net, images = build("simple_cnn"), torch.rand(3, 3, 8, 8)
    plain, flipped = net(images), net(images.flip(-1))
    net.mirror = True
    assert torch.equal(net(images), plain)
    torch.testing.assert_close(net.eval()(images), (plain + flipped) / 2)
    assert describe_network(net)["mirror"] is True


@pytest.mark.parametrize(("name", "depth"), [("resnet_v1", 8), ("resnet_v1", 56), ("resnet_v2", 29)])
def test_depth_counts_the_layers_outside_the_shortcuts(name, depth):
    layers = build(name, depth=depth).named_modules()
    assert sum(isinstance(m, nn.Conv2d | nn.Linear) and "shortcut" not in key for key, m in layers) == depth


def test_priming_whitens():
    torch.manual_seed(0)
    images, net = torch.rand(200, 3, 16, 16) / 2 + torch.rand(200, 1, 1, 1) / 2, build("fast", components=8)
    prime_network(net, images)
    components = net.body[0](images)[:, :8].transpose(0, 1).flatten(1)
    torch.testing.assert_close(components.cov(), torch.eye(8), atol=0.03, rtol=0)
    assert components.mean(dim=1).abs().max() < 1e-3


def test_priming_on_blank_images_stays_finite():
    net = build("fast")
    prime_network(net, torch.zeros(1, 3, 8, 8))
    assert net(torch.rand(2, 3, 8, 8)).isfinite().all()


def test_descriptions_are_complete_and_plain():
    net = build_network(
        OmegaConf.create({"name": "fast", "outputs": 2, "shape": [1, 8, 8], "widths": [8, 16]})
    )
    describe_network(net)["widths"].append(1)
    assert json.loads(json.dumps(describe_network(copy.deepcopy(net)))) == {
        "name": "fast",
        "outputs": 2,
        "shape": [1, 8, 8],
        "mirror": False,
        "widths": [8, 16],
        "depths": [2, 2],
        "pools": [2, 1],
        "patch": 4,
        "stride": 2,
        "components": 16,
    }


@pytest.mark.parametrize(
    "alter",
    [
        lambda net: setattr(net, "head", nn.Linear(128, 2)),
        lambda net: net.body.__setitem__(1, nn.Tanh()),
        lambda net: setattr(net.body[2], "stride", (2, 2)),
        lambda net: setattr(net, "forward", lambda images: images),
    ],
)
def test_an_altered_network_is_not_described(alter):
    net = build("fast")
    alter(net)
    assert describe_network(net) is None


def test_freezing_and_synchronized_norms_alter_nothing():
    net = build("fast")
    settings = describe_network(net)
    assert describe_network(nn.SyncBatchNorm.convert_sync_batchnorm(net.requires_grad_(False))) == settings


def test_a_users_torchvision_classifier_is_rebuilt_bare():
    net, images = models.resnet34(), torch.rand(2, 3, 16, 16)
    net.fc = nn.Linear(512, 3)
    state = torch.get_rng_state()
    assert describe_network(net) == {"name": "torchvision:resnet34", "outputs": 3, "bare": True}
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(twin_of(net)(images), net.eval()(images))
    net.maxpool = nn.Identity()
    assert describe_network(net) is None
    assert describe_network(nn.Linear(2, 2)) is None


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        *(
            "alexnet",
            "convnext_tiny",
            "densenet121",
            "efficientnet_b0",
            "googlenet",
            "inception_v3",
            "maxvit_t",
        ),
        *("mnasnet0_5", "mobilenet_v2", "mobilenet_v3_small", "regnet_x_400mf", "shufflenet_v2_x0_5"),
        *("squeezenet1_1", "swin_t", "vgg11", "vit_b_32"),
    ],
)
def test_every_torchvision_family(name):
    assert build(f"torchvision:{name}", (1, 8, 8))(torch.rand(2, 1, 8, 8)).shape == (2, 7)
    settings = {"name": f"torchvision:{name}", "outputs": 3, "bare": True}
    net = build_network(settings)
    del net._logifold_network
    assert describe_network(net) == settings


def test_custom_networks_come_from_the_caller():
    mine, settings = nn.Linear(2, 2), {"name": "custom", "run": "old"}
    made = build_network(settings, {"old": mine})
    assert made is not mine and torch.equal(made.weight, mine.weight)
    assert build_network(settings, {"old": lambda: mine}) is not mine
    with pytest.raises(LogifoldError, match=r"build=\{'old': module\}"):
        build_network(settings, {"other": mine})
    with pytest.raises(LogifoldError, match="gave a str"):
        build_network(settings, {"old": "resnet18"})


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("torch.nn.Linear", {}, "no network"),
        (None, {}, "with a `name`"),
        ("torchvision:resnet19", {}, "resnet18"),
        ("torchvision:fasterrcnn_resnet50_fpn", {}, "no classifier"),
        ("torchvision:resnet18", {"weights": "DEFAULT"}, "no option 'weights'"),
        ("resnet_v1", {"depth": 21}, "20 or 26"),
        ("resnet_v2", {"depth": 9 * 10**9 + 2}, "`depth`"),
        ("mlp", {"outputs": True}, "`outputs`"),
        ("mlp", {"shape": [32, 32]}, "`shape`"),
        ("mlp", {"widths": [60_000, 60_000]}, "parameters"),
        ("fast", {"widths": 32}, "`widths`"),
        ("fast", {"depths": [2]}, "list of 3"),
        ("fast", {"mirror": "no"}, "true or false"),
    ],
)
def test_bad_settings_are_refused(name, options, message):
    with pytest.raises(LogifoldError, match=message):
        build(name, **options)
