import shutil

import pytest

import shmpool
from mutating import Extension
from shmpool import _core
from support import ROOT


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    return Extension(tmp_path_factory.mktemp("extension"))


@pytest.fixture
def copy(tmp_path):
    shutil.copytree(ROOT / "python", tmp_path / "python")
    shutil.copy(_core.__file__, tmp_path / "python" / shmpool.__name__)
    return tmp_path / "python"
