import json

import pytest
import torch
from torch import nn
from torchvision import models, transforms
from torchvision.transforms import InterpolationMode, v2

from logifold import LogifoldError
from logifold.models import build_transform, describe_transform


@pytest.mark.parametrize(
    "transform",
    [
        transforms.Compose(
            [
                transforms.Resize(12, InterpolationMode.BICUBIC, max_size=14),
                transforms.CenterCrop(8),
                transforms.ConvertImageDtype(torch.float32),
                transforms.Normalize(torch.tensor([0.1, 0.2, 0.3]), (0.5, 0.6, 0.7)),
                transforms.Grayscale(3),
            ]
        ),
        v2.Compose(
            [
                v2.Grayscale(),
                v2.RGB(),
                nn.Sequential(v2.Resize((9, 7), antialias=False), v2.CenterCrop((5, 6))),
                v2.ToDtype(torch.float32, scale=True),
                v2.Normalize([0.5], [0.2]),
            ]
        ),
        v2.Resize(10),
        v2.Resize(None, max_size=10),
        v2.ConvertImageDtype(torch.float64),
        models.ResNet18_Weights.DEFAULT.transforms(),
        nn.Identity(),
    ],
)
def test_plain_data_rebuilds_the_same_transform(transform):
    images = torch.randint(256, (2, 3, 16, 20), dtype=torch.uint8)
    steps = json.loads(json.dumps(describe_transform(transform)))
    rebuilt = build_transform(steps)
    torch.testing.assert_close(rebuilt(images), transform(images), rtol=0, atol=0)
    assert describe_transform(rebuilt) == steps


class OwnCrop(v2.CenterCrop):
    pass


@pytest.mark.parametrize(
    "transform",
    [
        lambda images: images,
        v2.Compose([v2.Resize(4), v2.RandomCrop(2)]),
        v2.ToDtype({"others": torch.float32}),
        OwnCrop(2),
    ],
)
def test_anything_else_is_not_described(transform):
    assert describe_transform(transform) is None


@pytest.mark.parametrize(
    "step",
    [
        "Resize",
        {"name": "Lambda"},
        {"name": "Resize"},
        {"name": "Resize", "size": [10**6, 10**6]},
        {"name": "v2.ToDtype", "dtype": "float"},
    ],
)
def test_bad_steps_are_refused(step):
    with pytest.raises(LogifoldError, match="The transform"):
        build_transform([step])
