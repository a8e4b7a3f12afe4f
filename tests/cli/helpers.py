import numpy as np

CONFIG = """
data: {name: digits, batch_size: 128, max_train: 512}
network: {name: mlp, widths: [16]}
recipe: {lr: 0.02}
epochs: 2
trainer: {enable_progress_bar: false, accelerator: cpu}
charts: {first: {}}
"""
CLASSES = {
    "mnist": list("0123456789"),
    "fashion_mnist": "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot".split(),  # noqa: SIM905
    "cifar10": "airplane automobile bird cat deer dog frog horse ship truck".split(),  # noqa: SIM905
    "cifar100": ["apple", "bear"],
}


def write_stand_ins(root, seed=0):
    """Tiny files under the real sets' names: a pattern for each class, under noise."""
    root.mkdir(exist_ok=True)
    random = np.random.default_rng(seed)
    for name, classes in CLASSES.items():
        shape, arrays = (8, 8, 3) if name.startswith("cifar") else (7, 7), {}
        patterns = random.integers(0, 156, (len(classes), *shape))
        for split, count in (("train", 15), ("test", 3)):
            labels = np.tile(np.arange(len(classes)), count)
            images = patterns[labels] + random.integers(0, 100, (len(labels), *shape))
            arrays |= {f"x_{split}": images.astype(np.uint8), f"y_{split}": labels}
        np.savez(root / f"{name}.npz", classes=classes, **arrays)
