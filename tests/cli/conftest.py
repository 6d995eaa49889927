import pytest

from tests.cli.commands import User


@pytest.fixture
def user(connect, tmp_path, capsys):
    return User(connect(str(tmp_path / "store")), capsys)
