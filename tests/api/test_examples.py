import runpy
import sys

import pytest

from tests.servers import REPOSITORY

STEPS = {
    "train_torch.py": [150, 200],
    "train_keras.py": [8, 12],
    "train_lightning.py": [12],
    "embedding_table.py": [1, 2, 3],
    "mxnet_epochs.py": [1],
}


@pytest.mark.parametrize("name", sorted(path.name for path in (REPOSITORY / "examples").glob("*.py")))
def test_an_example_runs_and_runs_again(name, store, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, str(store)])
    monkeypatch.setenv("CKPTFS_STORE", "")
    for _ in range(2):
        runpy.run_path(str(REPOSITORY / "examples" / name), run_name="__main__")
        assert capsys.readouterr().out.startswith(str(STEPS[name]))
