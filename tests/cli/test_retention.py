import json
import os
import subprocess

import pytest

from tests.catalog.memory_runs import saved
from tests.mounting import ckptfs
from tests.syncing import write


def test_prune_pin_and_unpin_as_a_mount_sees_them(mount, tmp_path):
    store = tmp_path / "store"
    mounted = mount(store=store)
    write(mounted.runs / "m", {f"step-{n}/model.pt": saved(w=n) for n in range(1, 5)})
    assert ckptfs("pin", store, "m/1").stdout == "Pinned m/1.\n"
    removal = subprocess.run(["rm", "-r", mounted.runs / "m/step-1"], capture_output=True, text=True)
    assert (removal.returncode, "Operation not permitted" in removal.stderr) == (1, True)
    with pytest.raises(PermissionError):
        (mounted.runs / "m/step-1/model.pt").write_bytes(b"")

    plan = json.loads(ckptfs("prune", mounted.path, "m", "--keep-last=1", "--dry-run", "--json").stdout)
    assert [each["reason"] for each in plan] == ["pinned", "", "", "the latest"]
    assert "Removed 0 of 4" in ckptfs("prune", store, "m").stdout
    for arguments, message in [
        (("prune", mounted.path, "m", "--keep-last=1"), "is a mountpoint"),
        (("prune", store, "mm", "--keep-last=1"), "the nearest is 'm'"),
        (("prune", store, "m", "--keep-best=1", "--metric=los", "--mode=min"), "no step records 'los'"),
        (("pin", store, "m"), "is a model"),
    ]:
        assert message in ckptfs(*arguments, check=False).stderr
    assert "Removed 2 of 4" in ckptfs("prune", store, "m", "--keep-last=1").stdout
    assert sorted(os.listdir(mounted.runs / "m")) == ["step-1", "step-4"]

    ckptfs("unpin", store, "m/1")
    subprocess.run(["rm", "-r", mounted.runs / "m/step-1"], check=True)
    assert os.listdir(mounted.runs / "m") == ["step-4"]


def test_keep_best_takes_the_number_in_the_names_of_keras_files(user, tmp_path):
    import keras

    model, losses = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)]), {1: 30.5, 2: 21.53, 3: 25.0, 4: 26.0}
    model.save(tmp_path / "m.keras")
    names = [f"m/m.{epoch:02d}-{loss:.2f}.keras" for epoch, loss in losses.items()]
    for name in names:
        user.save({name: (tmp_path / "m.keras").read_bytes()})
    user.run("prune", "m", "--keep-best", "1", "--metric", "metric", "--mode", "min")
    assert sorted(user.files()) == [names[1], names[3]]
