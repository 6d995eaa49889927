import pytest

from ckptfs.catalog import pointers
from tests.catalog.memory_runs import Runs, torch_saved


def file(kinds):
    import torch

    states = {"w": ("model", {"w": torch.ones(1)}), "o": ("optimizer", {"state": {0: {"m": torch.ones(1)}}})}
    return torch_saved(dict(states[kind] for kind in kinds))


@pytest.mark.parametrize(
    ("files", "loaded"),
    [
        ({"D_step5.pth": "wo", "G_step5.pth": "wo"}, "G_step5.pth"),
        ({"discriminator_step5.pt": "wo", "generator_step5.pt": "w"}, "generator_step5.pt"),
        ({"do_step5.pt": "wo", "g_step5.pt": "w"}, "g_step5.pt"),
        ({"avg_step5.pt": "w", "net_step5.pt": "w"}, "net_step5.pt"),
        ({"critic_step5.pt": "w", "policy_step5.pt": "w"}, "policy_step5.pt"),
        ({"ema_step5.pt": "w", "net_step5.pt": "w", "a_optimizer_step5.pt": "o"}, "net_step5.pt"),
        ({"model_step5.pt": "w", "train_step5.pt": "wo"}, "train_step5.pt"),
        ({"ema_step5.pt": "w", "optimizer_step5.pt": "o"}, "ema_step5.pt"),
    ],
)
def test_of_several_files_with_one_number_the_one_to_resume_from_is_loaded(files, loaded):
    assert Runs({f"m/{name}": file(kinds) for name, kinds in files.items()}).latest("m") == f"m/{loaded}"


def test_tensorflow_reads_our_pointer_and_we_read_its(tmp_path):
    import tensorflow as tf

    tf.train.Checkpoint(v=tf.Variable(1.0)).save(str(tmp_path / 'é "a"'))
    pointer, names = tmp_path / "checkpoint", ['é "a"-1.data-00000-of-00001', 'é "a"-1.index']
    assert pointers.TENSORFLOW.names_step(pointer.read_bytes(), names)
    pointer.write_bytes(pointers.TENSORFLOW.text(names))
    assert tf.train.latest_checkpoint(tmp_path) == str(tmp_path / 'é "a"-1')


@pytest.mark.parametrize(
    ("pointer", "name", "before", "text"),
    [
        (pointers.DEEPSPEED, "global_step5", b"global_step9", b"global_step5"),
        (pointers.MEGATRON, "iter_0000050", b"90", b"50"),
        (pointers.MEGATRON, "global_step_50", b"90", b"50"),
        (pointers.LAST_CHECKPOINT, "epoch_5.pth", b"/work/epoch_9.pth", b"/work/epoch_5.pth"),
        (pointers.LAST_CHECKPOINT, "model_0000005.pth", b"model_0000009.pth", b"model_0000005.pth"),
    ],
)
def test_a_pointer_names_the_step_that_its_text_was_made_for(pointer, name, before, text):
    assert pointer.text([name], before) == text
    assert (pointer.names_step(text + b"\n", [name]), pointer.names_step(before, [name])) == (True, False)
