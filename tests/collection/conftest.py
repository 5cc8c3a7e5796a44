import pytest

from support.albums import album


@pytest.fixture
def photos(tmp_path):
    return album(tmp_path / "photos")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"
