import numpy as np
import pytest

from ckptfs.catalog.groups import group_tensors
from tests.adapters.gathering import members_of
from tests.catalog.memory_runs import Runs, saved, torch_saved


def flat(names):
    suffixes = {name: "." + name.rpartition(".")[2] for name in names.split()}
    return {name: saved({".bin": ".pt", ".pth": ".pt"}.get(suffix, suffix)) for name, suffix in suffixes.items()}


@pytest.mark.parametrize(
    ("names", "model", "others"),
    [
        ("anything.pt", "anything.pt", ""),
        ("ema.pt", "ema.pt", ""),
        ("my_opt_125m.pt", "my_opt_125m.pt", ""),
        ("lora_rank8.safetensors", "lora_rank8.safetensors", ""),
        ("optimizer.pt", None, "optimizer"),
        ("pytorch_model.bin optim.pt scaler.pt", "pytorch_model.bin", "optimizer scaler"),
        ("model.safetensors head.pt", "model.safetensors", "head"),
        ("net.pt ema.pt stats.npz", "net.pt", "ema stats"),
        ("unet/model.safetensors unet_ema/model.safetensors", "unet/model.safetensors", "unet_ema"),
        ("unet/model.safetensors vae/model.safetensors", None, "unet vae"),
        ("generator_step9.pt discriminator_step9.pt", None, "discriminator generator"),
        ("step-9.pt step-09.pt", None, "step-09.pt step-9.pt"),
        ("model.safetensors pytorch_model.bin", None, "model.safetensors pytorch_model"),
        ("model_rank0.pt", None, "model_rank0"),
        ("rank_0/model.pt rank_1/model.pt", None, "rank_0 rank_1"),
        ("consolidated.00.pth", "consolidated.00.pth", ""),
        ("consolidated.00.pth consolidated.01.pth", None, "consolidated.00 consolidated.01"),
        ("mp_rank_01_model_states.pt", None, "mp_rank_01_model_states"),
        ("mp_rank_00/model_optim_rng.pt", "mp_rank_00/model_optim_rng.pt", ""),
        (
            "mp_rank_00_model_states.pt mp_rank_01_model_states.pt",
            None,
            "mp_rank_00_model_states mp_rank_01_model_states",
        ),
        ("zero_pp_rank_0_mp_rank_00_model_states.pt", None, "zero_pp_rank_0_mp_rank_00_model_states"),
        (
            "mp_rank_00_model_states.pt zero_pp_rank_0_mp_rank_00_optim_states.pt",
            "mp_rank_00_model_states.pt",
            "zero_pp_rank_0_mp_rank_00_optim_states",
        ),
        (
            "model.safetensors global_step5/mp_rank_00_model_states.pt",
            "model.safetensors",
            "mp_rank_00_model_states",
        ),
    ],
)
def test_file_names_decide_which_flat_file_is_the_model(names, model, others):
    grouping = group_tensors(members_of(flat(names)))
    assert (grouping.model and grouping.model.checkpoint.path) == model
    assert sorted(grouping.groups.keys() - {"model"}) == others.split()


def test_no_file_stands_in_for_a_model_that_is_cut_short():
    grouping = group_tensors(members_of({"model.pt": saved()[:-30], "head.pt": saved()}))
    assert (list(grouping.groups), grouping.incomplete) == (["head"], ("model.pt is cut short",))


def test_keys_of_a_file_are_groups_and_cannot_take_a_steps_own_names():
    import torch

    state = {"w": torch.ones(2)}
    keys = ["ema", "layers", "layers_", "source", "index.json", "model.pt", "a/b", ".."]
    runs = Runs({"m/1.pt": torch_saved({"state_dict": state, **dict.fromkeys(keys, state)})})
    expected = ["%2E.", "a%2Fb", "ema", "index.json_", "layers", "layers_", "layers__", "model.pt_", "source_"]
    assert runs.groups("m/1") == expected
    assert sorted(tensor["group"] for tensor in runs.index("m/1")["tensors"]) == sorted(["model", *keys])


def test_without_a_clear_model_there_are_no_layers_or_model_files():
    import torch

    gan = torch_saved({"generator": {"w": torch.ones(2)}, "discriminator": {"w": torch.zeros(2)}})
    runs = Runs({"m/1.pt": gan, "m/2/gan.pt": gan, "m/2/samples.npy": saved(".npy", x=1)})
    assert runs.ls("m/1") == ["discriminator", "generator", "index.json", "source"]
    assert "layers" not in runs.ls("m/2")


@pytest.fixture
def original():
    import torch

    weights = {"a/b": torch.ones(2), "..": torch.ones(1), "h.step1.weight": torch.ones(3, dtype=torch.bfloat16)}
    optimizer = {"state": {0: {"exp_avg": torch.ones(2)}}, "param_groups": []}
    return Runs({"m/step-1.pt": torch_saved({"model": weights, "optimizer": optimizer})})


@pytest.mark.parametrize(
    ("source", "copy", "layers", "step"),
    [
        ("m/1/layers", "e/7/layers", "e/7/layers", "e/7"),
        ("m/1/layers", "e/7", "e/7", "e/7"),
        ("m/1/layers", "e/edited", "e/edited", "e/edited"),
        ("m/1", "e/7", "e/7/layers", "e/7"),
        ("m/1", "e/edited", "e/edited/layers", "e/edited"),
    ],
)
def test_a_directory_of_layer_files_is_a_checkpoint(original, source, copy, layers, step):
    import io

    import torch

    original.copy(source, copy)
    original.put(f"{layers}/a%2Fb.npy", saved(".npy", x=np.float32([5, 6])))
    assert original.steps() == [step, "m/1"]
    assert original.ls(f"{step}/layers") == original.ls("m/1/layers")
    edited = torch.load(io.BytesIO(original.read(f"{step}/model.pt")))
    assert {name: value.tolist() for name, value in edited.items()} == {
        "a/b": [5, 6],
        "..": [1],
        "h.step1.weight": [1] * 3,
    }
    assert edited["h.step1.weight"].dtype == torch.bfloat16
    assert original.index(step)["complete"]


def test_two_files_for_one_layer_or_a_broken_one_give_no_model_file(original):
    original.copy("m/1/layers", "e/7")
    original.copy("m/1/layers/h.step1.weight.npy", "e/7/h.step1.weight.npy")
    assert "several files for the layer h.step1.weight" in original.index("e/7")["incomplete"][0]
    assert (len(original.ls("e/7/layers")), original.node("e/7/model.pt")) == (4, None)
    original.put("e/7/h.step1.weight.safetensors", None)
    assert original.node("e/7/model.pt")
    original.put("e/7/h.step1.weight.npy", b"")
    assert original.node("e/7/model.pt") is None


def test_a_copied_index_gives_back_a_shortened_name():
    name = "long" * 100
    runs = Runs({"m/1.pt": saved(**{name: 1, "b": 2})})
    runs.copy("m/1/layers", "e/7/layers")
    assert "copy the step's index.json" in runs.index("e/7")["incomplete"][0]
    runs.copy("m/1/index.json", "e/7/index.json")
    assert sorted(runs.models.step(runs.tree, "e").arrays()) == ["b", name]
