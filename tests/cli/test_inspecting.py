import io
import json
import os
import random
import sys

import numpy as np
import pytest
from click.shell_completion import ShellComplete
from safetensors.numpy import save as safetensors_file

from ckptfs.cli.main import ckptfs
from ckptfs.cli.output import heat_map
from ckptfs.cli.output.tables import layout
from ckptfs.operations.inspecting.comparison import LayerChange, compare
from ckptfs.operations.inspecting.layers import layers_of
from ckptfs.operations.view import view_of
from ckptfs.store.collector import collect
from tests import mounting
from tests.catalog.memory_runs import saved, torch_saved
from tests.cli.commands import User


def noise(seed, size=50_000):
    return np.random.default_rng(seed).normal(size=size).astype("float32")


@pytest.fixture
def trained(user):
    """Two whole steps with tied weights and an optimizer, and a third that is cut short."""
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Embedding(50, 8), torch.nn.Linear(8, 8), torch.nn.Linear(8, 50, bias=False))
    model[2].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    for step in (9, 10, 11):
        model(torch.arange(50)).square().mean().backward()
        optimizer.step()
        data = torch_saved({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "loss": 1 / step})
        user.save({f"team/net/step-{step}.pt": data[:2000] if step == 11 else data})
    return model


def test_ls_lists_models_steps_and_files(user, trained):
    (model,) = user.json("ls")
    assert (model["model"], model["steps"], model["latest"]) == ("team/net", 3, "10")
    assert model["size"] == sum(map(len, user.files().values()))
    assert user.json("ls", "team/") == [model] and "team/net" in user.run("ls")
    lines = user.run("ls", "team/net").splitlines()
    assert [line.split()[0] for line in lines] == ["STEP", "9", "10", "11"]
    assert "latest" in lines[2] and "loss=0.1" in lines[2] and "incomplete" in lines[3]
    assert user.json("ls", "team/net/latest")["files"][0]["path"] == "runs/team/net/step-10.pt"
    assert "step-9.pt" in user.run("ls", "models/team/net/9")


def test_ls_shows_a_trainers_metrics(user):
    state = {"global_step": 5, "log_history": [{"step": 5, "eval_loss": 0.25, "loss": float("nan")}]}
    files = {"model.safetensors": safetensors_file({"w": noise(0)}), "trainer_state.json": json.dumps(state).encode()}
    user.save({f"m/checkpoint-5/{name}": data for name, data in files.items()})
    assert "eval_loss=0.25" in user.run("ls", "m")
    assert user.json("ls", "m")[0]["metadata"]["metrics"]["eval_loss"] == 0.25


def test_show_counts_tied_weights_once(user, trained):
    found = user.json("show", "team/net")
    assert [each["name"] for each in found["tensors"]] == list(trained.state_dict())
    assert [each["group"] for each in found["groups"]] == ["model", "optimizer"]
    assert found["groups"][0]["parameters"] == sum(each.numel() for each in trained.parameters())
    assert "50x8" in user.run("show", "team/net/9", "--group", "optimizer", "--layers", "*exp_avg")
    assert user.json("show", "team/net/11")["problems"]


def test_show_stats_finds_what_is_not_finite(user):
    user.save({"m/1.safetensors": safetensors_file({"w[0]": np.array([1, 3, np.nan, np.inf, -np.inf])})})
    (found,) = user.json("show", "m/1", "--stats", "--layers", "w[0]")["tensors"]
    assert [found[key] for key in ("mean", "std", "min", "max", "nan", "inf")] == [2, 1, 1, 3, 1, 2]
    assert "1 NaN, 2 Inf" in user.run("show", "m/1", "--stats")


def test_diff_names_each_kind_of_change(user):
    ones = np.ones(4, "float32")
    before = dict.fromkeys(("same", "moved", "broken", "cast", "reshaped", "gone"), ones)
    after = {**before, "moved": 2 * ones, "broken": ones * np.nan, "cast": ones.astype("float16"), "new": ones}
    after["reshaped"] = after.pop("gone").reshape(2, 2)
    np.savez_compressed(packed := io.BytesIO(), **after)
    user.save({"m/1.safetensors": safetensors_file(before), "m/2.npz": packed.getvalue()})
    found = user.json("diff", "m/1", "m/2")
    by_name = {each["name"]: each for each in found["tensors"]}
    assert [found[kind] for kind in ("changed", "added", "removed", "equal")] == [4, 1, 1, 1]
    assert [by_name["moved"][key] for key in ("changed", "largest", "relative")] == [4, 1, 0.5]
    assert (by_name["broken"]["nan"], by_name["cast"]["changed"], by_name["gone"]["change"]) == (4, 0, "removed")
    printed = user.run("diff", "m/1", "m/2")
    assert all(note in printed for note in ("4 NaN", "float32 -> float16", "4 -> 2x2", "100%"))


