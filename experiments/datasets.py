"""Real data for the experiments: image files, R's `mlbench` tables and Debian's fortunes."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

#: Where Debian's `r-cran-mlbench` and `fortunes` put their files.
MLBENCH, FORTUNES = Path("/usr/lib/R/site-library/mlbench/data"), Path("/usr/share/games/fortunes")
TOPICS = ("computers", "definitions", "people", "politics", "science", "songs-poems")
WORDS, TOKENS = 5000, 48


def images(file: Path, split: str = "train") -> tuple[Tensor, Tensor]:
    """uint8 (rows, channels, height, width) images and their labels, from ``x_train`` and so on."""
    with np.load(file) as arrays:
        pixels, labels = (torch.from_numpy(arrays[f"{part}_{split}"]) for part in "xy")
    return (pixels[:, None] if pixels.ndim == 3 else pixels.permute(0, 3, 1, 2)), labels.long()


def table(name: str, folder: Path = MLBENCH) -> tuple[Tensor, Tensor, Any]:
    """Standardised (rows, features), labels, and for `Vowel` each row's speaker. It needs `rdata`."""
    import rdata

    frame = rdata.read_rda(folder / f"{name}.rda", default_encoding="utf-8")[name]
    labels = torch.tensor(frame.pop(frame.columns[-1]).cat.codes.to_numpy()).long()
    groups = frame.pop("V1").cat.codes.to_numpy() if name == "Vowel" else None
    features = torch.tensor(frame.astype(str).astype(float).to_numpy()).float()
    return (features - features.mean(0)) / features.std(0), labels, groups


def fortunes(topics: tuple[str, ...] = TOPICS) -> tuple[Tensor, Tensor]:
    """Sayings as (rows, tokens) word numbers, where 0 pads and 1 is a rare word, and their topics."""

    def sayings(topic: str) -> list[list[str]]:
        texts = dict.fromkeys((FORTUNES / topic).read_text("utf-8", "replace").lower().split("\n%\n"))
        return [words for text in texts if (words := re.findall(r"\w+|[^\w\s]", text))]

    common = Counter(word for topic in TOPICS for words in sayings(topic) for word in words)
    numbers = {word: number for number, (word, _) in enumerate(common.most_common(WORDS - 2), 2)}
    rows = [(words[:TOKENS], label) for label, topic in enumerate(topics) for words in sayings(topic)]
    tokens = [[numbers.get(word, 1) for word in words] + [0] * (TOKENS - len(words)) for words, _ in rows]
    return torch.tensor(tokens), torch.tensor([label for _, label in rows])
