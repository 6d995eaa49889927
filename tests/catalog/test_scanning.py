import cProfile
import dataclasses
import pstats
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptfs.catalog import file_names, scanning
from ckptfs.catalog.latest import choose
from ckptfs.catalog.timeline import Timeline
from ckptfs.store.log import entries
from tests.catalog.memory_runs import Runs, saved
from tests.storing import SOAK

PT = saved()
TRAINER = "team/bert/checkpoint-500/"

TABLE = [
    ("gpt2/step-100.pt", "gpt2/100"),
    ("gpt2/100/model.safetensors", "gpt2/100"),
    ("gpt2/cp-0100.ckpt.index gpt2/cp-0100.ckpt.data-00000-of-00001", "gpt2/100"),
    ("gpt2/iter_0000100/mp_rank_00/model_optim_rng.pt", "gpt2/100"),
    (f"{TRAINER}model-00001-of-00002.safetensors {TRAINER}optimizer.pt", "team/bert/500"),
    (f"{TRAINER}unet/diffusion_pytorch_model.safetensors {TRAINER}optimizer_0/__0_0.distcp", "team/bert/500"),
    (f"{TRAINER}global_step500/mp_rank_00_model_states.pt", "team/bert/500"),
    ("lit/version_0/checkpoints/epoch=3-step=1200.ckpt", "lit/version_0/checkpoints/1200"),
    ("lit/version_0/checkpoints/epoch=3-step=1200.ckpt/__0_0.distcp", "lit/version_0/checkpoints/1200"),
    ("k/weights.03-0.4521.keras", "k/3"),
    ("lenet/net-0003.params lenet/net-symbol.json", "lenet/3"),
    ("jobs/81234/checkpoint-500/model.safetensors", "jobs/81234/500"),
    ("serving/1/saved_model.pb serving/1/variables/variables.index", "serving/1"),
    ("gpt2/best.pt", "gpt2/best"),
    ("hub/model-00001-of-00004.safetensors hub/model.safetensors.index.json", "hub/model"),
    ("resnet50/model.pt", "resnet50/model"),
    ("2027/model.pt", "2027/model"),
    ("cv/fold_3/best.pt", "cv/fold_3/best"),
    ("model.pt", "_/model"),
    ("gpt2/latest.pt", "gpt2/latest.pt"),
    ("gpt2/.tmpAb3xYz gpt2/tmp-checkpoint-5/model.safetensors gpt2/step-1.pt.tmp", ""),
    ("checkpoint-500/model.pt", "checkpoint-500/model"),
    ("m/20240115/model.pt m/seed/42/model.pt", "m/20240115/model m/seed/42/model"),
    ("m/step-5/epoch-1.pt m/7/3/model.pt", "m/5 m/7"),
    ("jobs/7/out/step-5.pt", "jobs/7/out/5"),
    ("m/step-5.json m/7/config.json m/training_args.bin", ""),
    ("m/final/.metadata m/final/__0_0.distcp", "m/final"),
    ("m/export/saved_model.pb m/export/variables/variables.index", "m/export"),
    ("m/last.ckpt/latest m/last.ckpt/checkpoint/mp_rank_00_model_states.pt", "m/last.ckpt"),
    ("m/edited/a.npy m/edited/b.npy m/other/layers/a.npy", "m/edited m/other"),
    ("m/7/step1.weight.npy m/7/step2.weight.npy", "m/7"),
    ("hub/model.fp16-00001-of-00002.safetensors hub/model.safetensors.index.fp16.json", "hub/model.fp16"),
    ("hub/layers-0.safetensors hub/layers-1.safetensors hub/model.safetensors.index.json", "hub/model"),
    ("k/epoch_00001.weights.h5 k/epoch_00002.weights.h5", "k/1 k/2"),
    ("k/net_00000.weights.h5 k/net_00001.weights.h5 k/net.weights.json", "k/net"),
    ("cv/fold-1-of-5.pt cv/fold-2-of-5.pt", "cv/fold-1-of-5 cv/fold-2-of-5"),
    ("m/best.pt m/best.safetensors", "m/best.pt m/best.safetensors"),
    ("m/best.pt m/best/model.pt m/step-1.pt", "m/1 m/best.pt m/best/model"),
    ("m/latest/model.pt m/step-1.pt", "m/1 m/latest_/model"),
    ("m/100/step-1.pt m/step-100.pt", "m/100 m/100_/1"),
    ("_/a.pt b.pt", "_/b __/a"),
    ("m/step-100.pt m/step-0100/model.pt", "m/100"),
]


@pytest.mark.parametrize(("paths", "expected"), TABLE)
def test_names_in_runs_give_steps_in_models_without_a_read(paths, expected):
    runs = Runs({path: b"{}" if path.endswith((".json", ".pb", "latest")) else PT for path in paths.split()})
    assert runs.steps() == expected.split()
    assert all(runs.node(step) for step in expected.split())
    assert runs.ls() == sorted({step.partition("/")[0] for step in expected.split()})
    assert runs.layouts_read == runs.bytes_read == 0


