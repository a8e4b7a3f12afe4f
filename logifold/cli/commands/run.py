"""Train the charts of a config, harvest them into a society, and test it.

CONFIG is a shipped name, such as quickstart, fashion_mnist or cifar10, or a YAML file. Run it again with
the same `out` to resume: finished charts and steps are not done twice. A config may start from others,
which it lists under `base`, and may hold `profiles`: further settings by name."""

from logifold.cli.config import RunSettings as Settings  # noqa: F401

ARGUMENTS = ("CONFIG",)


def main(config: str, overrides: list[str]) -> None:

    from logifold.cli.building import run_config

    run_config(config, *overrides)
