import shutil
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.scenarios import formats


class Dataset(NamedTuple):
    name: str
    folder: Path
    expected: list


@pytest.fixture(scope="session")
def written(tmp_path_factory):
    """Gives a format's dataset, which no test may change."""

    @cache
    def dataset(name):
        folder = tmp_path_factory.mktemp(name) / "data"
        return Dataset(name, folder, formats.WRITERS[name](folder, formats.LENGTHS))

    return dataset


@pytest.fixture(params=formats.WRITERS)
def data(request, written):
    return written(request.param)


@pytest.fixture
def copy(data, tmp_path):
    return shutil.copytree(data.folder, tmp_path / "copy")


@pytest.fixture(params=[formats.streams, formats.windows])
def make(request):
    return request.param
