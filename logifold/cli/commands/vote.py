"""Vote on a pool of saved outputs, with no network."""

from logifold import runs
from logifold.runs.settings import read_settings
from logifold.runs.vote_settings import VoteSettings as Settings

ARGUMENTS = ("POOL.yaml",)


def main(manifest: str, overrides: list[str]) -> None:
    settings = read_settings(Settings, overrides)
    runs.check_results(settings)

    from logifold.pools import read_pool

    runs.deliver_pool(read_pool(manifest, settings.seed), settings)