def test_repeated_layers_add_up(user, trained):
    found = user.json("diff", "team/net/9", "team/net/10", "--layers", "*bias", "--layers", "0.*")
    assert sorted(each["name"] for each in found["tensors"]) == ["0.weight", "1.bias"]
    assert "no tensor matches '7.*'" in user.run("show", "team/net", "--layers", "7.*", "--layers", "0.*", code=3)


@pytest.mark.parametrize(
    ("line", "option"),
    [
        ("prune m --keep-best 1 --metric loss --mode min --keep-best 1 --metric error --mode min", "--metric"),
        ("prune m --keep-every 10 --keep-every 25", "--keep-every"),
        ("show m --group model --group optimizer", "--group"),
        ("sync store --model m --pull --once --step 1 --step 2", "--step"),
    ],
)
def test_an_option_that_cannot_add_up_refuses_a_second_value(user, line, option):
    assert f"{option} takes one value" in user.run(*line.split(), code=2)


def test_views_of_one_storage_are_told_apart(user):
    import torch

    flat = torch.arange(40_000.0)
    square = flat.view(200, 200)
    user.save({"m/1.pt": torch_saved({"a": flat[:100], "b": square, "c": flat[5:9]})})
    user.save({"m/2.pt": torch_saved({"a": flat[100:200], "b": square.T, "c": flat[5:9].clone()})})
    assert [each["name"] for each in user.json("diff", "m/1", "m/2")["tensors"]] == ["a", "b"]


def test_diff_fetches_no_equal_layer_even_from_another_format(user, connect):
    import torch

    before = {f"layer{n}": noise(n, 20_000 if n % 2 else 500_000) for n in range(10)}
    after = {name: values + 1 if values.size == 20_000 else values for name, values in before.items()}
    user.save({"m/1.safetensors": safetensors_file(before)})
    user.save({"m/2.pt": torch_saved({name: torch.from_numpy(values) for name, values in after.items()})})
    view = view_of(connect(user.store.backend.url))
    found = compare(*layers_of(view, [view.step("m/1"), view.step("m/2")], None), lambda done, total: None)
    assert [each.kind for each in found.values()] == ["equal", "changed"] * 5
    assert view.store.chunks.fetched_bytes < 2 * 5 * 80_000


def test_du_predicts_what_the_collector_keeps_and_frees(user):
    frozen, tuned = noise(0), noise(1, 200_000)
    for step in range(4):
        tuned = tuned.copy()
        tuned[step::50] += 1
        user.save(
            {f"m/{step}.safetensors": safetensors_file({"frozen": frozen, "tuned": tuned, "own": noise(step + 2)})}
        )
    user.save({"copy/best.safetensors": user.files()["m/2.safetensors"], "notes": random.Random(0).randbytes(5000)})
    assert any(each.base for each in user.store.log.index.locations())
    found = user.json("du")
    steps = {each["step"]: each for each in found["models"][1]["steps"]}
    assert found["size"] == sum(map(len, user.files().values())) and found["other"]["size"] == 5000
    assert found["stored"] == found["current"] == sum(user.store.log.index.pack_sizes().values())
    assert steps["2"]["frees"] == 0 and steps["0"]["frees"] < noise(0).nbytes  # the others are deltas of step 0
    assert "m (all)" in user.run("du") and "copy" not in user.run("du", "m")
    for step in "0312":
        before = user.json("du", "m")
        frees = next(each["frees"] for each in before["models"][0]["steps"] if each["step"] == step)
        user.remove(f"m/{step}.safetensors")
        after = user.json("du")
        assert before["current"] - after["current"] == after["history"] - before["history"] == frees
    assert "for earlier versions" in user.run("du")
    user.remove("notes")
    kept = user.json("du")["models"][0]["stored"]
    assert kept <= collect(user.store, grace=0).stored_bytes <= 1.1 * kept


def test_plot_marks_a_nan_for_as_long_as_it_stays(user, tmp_path):
    from matplotlib.image import imread

    odd, broken = "$\\frac{$ _^\n層", np.array([np.nan, 1.0])
    for step, moving in enumerate([[1.0], [2.0], [np.inf]]):
        late = {"late": np.ones(2)} if step else {}
        user.save({f"$m^^$/{step}.safetensors": safetensors_file({odd: broken, "moving": np.array(moving), **late})})
    layers = user.json("plot", "$m^^$")["layers"]
    assert [each["nan"] for each in layers[odd]] == [1, 1, 1]
    assert [(each["relative"], each["inf"]) for each in layers["moving"]] == [(None, 0), (0.5, 0), (None, 1)]
    assert layers["late"][0] is None and layers["late"][2]["equal"]
    assert "first NaN or Inf is at step 0" in user.run("plot", "$m^^$", "-o", tmp_path / "moves.png")
    red = (np.round(imread(tmp_path / "moves.png")[..., :3] * 255) == (0xE3, 0x1A, 0x1C)).all(axis=-1)
    assert red.mean() > 0.03


