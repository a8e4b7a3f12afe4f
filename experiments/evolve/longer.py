"""A control: train the first chart for 30 more minutes. python -m experiments.evolve.longer SOCIETY."""

import sys

from logifold import Society
from logifold.data.load import load_data
from logifold.data.settings import DataSettings
from logifold.evolution import Training, fine_tune

#: Thirty minutes, less the closing validation pass.
SECONDS = 1790
#: The recipe's rates, lowered as `evolve` would lower them for a run of 30 epochs in place of 4.
RECIPE = {"lr": 0.6 * 0.02, "muon_lr": 0.6 * 0.12}


def main(path: str) -> None:
    """Add the member ``longer``, trained on the same clock as `evolve`'s children."""
    data = load_data(DataSettings(name="cifar10", val=10_000, batch_size=256, shift=2, flip=True))
    training = Training(data, epochs=1000, recipe=RECIPE, keep="last", trainer={"enable_progress_bar": False})
    print(
        fine_tune(Society(path), training.changed(time_limit=SECONDS), "general", name="longer").lineage.cost
    )


if __name__ == "__main__":
    main(sys.argv[1])
