import itertools

import pytest

import ckptfs
from ckptfs.adapters.sources import FileSource
from ckptfs.writing.saver import NewFile


@pytest.fixture
def keras():
    import keras

    return keras


@pytest.fixture
def tf():
    import tensorflow

    return tensorflow


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def machine(store, tmp_path):
    """Opens a model as one more machine would, with an empty cache."""
    numbers = itertools.count()
    return lambda model="m": ckptfs.open(store, model, cache_dir=tmp_path / f"api-cache-{next(numbers)}")


@pytest.fixture
def run(machine):
    return machine()


@pytest.fixture
def natively(run, tmp_path):
    """Stores what `write(directory)` leaves in the model's directory, as the sync daemon would."""
    numbers = itertools.count()

    def natively(write):
        directory = tmp_path / f"native-{next(numbers)}"
        directory.mkdir()
        write(directory)
        paths = [path for path in directory.rglob("*") if path.is_file()]
        run.connection.saver.save({("m", *it.relative_to(directory).parts): NewFile(FileSource(it)) for it in paths})

    return natively


@pytest.fixture(scope="session", autouse=True)
def protocol():
    """The package's entry point does this for an installed copy, which may be older than the checkout."""
    import fsspec

    fsspec.register_implementation("ckptfs", "ckptfs.api.fsspec.filesystem.CkptfsFileSystem", clobber=True)
