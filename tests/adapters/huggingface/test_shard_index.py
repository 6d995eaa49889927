import json

import numpy as np
import pytest

from ckptfs.adapters import registry
from tests.adapters.fuzzing import damaged_copies
from tests.adapters.gathering import assert_same_arrays, files_under, gathered, member_of, members_of, values_of
from tests.adapters.reading import saved

INDEX = "hub/model.safetensors.index.json"


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    from transformers import GPT2Config, GPT2Model

    directory = tmp_path_factory.mktemp("shards")
    model = GPT2Model(GPT2Config(vocab_size=64, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    model.save_pretrained(directory / "hub", max_shard_size=2500)
    return files_under(directory), {name: tensor.numpy() for name, tensor in model.state_dict().items()}


@pytest.fixture
def files(pretrained):
    return dict(pretrained[0])


def last_shard(files):
    return max(name for name in files if name.endswith(".safetensors"))


@pytest.mark.parametrize("mark", [b"", b"\xef\xbb\xbf"])
def test_an_index_joins_its_shards_into_one_model(files, pretrained, mark):
    files[INDEX] = mark + files[INDEX]
    (checkpoint,) = gathered(files)
    assert (checkpoint.path, checkpoint.format, checkpoint.incomplete) == ("hub", "safetensors", "")
    assert checkpoint.files[0] == INDEX and len(checkpoint.files) > 2
    assert_same_arrays(values_of(checkpoint, files, ""), pretrained[1])


def test_torch_shards_are_joined_and_a_tensor_that_they_lack_is_named():
    first, second = (f"pytorch_model-0000{number}-of-00002.bin" for number in (1, 2))
    index = json.dumps({"weight_map": {"a": first, "b": second, "c": second}}).encode()
    files = {first: saved({"a": np.ones(1)}), second: saved({"b": np.ones(2)}), "pytorch_model.bin.index.json": index}
    (checkpoint,) = gathered(files)
    assert (checkpoint.path, checkpoint.format, checkpoint.problem) == ("", "torch", f"{second} lacks 'c'")
    assert_same_arrays(values_of(checkpoint, files, ""), {"a": np.ones(1), "b": np.ones(2)})


@pytest.mark.parametrize("keep", [0, -1, None])
def test_a_missing_or_cut_shard_is_named(files, keep):
    name = last_shard(files)
    data = files.pop(name)
    (checkpoint,) = gathered(files if keep is None else {**files, name: data[:keep]})
    assert checkpoint.incomplete.startswith(f"{name} is {'missing' if keep is None else 'cut short'}")


def test_shards_without_a_whole_index_are_one_incomplete_checkpoint(files):
    (cut,) = gathered({**files, INDEX: b'{\n"metadata": {},\n"weight_'})
    assert cut.incomplete == f"{INDEX} is cut short or is not JSON (line 3)"
    (alone,) = gathered({last_shard(files): files[last_shard(files)]})
    assert alone.path == "hub" and "has 1 of" in alone.incomplete


def test_other_indexes_and_sharded_data_are_no_checkpoint():
    assert gathered({"search.index.json": b"[1]", "bad.index.json": b"{", "train-00001-of-00002.bin": b"tokens"}) == []


def test_a_damaged_index_never_hides_a_shard(files):
    members = members_of(files)
    for copy in damaged_copies(files[INDEX], seed=7, rounds=300):
        found = registry.gather({**members, INDEX: member_of(copy)})
        assert last_shard(files) in {name for checkpoint in found for name in checkpoint.files}