def test_a_plot_of_very_many_layers_loses_no_nan():
    moves = {f"h.{n}": [LayerChange(None, False, 0, 0), LayerChange(0.0, True, n == 2501, 0)] for n in range(5000)}
    axes = heat_map.draw("m", ["1", "2"], dict(sorted(moves.items()))).axes[0]
    assert len(axes.get_yticks()) <= 400 and axes.collections[0].get_offsets().tolist() == [[1, 2501 // 13]]


def test_plot_says_what_it_lacks(user, tmp_path, monkeypatch):
    user.save({"m/1.safetensors": safetensors_file({"w": noise(0)})})
    assert "two steps" in user.run("plot", "m", "--json", code=3)
    assert "-o" in user.run("plot", "m", code=2)
    assert ".png" in user.run("plot", "m", "-o", tmp_path / "x", code=2)
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert user.run("plot", "m", "-o", "x.png", code=2) == "ckptfs: plot needs matplotlib: pip install 'ckptfs[plot]'\n"


def test_a_mistyped_name_gets_the_nearest(user, trained):
    for arguments, cure in [
        (["ls", "team/nte"], "the nearest is 'team/net'"),
        (["du", "taem/net"], "the nearest is 'team/net'"),
        (["show", "team/nte/10"], "the nearest is 'team/net'"),
        (["show", "net"], "the nearest is 'team/net'"),
        (["show", "team/bird"], "there is 'team/net'"),
        (["diff", "team/net/9", "team/net/100"], "the nearest is '11'"),
        (["show", "team/net", "--layers", "1.wieght"], "'1.weight'"),
        (["show", "team/net", "--group", "opt"], "'model', 'optimizer'"),
    ]:
        assert user.run(*arguments, code=3).endswith(f" {cure}\n")


def test_a_file_that_all_epochs_share_gives_none_its_pin_or_its_time(user):
    user.save({f"m/net-000{n}.params": saved(".params") for n in (1, 2)})
    before = user.json("ls", "m")
    user.save({"m/net-symbol.json": b"{}"})
    user.run("pin", "m/1")
    after = user.json("ls", "m")
    assert [each["pinned"] for each in after] == [True, False]
    assert [each["saved"] for each in after] == [each["saved"] for each in before]


def test_names_cannot_steer_the_terminal(user):
    user.save({f"\x1b[2J/{step}.safetensors": safetensors_file({"\x1b\x9b": noise(step)}) for step in (1, 2)})
    for arguments in (["ls"], ["du"], ["show", "\x1b[2J"], ["diff", "\x1b[2J/1", "\x1b[2J/2"]):
        assert "\\x1b" in (printed := user.run(*arguments)) and printed.replace("\n", "").isprintable()
        assert user.run(*arguments, "--json").rstrip().isprintable()


def test_tables_fit_a_terminal_and_are_whole_in_a_pipe():
    rows = [["encoder." * 9 + "weight", "1", ""], ["層" * 30, "200", ""]]
    assert layout("~NAME >SIZE NOTE", rows, 27) == [
        "NAME                   SIZE",
        "encod….encoder.weight     1",
        "層層…層層層層層層層層   200",
    ]
    assert layout("~NAME >SIZE NOTE", rows, None)[1].startswith(rows[0][0])
    assert layout("~NAME >SIZE NOTE", [], 80) == []
    assert [layout("~NAME ?SIZE NOTE", rows, width)[0].split() for width in (37, 38)] == [["NAME"], ["NAME", "SIZE"]]


def test_the_shell_completes_models_steps_and_paths(user, trained, tmp_path):
    def complete(command, typed, store=user.store.backend.url):
        shell = ShellComplete(ckptfs, {}, "ckptfs", "_CKPTFS_COMPLETE")
        return [each.value for each in shell.get_completions([command, store], typed)]

    user.remove("team/net/step-9.pt")
    assert complete("plot", "t") == ["team/net"]
    assert complete("show", "t") == [f"team/net/{step}" for step in ("", "10", "11", "latest")]
    assert complete("export", "models/team/net/latest/model.s") == ["models/team/net/latest/model.safetensors"]
    assert complete("export", "runs/t") == ["runs/team/", "runs/team/net/"]
    assert complete("restore", "runs/team/net/step-9") == ["runs/team/net/step-9.pt"]
    assert complete("show", "", store=str(tmp_path / "nothing")) == complete("export", "runs/x/y") == []


def test_bash_completes_words_that_it_cuts_at_colons_and_equals_signs(connect, capsys, server, url):
    User(connect(), capsys).save({"m/epoch=3.ckpt": b"x"})
    endpoint = ["--endpoint-url", "=", "http", ":", "//127.0.0.1", ":", str(server.port)]
    words = ["ckptfs", "log", *endpoint, "s3", ":", url[3:].replace(" ", "\\ "), "runs/m/epoch", "="]
    asked = {"_CKPTFS_COMPLETE": "bash_complete", "COMP_WORDS": "\n".join(words), "COMP_CWORD": str(len(words) - 1)}
    assert mounting.ckptfs(env={**os.environ, **asked}).stdout == "plain,3.ckpt\n"
