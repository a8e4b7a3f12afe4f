import pytest

from tests.cli.helpers import write_stand_ins


@pytest.fixture(scope="module")
def workplace(tmp_path_factory):
    """The working folder of a module's tests, with stand-ins in `data`."""
    folder = tmp_path_factory.mktemp("paper")
    write_stand_ins(folder / "data")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        yield folder
