import pytest

from ckptfs.store.log import snapshots
from ckptfs.store.log.entries import File, is_external, walk
from tests.cli.commands import User, run
from tests.external_buckets import ExternalBucket
from tests.storing import checkpoint, floats

STEPS = {f"m/step-{n}.safetensors": checkpoint(frozen=floats(0), head=floats(n, 1000)) for n in (1, 2, 3)}
STEP_SIZE = len(STEPS["m/step-1.safetensors"])


@pytest.fixture
def external(server, bucket):
    bucket = ExternalBucket(server, bucket)
    bucket.put(STEPS)
    return bucket


@pytest.fixture
def user(external, connect, capsys):
    return User(connect(), capsys)


def shown(store):
    files = {"/".join(path): entry for path, entry in walk(store.runs()) if isinstance(entry, File)}
    return {path: store.open(file.content).read(0, file.content.size) for path, file in files.items()}


def test_commands_read_a_bucket_that_has_only_external_objects(user, external, tmp_path):
    before = external.objects(ours=True)
    assert [(each["model"], each["steps"], each["latest"]) for each in user.json("ls")] == [("m", 3, "3")]
    assert user.json("ls", "m/1")["files"][0]["format"] == "safetensors"
    assert "frozen" in user.run("show", "m/2", "--stats")
    assert "head" in user.run("diff", "m/1", "m/2") and "frozen" not in user.run("diff", "m/1", "m/2")
    assert user.run("latest", "m") == "runs/m/step-3.safetensors\n"
    assert [user.json("du")[key] for key in ("plain", "stored", "hidden", "unneeded")] == [3 * STEP_SIZE] * 2 + [0, 0]
    assert len(user.json("log")) == 3
    assert "were not checked" in user.run("verify")
    user.run("export", "runs/m", tmp_path / "out")
    assert {f"m/{path.name}": path.read_bytes() for path in (tmp_path / "out").iterdir()} == STEPS
    assert external.objects(ours=True) == before


@pytest.mark.parametrize("out", ["out", "runs", "7", "out.tmp"])
def test_latest_prints_a_path_on_disk_for_external_files(tmp_path, capsys, monkeypatch, out):
    (tmp_path := tmp_path / "apart from the cache").mkdir()
    monkeypatch.chdir(tmp_path)
    assert "nothing was ever saved" in run(capsys, "latest", out, code=3)
    data = STEPS["m/step-1.safetensors"]
    for number in (9, 40, 50):
        (step := tmp_path / out / f"checkpoint-{number}").mkdir(parents=True)
        (step / "config.json").write_text("{}")
        (step / "model.safetensors").write_bytes(data[:-1] if number == 50 else data)
    assert run(capsys, "latest", out) == f"{out}/checkpoint-40\n"
    assert run(capsys, "latest", tmp_path / out) == f"{tmp_path / out}/checkpoint-40\n"
    if out == "out":
        assert run(capsys, "latest", ".", out) == "out/checkpoint-40\n"


def test_prune_hides_around_a_pin_and_restore_brings_back(user, external, connect):
    before = external.objects()
    user.run("pin", "m/1")
    user.run("prune", "m", "--keep-last", 1)
    user.save({"m/step-3.safetensors": b"over"})
    store = connect()
    snapshots.write(store.backend, store.log.state, store.log.index.image())
    assert shown(connect()) == {"m/step-1.safetensors": STEPS["m/step-1.safetensors"], "m/step-3.safetensors": b"over"}
    assert user.json("du")["hidden"] == 2 * STEP_SIZE
    user.run("gc", "--grace", 0)
    assert external.objects() == before
    user.run("restore", "runs/m")
    user.run("restore", "runs/m/step-3.safetensors")
    assert shown(connect()) == STEPS
    user.run("gc", "--delete-hidden")
    assert external.objects() == before


def test_import_packs_and_only_unchanged_hidden_objects_are_deleted(user, external, connect):
    external.put({"other/_SUCCESS": b"", "empty/": b"", "kept/file": b"kept"})
    user.run("pin", "m/1")
    before = shown(connect())
    done = user.json("import", "runs/m")
    assert (done["files"], done["size"]) == (3, 3 * STEP_SIZE) and done["stored"] < 1.1 * STEP_SIZE
    user.run("import", "runs/other")
    user.run("import", "runs/empty")
    assert "nothing to import" in user.run("import", "runs/m")
    assert "the nearest is 'runs/kept'" in user.run("import", "runs/kpet", code=3)
    assert "hidden plain objects" in user.run("du")

    external.put({"m/step-2.safetensors": b"replaced since"})
    assert "Deleted 3 hidden objects" in user.run("gc", "--delete-hidden")
    assert set(external.objects()) == {"m/step-2.safetensors", "kept/file"}
    store = connect()
    assert shown(store) == before and "empty" in store.runs().children
    assert [path for path, entry in walk(store.runs()) if is_external(entry)] == [("kept", "file")]
    assert [step["pinned"] for step in user.json("ls", "m")] == [True, False, False]
    assert not list(store.log.state.marks.hidden())


def test_restoring_a_directory_brings_back_its_empty_files(connect, capsys):
    user = User(connect(), capsys)
    user.save({"job/_SUCCESS": b"", "job/data": b"data"})
    user.remove("job")
    user.run("restore", "runs/job")
    assert user.files() == {"job/_SUCCESS": b"", "job/data": b"data"}