def test_source_links_lead_to_a_steps_files_or_the_contents_of_its_directory():
    files = [
        "a/b/step-1.pt",
        "a/b/step-1.json",
        "a/b/step-2/model.pt",
        "a/b/step-2/tok/x",
        "a/b/step-2/y.tmp",
        "top.pt",
    ]
    runs = Runs({name: PT if name.endswith(".pt") else b"" for name in files})
    assert runs.sources("a/b/1") == ["runs/a/b/step-1.json", "runs/a/b/step-1.pt"]
    assert runs.sources("a/b/2") == ["runs/a/b/step-2/model.pt", "runs/a/b/step-2/tok"]
    assert runs.sources("_/top") == ["runs/top.pt"]


def test_the_symbol_file_serves_every_epoch_and_belongs_to_none():
    runs = Runs(
        {"m/net-0001.params": saved(".params"), "m/net-0002.params": saved(".params"), "m/net-symbol.json": b""}
    )
    assert runs.sources("m/2") == ["runs/m/net-0002.params", "runs/m/net-symbol.json"]
    assert runs.models.step(runs.tree, "m", 1).paths == [("m", "net-0001.params")]
    assert runs.latest("m") == "m/net-0002.params"


def test_a_link_to_a_step_is_another_name_for_it():
    runs = Runs({"m/epoch=0-step=5.ckpt": PT, "m/step-9/model.pt": PT, "m/last.ckpt": "epoch=0-step=5.ckpt"})
    runs.put("m/best", "./step-9/")
    runs.put("m/latest", "epoch=0-step=5.ckpt")
    runs.put("m/best-step-5.ckpt", "epoch=0-step=5.ckpt")
    assert runs.steps() == ["m/5", "m/9"]
    assert [runs.node(f"m/{name}").target for name in ("last", "best", "latest")] == ["5", "9", "9"]
    assert runs.groups("m/5") == ["layers"]


def test_a_link_to_a_file_elsewhere_follows_that_file():
    runs = Runs({"base/w.pt": saved(w=1), "m/7/model.pt": "../../base/w.pt"})
    assert runs.array("m/7/layers/w.npy") == 1
    runs.put("base/w.pt", saved(w=2))
    assert runs.array("m/7/layers/w.npy") == 2
    assert runs.ls("m") == ["7", "latest"]
    for target in (None, "w.pt", "/base/x.pt", "../../x.pt"):
        runs.put("base/w.pt", target)
        assert runs.index("m/7")["incomplete"] == ["model.pt is a link to no file in runs/"]
        assert runs.ls("m") == ["7"]


def test_a_save_rescans_only_the_directories_above_it():
    runs = Runs({"a/step-1.pt": PT, "b/step-1.pt": PT, "b/sub/step-1.pt": PT})
    before = scanning.scan(runs.tree)
    runs.put("b/step-2.pt", PT)
    after = scanning.scan(runs.tree, before)
    assert after.models["a"] is before.models["a"]
    assert after.models["b"].models["sub"] is before.models["b"].models["sub"]
    assert after.models["b"].steps["1"] is before.models["b"].steps["1"]
    assert scanning.scan(runs.tree, after) is after


def test_a_temporary_file_stays_hidden_from_one_scan_to_the_next():
    runs = Runs({"m/step-1.pt": PT, "m/.tmpAb3xYz": PT})
    assert runs.steps() == ["m/1"]
    runs.put("m/step-2.pt", PT)
    assert runs.steps() == ["m/1", "m/2"]


def test_very_deep_directories_do_not_break_the_rest():
    runs = Runs({"d/" * 400 + "model.pt": PT, "m/1/" + "d/" * 400 + "x.pt": PT, "m/1/model.pt": PT})
    assert runs.steps() == ["m/1"]
    assert runs.groups("m/1") == ["layers"]


DIRECTORIES = ["m", "_", "__", "7", "step-7", "step-07", "latest", "best", "layers", "source", "index.json", "unet"]
STEMS = ["7", "step-7", "step-007", "g_step7", "best", "latest", "model", "optimizer", "layers", "source", "rank0", "_"]
PATHS = st.builds(
    lambda directories, *name: "/".join([*directories, "".join(name)]),
    st.lists(st.sampled_from(DIRECTORIES), max_size=3),
    st.sampled_from(STEMS),
    st.sampled_from([".pt", ".safetensors", ".npy"]),
)


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(PATHS, min_size=1, max_size=12, unique=True), st.randoms())
def test_arrival_order_changes_no_name_and_every_tensor_is_reachable(paths, rng):
    files = [(path, saved("." + path.rpartition(".")[2], w=value)) for value, path in enumerate(paths)]
    views = []
    for _ in range(2):
        runs = Runs()
        for path, data in rng.sample(files, len(files)):
            runs.put(path, data)
            runs.steps()
        names = [f"{step}/{tensor['file']}" for step in runs.steps() for tensor in runs.index(step)["tensors"]]
        views.append({name: int(runs.array(name)) for name in names})
    assert views[0] == views[1]
    assert sorted(views[0].values()) == list(range(len(paths)))


