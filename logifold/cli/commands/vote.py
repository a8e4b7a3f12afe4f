"""Vote on a pool of saved outputs, with no network."""

from logifold.cli.settings import read_settings
from logifold.cli.vote_settings import VoteSettings as Settings

ARGUMENTS = ("POOL.yaml",)


def main(manifest: str, overrides: list[str]) -> None:
    from logifold.cli.finishing import check_results, deliver_pool

    settings = read_settings(Settings, overrides)
    check_results(settings)

    from logifold.pools import read_pool

    deliver_pool(read_pool(manifest, settings.seed), settings)
