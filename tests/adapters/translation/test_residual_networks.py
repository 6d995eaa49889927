"""ResNets with timm's names and order, into Keras twins. Many of their layers have one shape, some side by side."""

import numpy as np
import pytest

from ckptfs.adapters.translation.map_file import parse
from ckptfs.adapters.translation.translate import Unsettled
from ckptfs.operations.copying.conversion import convert
from tests.adapters.translation.architectures import trained

pytestmark = pytest.mark.xdist_group("translation")

BASIC, BOTTLENECK = ((3, 1), (3, 1)), ((1, 1), (3, 1), (1, 4))  # each convolution's size and widening


def resnet(block):
    """Yields each block's name and its branches, as (convolution, norm, inputs, outputs, size)."""
    inputs = 4
    for stage, width in enumerate((4, 8), 1):
        for index in range(2):
            name, main, channels = f"layer{stage}.{index}", [], inputs
            for number, (size, factor) in enumerate(block, 1):
                main.append((f"{name}.conv{number}", f"{name}.bn{number}", channels, channels := width * factor, size))
            shortcut = [(f"{name}.downsample.0", f"{name}.downsample.1", inputs, channels, 1)] * (inputs != channels)
            yield main, shortcut
            inputs = channels


STEM = ("conv1", "bn1", 3, 4, 7)


def save_source(path, block):
    import torch
    from safetensors.torch import save_file

    state = {}
    for conv, norm, inputs, outputs, size in (STEM, *(unit for it in resnet(block) for unit in (*it[0], *it[1]))):
        state |= torch.nn.Conv2d(inputs, outputs, size, bias=False).state_dict(prefix=f"{conv}.")
        state |= torch.nn.BatchNorm2d(outputs).state_dict(prefix=f"{norm}.")
    for seed, (key, tensor) in enumerate(state.items()):
        tensor.copy_(torch.from_numpy(np.asarray(trained(key, tensor.shape, seed))))
    (torch.save if path.suffix == ".pt" else save_file)(state, path)
    return state


def twin(block, named=False, shortcut_first=False, nested=False):
    """A Keras model, and its layers by the names that torch has for them."""
    import keras

    twins = {}

    def branch(x, units):
        for conv, norm, _, outputs, size in units:
            names = [name.replace(".", "_") if named else None for name in (conv, norm)]
            twins[conv] = keras.layers.Conv2D(outputs, size, padding="same", use_bias=False, name=names[0])
            twins[norm] = keras.layers.BatchNormalization(name=names[1])
            unit = [twins[conv], twins[norm], keras.layers.ReLU()]
            for layer in [keras.Sequential(unit)] if nested and size == 7 else unit:
                x = layer(x)
        return x

    x = branch(image := keras.Input((8, 8, 3)), [STEM])
    for branches in resnet(block):
        x = keras.layers.Add()([branch(x, units) for units in branches[:: -1 if shortcut_first else 1]])
    return keras.Model(image, x), twins


def translated(folder, model, source, suffix, mapping=""):
    (model.save if suffix == ".keras" else model.save_weights)(folder / f"fresh{suffix}")
    done = convert(folder / source, folder / f"out{suffix}", like=folder / f"fresh{suffix}", rules=parse(mapping))
    model.load_weights(folder / f"out{suffix}")
    return done.mapping


def assert_filled(twins, state):
    for name, layer in twins.items():
        weight = state[f"{name}.weight"].numpy()
        np.testing.assert_array_equal(
            layer.get_weights()[0], weight.transpose(2, 3, 1, 0) if weight.ndim > 1 else weight
        )


@pytest.mark.parametrize(
    ("block", "source", "suffix", "options"),
    [
        (BASIC, "m.pt", ".weights.h5", {"named": True}),
        (BOTTLENECK, "m.safetensors", ".keras", {"named": True}),
        (BASIC, "m.pt", ".keras", {"nested": True}),
        (BASIC, "m.safetensors", ".keras", {"shortcut_first": True}),
    ],
)
def test_like_names_or_the_graph_leave_no_question_in_either_direction(tmp_path, block, source, suffix, options):
    import torch

    state, (model, twins) = save_source(tmp_path / source, block), twin(block, **options)
    translated(tmp_path, model, source, suffix)
    assert_filled(twins, state)
    convert(tmp_path / f"out{suffix}", tmp_path / "back.pt", like=tmp_path / source)
    back = torch.load(tmp_path / "back.pt")
    assert all(torch.equal(back[key], tensor) for key, tensor in state.items() if tensor.ndim)


@pytest.mark.parametrize("shortcut_first", [False, True])
@pytest.mark.parametrize(("block", "suffix"), [(BASIC, ".weights.h5"), (BOTTLENECK, ".keras")])
def test_what_is_left_open_is_asked_and_each_guess_is_right(tmp_path, block, suffix, shortcut_first):
    state, (model, twins) = save_source(tmp_path / "m.pt", block), twin(block, shortcut_first=shortcut_first)
    with pytest.raises(Unsettled) as caught:
        translated(tmp_path, model, "m.pt", suffix)
    translated(tmp_path, model, "m.pt", suffix, caught.value.proposal)
    assert_filled(twins, state)


@pytest.mark.parametrize("order", ["conv1 conv2 a b", "a conv1 b conv2"])
def test_norms_that_are_defined_away_from_their_convolutions_are_still_asked_about(tmp_path, order):
    import keras
    import torch

    modules = {name: torch.nn.BatchNorm2d(3) if len(name) == 1 else torch.nn.Conv2d(3, 3, 1) for name in order.split()}
    torch.save(torch.nn.ModuleDict(modules).state_dict(), tmp_path / "m.pt")
    layers = [layer for _ in range(2) for layer in (keras.layers.Conv2D(3, 1), keras.layers.BatchNormalization())]
    with pytest.raises(Unsettled, match=r"translate a, b$"):
        translated(tmp_path, keras.Sequential([keras.Input((4, 4, 3)), *layers]), "m.pt", ".keras")