RESCANNED = """
    step-1.pt step-1.json step-01.pt step-2.pt 1.pt 1/x.pt 1/step-3.pt best.pt best.json net-0001.params net-0001.states
    net-0002.params net-symbol.json last.pt latest cp.weights.json cp_00001.weights.h5 cp_00002.weights.h5 2
    checkpoint-2/config.json checkpoint-5/x.pt checkpoint-6/trainer_state.json cp-4.index cp-4.data-00000-of-00001
    step-7.pt step-7.json step-7.png step-8.pt step-9.pt step-9.pt.tmp G_7.pt D_7.pt optimizer_8.pt epoch_0_step_9.pt
    epoch_1_step_9.pt step-8-v1.pt model_3.safetensors model_3.txt model_2k.pt step-2000.pt model.safetensors
    model.safetensors.index.json model_4.safetensors.index.json vocab.txt tokenizer/vocab.txt ckpt_20240115.pt
    ckpt_20240116.pt a.npy b.npy 7/best.pt latest/x.pt sub/step-1.pt layers/a.npy saved_model.pb __0_0.distcp
    state.v7 state.v8 state.json config.json
""".split()  # noqa: SIM905


def described(runs, scan):
    def names(listings):
        return [each.name for each in listings]

    listings = [[getattr(each, field.name) for field in dataclasses.fields(each)] for each in scan.steps.values()]
    series = [(name, *map(names, orders)) for name, orders in scan.steps.series.items()]
    flags = scan.holds_checkpoint, scan.holds_worded_step, scan.is_checkpoint, sorted(scan.temporary)
    choice = choose(Timeline(runs.models._reader, runs.tree, "m", scan))
    latest = choice.step and choice.step.name, choice.reason, names(choice.passed_over)
    below = {name: described(runs, each) for name, each in scan.below.items()}
    models = [(name, model.directory) for name, model in scan.models.items()]
    return listings, series, names(scan.steps.newest_first), flags, latest, dict(scan.aliases), models, below


@pytest.mark.parametrize("seed", range(6 * SOAK))
def test_a_rescan_finds_what_a_first_scan_does(monkeypatch, seed):
    monkeypatch.setattr(scanning, "_SMALL", 4)
    monkeypatch.setattr(entries, "_LARGE", 8)
    rng, runs, scan = random.Random(seed), Runs(), None
    names, patterns = rng.sample(RESCANNED, rng.choice([15, 30, 50])), rng.choice([{}, {}, {"m": "state.v{step}"}])
    directory = rng.choice(["m/", "m/", "m/", "seeds/", "m/inner/", ""])
    for turn in range(150):
        for name in rng.sample(names, rng.randint(1, 2)):
            data = rng.choice([*[None, saved(w=turn)] * 3, *[b"[%d]" % turn] * 2, rng.choice(names)])
            runs.put(directory + name, data)
        scan = scanning.scan(runs.tree, scan, patterns)
        assert described(runs, scan) == described(runs, scanning.scan(runs.tree, None, patterns))


@pytest.mark.parametrize("layout", ["step-{}.pt", "sample-{}.json", "step-{}/model.pt", "data-{}/sample.json"])
def test_one_more_file_costs_latest_no_more_calls_in_a_larger_directory(layout):
    def calls(count):
        runs = Runs({"m/best.pt": PT, "m/last": "best.pt", "m/model.pt": PT})
        files = {False: runs.file(b"{}"), True: runs.file(PT)}
        step = layout if layout.endswith(".pt") else "step-{}.pt"
        for name in (*map(layout.format, range(count)), step.format(1), step.format(2)):
            runs.put(f"m/{name}", files[name.endswith(".pt")])
        runs.latest("m")
        runs.put("m/" + step.format(9999), PT)
        with cProfile.Profile() as profile:
            assert runs.latest("m") == "m/" + step.format(9999)
        return pstats.Stats(profile).total_calls

    assert calls(2000) < calls(200) + 1000


def test_a_rescan_parses_only_the_names_that_a_change_can_bear_on(monkeypatch):
    runs, parsed, numbered = Runs({f"m/step-{step}.pt": PT for step in range(50)}), [], file_names.numbered
    before = scanning.scan(runs.tree)
    monkeypatch.setattr(
        file_names, "numbered", lambda name, **options: parsed.append(name) or numbered(name, **options)
    )
    runs.put("m/step-50.pt", PT)
    assert len(scanning.scan(runs.tree, before).models["m"].steps) == 51
    assert parsed == ["step-50.pt"]
