import pytest

from tests.support.serving import save_scale, save_scorer, save_zoo


@pytest.fixture(scope="session")
def zoo(tmp_path_factory):
    """A base path whose version 1 is `save_zoo`."""
    return save_zoo(tmp_path_factory.mktemp("zoo") / "1").parent


@pytest.fixture(scope="session")
def scorer(tmp_path_factory):
    """A base path whose version 1 is `save_scorer`."""
    return save_scorer(tmp_path_factory.mktemp("scorer") / "1").parent


@pytest.fixture(scope="session")
def scales(tmp_path_factory):
    """A base path whose versions 1 to 3 multiply by their own number."""
    base = tmp_path_factory.mktemp("scales")
    for version in (1, 2, 3):
        save_scale(base / str(version), version)
    return base
