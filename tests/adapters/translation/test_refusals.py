"""What the files leave open is refused with a mapping to edit, and that mapping, edited, gives the right model."""

import numpy as np
import pytest

from ckptfs.adapters.translation.map_file import parse
from ckptfs.adapters.translation.translate import Unsettled
from ckptfs.errors import FormatError, UsageError
from ckptfs.operations.copying.conversion import convert
from tests.adapters.translation.architectures import trained

pytestmark = pytest.mark.xdist_group("translation")


@pytest.fixture
def nn():
    from torch import nn

    return nn


@pytest.fixture
def keras():
    import keras

    return keras


@pytest.fixture
def layers(keras):
    return keras.layers


class Trial:
    """A trained torch module, whose children run in `order`, on its way into a Keras model."""

    def __init__(self, folder, module, model, shape, order=None, suffix=".weights.h5"):
        import torch

        self.model, self.source, self.dest = model, folder / "source.pt", folder / f"dest{suffix}"
        self.template = folder / f"template{suffix}"
        for seed, (key, tensor) in enumerate(module.eval().state_dict().items()):
            tensor.copy_(torch.from_numpy(np.asarray(trained(key, tensor.shape, seed))))
        torch.save(module.state_dict(), self.source)
        x = np.random.default_rng(0).normal(size=shape).astype("f4") if isinstance(shape, tuple) else shape
        y = torch.from_numpy(x)
        for child in map(module.get_submodule, order) if order else [module]:
            y = child(y)
        self.expected = (y[0] if isinstance(y, tuple) else y).detach().numpy()
        self.inputs = np.moveaxis(x, 1, -1) if x.ndim == 4 else x
        model(self.inputs)
        (model.save_weights if suffix == ".weights.h5" else model.save)(self.template)

    def run(self, mapping=""):
        return convert(self.source, self.dest, like=self.template, rules=parse(mapping)).mapping

    def refused(self, naming):
        with pytest.raises(Unsettled, match=f"translate {naming}$") as caught:
            self.run()
        assert not self.dest.exists()
        return caught.value.proposal

    def works(self, mapping=""):
        printed = self.run(mapping)
        self.model.load_weights(self.dest)
        np.testing.assert_allclose(self.model(self.inputs), self.expected, atol=1e-4)
        assert [str(rule) for rule in parse(self.run(printed))] == [str(rule) for rule in parse(printed)]
        return printed


def subclassed(keras, **parts):
    """A model that calls its attributes in the order given."""

    class Net(keras.Model):
        def call(self, x):
            for name in names:
                x = getattr(self, name)(x)
            return x

    model, names = Net(), list(parts)
    for name, part in parts.items():
        setattr(model, name, part)
    return model


def test_equal_shapes_in_no_known_order_are_refused(tmp_path, nn, keras, layers):
    module = nn.ModuleDict({"head": nn.Linear(3, 3), "body": nn.Linear(3, 3)})
    model = keras.Sequential([layers.Dense(3, name="first"), layers.Dense(3, name="second")])
    trial = Trial(tmp_path, module, model, (2, 3), ["body", "head"])
    assert [str(rule) for rule in parse(trial.refused("head, body"))] == ["head -> first", "body -> second"]
    trial.works("body -> first")


def test_numbers_that_contradict_the_order_of_definition_are_refused(tmp_path, nn, keras, layers):
    module = nn.ModuleDict({"up2": nn.Linear(3, 3), "up1": nn.Linear(3, 3)})
    trial = Trial(tmp_path, module, keras.Sequential([layers.Dense(3), layers.Dense(3)]), (2, 3), ["up2", "up1"])
    trial.works(trial.refused("up2, up1"))


def test_branches_that_keras_lists_out_of_their_order_of_creation_are_refused(tmp_path, nn, keras, layers):
    x = keras.Input((3,))
    short, long = layers.Dense(3)(x), layers.Activation("tanh")(layers.Dense(3)(x))
    module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    Trial(tmp_path, module, keras.Model(x, layers.Add()([short, long])), (2, 3)).refused("0, 1")


def test_named_branches_of_a_functional_model_have_no_order(tmp_path, nn, keras, layers):
    x = keras.Input((3,))
    model = keras.Model(x, layers.Dense(3, name="left")(x) - layers.Dense(3, name="right")(x))
    Trial(tmp_path, nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), model, (2, 3)).refused("0, 1")


def test_names_settle_what_order_would_get_wrong(tmp_path, nn, keras, layers):
    module = nn.ModuleDict({"head": nn.Linear(3, 3), "body": nn.Linear(3, 3)})
    named = keras.Sequential([layers.Dense(3, name="body"), layers.Dense(3, name="head")])
    for model in named, subclassed(keras, body=layers.Dense(3), head=layers.Dense(3)):
        assert "by name" in Trial(tmp_path, module, model, (2, 3), ["body", "head"]).works()


@pytest.mark.parametrize("kind", ["dense", "embedding"])
def test_a_square_matrix_of_unknown_class_is_refused(tmp_path, nn, keras, layers, kind):
    if kind == "dense":
        ours, theirs, x = nn.Linear(4, 4, bias=False), layers.Dense(4, use_bias=False, name="embedding"), (2, 4)
    else:
        ours, theirs, x = nn.Embedding(4, 4), layers.Embedding(4, 4, name="embedding"), np.array([[0, 3, 1]])
    trial = Trial(tmp_path, nn.Sequential(ours), subclassed(keras, a=theirs), x)
    proposal = trial.refused("0")
    assert "as=dense or as=embedding" in proposal
    with pytest.raises(UsageError, match="line 2 of the mapping: as= takes"):
        trial.run(proposal)
    trial.works(proposal.replace("as=?", f"as={kind}"))


def test_a_dense_layer_that_may_follow_a_flatten_is_refused(tmp_path, nn, keras, layers):
    module = nn.Sequential(nn.Conv2d(3, 4, 2), nn.Flatten(), nn.Linear(24, 8), nn.Linear(8, 2))
    model = keras.Sequential([layers.Conv2D(4, 2), layers.Reshape((24,)), layers.Dense(8), layers.Dense(2)])
    trial = Trial(tmp_path, module, model, (2, 3, 3, 4))
    proposal = trial.refused("2")
    assert "flatten=4 if" in proposal
    with pytest.raises(UsageError, match="24 features do not divide into 5 channels"):
        trial.run(proposal.replace("flatten=?", "flatten=5"))
    trial.works(proposal.replace("flatten=?", "flatten=4"))


def test_a_hidden_layer_as_wide_as_the_flattened_map_is_refused(tmp_path, nn, keras, layers):
    module = nn.Sequential(nn.Conv2d(3, 2, 2), nn.Flatten(), nn.Linear(8, 8), nn.Linear(8, 2))
    model = keras.Sequential([layers.Conv2D(2, 2), layers.Flatten(), layers.Dense(8), layers.Dense(2)])
    trial = Trial(tmp_path, module, model, (2, 3, 3, 3))
    trial.works(trial.refused("2, 3").replace("=?", "=2", 1).replace("=?", "=none"))


def test_a_dense_layer_that_may_become_an_image_is_refused(tmp_path, nn, keras, layers):
    module = nn.Sequential(nn.Linear(3, 16), nn.Unflatten(1, (4, 2, 2)), nn.Conv2d(4, 1, 2), nn.Flatten())
    model = keras.Sequential([layers.Dense(16), layers.Reshape((2, 2, 4)), layers.Conv2D(1, 2), layers.Reshape((1,))])
    trial = Trial(tmp_path, module, model, (2, 3))
    trial.works(trial.refused("0").replace("unflatten=?", "unflatten=4"))


def test_global_pooling_is_no_flatten(tmp_path, nn, keras, layers):
    module = nn.Sequential(
        nn.Conv2d(3, 2, 2), nn.Conv2d(2, 8, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 2)
    )
    model = keras.Sequential(
        [layers.Conv2D(2, 2), layers.Conv2D(8, 2), layers.GlobalAveragePooling2D(), layers.Dense(2)]
    )
    assert "flatten=" not in Trial(tmp_path, module, model, (2, 3, 4, 4)).works()


def test_a_flattened_input_that_may_be_a_colour_image_is_refused(tmp_path, nn, keras, layers):
    model = keras.Sequential([layers.Flatten(), layers.Dense(2, name="out")])
    trial = Trial(tmp_path, nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), model, (2, 3, 2, 2))
    assert "flatten=3 if" in trial.refused("1")
    trial.works("1 -> out flatten=3")


def test_layers_without_a_counterpart_are_refused_until_dropped_or_kept(tmp_path, nn, keras, layers):
    module = nn.ModuleDict({"body": nn.Linear(3, 4), "aux": nn.Linear(4, 9)})
    model = keras.Sequential([layers.Dense(4), layers.PReLU("ones", name="slope")])
    trial = Trial(tmp_path, module, model, (2, 3), ["body"])
    proposal = trial.refused("slope, aux")
    with pytest.raises(Unsettled):
        trial.run(proposal)
    trial.works(proposal.replace("# keep", "keep").replace("# drop", "drop"))


def test_a_gru_of_the_other_formula_is_refused(tmp_path, nn, keras, layers):
    trial = Trial(tmp_path, nn.GRU(2, 3), keras.Sequential([layers.GRU(3, reset_after=False)]), (2, 4, 2))
    with pytest.raises(FormatError, match="reset_after=False"):
        trial.run()


def test_a_batch_norm_does_not_lose_its_scale(tmp_path, nn, keras, layers):
    def model():
        return keras.Sequential([layers.BatchNormalization(scale=False, epsilon=1e-5)])

    with pytest.raises(FormatError, match="has a scale that the template's layer lacks"):
        Trial(tmp_path, nn.BatchNorm1d(3), model(), (2, 3), suffix=".keras").run()
    trial = Trial(tmp_path, nn.BatchNorm1d(3, affine=False), model(), (2, 3))
    trial.works(trial.refused("model").replace("as=?", "as=no-scale"))


def test_a_separable_convolution_is_two(tmp_path, nn, keras, layers):
    module = nn.Sequential(nn.Conv2d(3, 6, 2, groups=3, bias=False), nn.Conv2d(6, 4, 1), nn.Flatten(), nn.Linear(16, 2))
    model = keras.Sequential([layers.SeparableConv2D(4, 2, depth_multiplier=2), layers.Flatten(), layers.Dense(2)])
    Trial(tmp_path, module, model, (2, 3, 3, 3)).works()


def test_layers_of_unknown_class_are_known_by_their_counterparts(tmp_path, nn, keras, layers):
    module = nn.Sequential(
        nn.Conv2d(3, 6, 2, groups=3), nn.BatchNorm2d(6), nn.Conv2d(6, 2, 2), nn.Flatten(), nn.Linear(2, 5)
    )
    model = subclassed(
        keras,
        a=layers.DepthwiseConv2D(2, depth_multiplier=2, name="p"),
        b=layers.BatchNormalization(epsilon=1e-5, name="q"),
        c=layers.Conv2D(2, 2, name="r"),
        d=layers.Flatten(),
        e=layers.Dense(5, name="s"),
    )
    Trial(tmp_path, module, model, (2, 3, 3, 3)).works()


def test_blocks_of_the_users_own_class_need_no_mapping(tmp_path, nn, keras, layers):
    class Block(layers.Layer):
        def __init__(self):
            super().__init__()
            self.att = layers.MultiHeadAttention(2, 2, name="mine")
            self.ffn = keras.Sequential([layers.Dense(6, "relu"), layers.Dense(4)])
            self.layernorm1, self.layernorm2 = (layers.LayerNormalization(epsilon=1e-5) for _ in range(2))

        def call(self, x):
            x = self.layernorm1(x + self.att(x, x))
            return self.layernorm2(x + self.ffn(x))

    x = start = keras.Input((3, 4))
    for layer in Block(), Block(), layers.Dense(4):
        x = layer(x)
    blocks = [nn.TransformerEncoderLayer(4, 2, 6, dropout=0, batch_first=True) for _ in range(2)]
    Trial(tmp_path, nn.Sequential(*blocks, nn.Linear(4, 4)), keras.Model(start, x), (2, 3, 4)).works()


def test_stacked_cells_are_levels(tmp_path, nn, keras, layers):
    model = keras.Sequential([layers.RNN([layers.LSTMCell(3), layers.LSTMCell(3)], return_sequences=True, unroll=True)])
    Trial(tmp_path, nn.LSTM(3, 3, 2, batch_first=True), model, (2, 4, 3)).works()


def test_a_keras_2_file_is_a_template_and_a_source(tmp_path, nn, keras, layers):
    import torch

    def model():
        both = layers.Bidirectional(layers.GRU(2, return_sequences=True, unroll=True))
        return keras.Sequential([keras.Input((4, 3)), layers.Dense(3, name="z"), layers.Dense(3, name="a"), both])

    module = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3), nn.GRU(3, 2, bidirectional=True, batch_first=True))
    trial = Trial(tmp_path, module, model(), (2, 4, 3), suffix=".h5")
    trial.works()
    convert(trial.dest, tmp_path / "back.pt", like=trial.source)
    torch.testing.assert_close(torch.load(tmp_path / "back.pt"), dict(module.state_dict()))


def test_keras_shards_are_a_source_but_no_template(tmp_path, nn, keras, layers):
    import torch

    module = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16))
    trial = Trial(tmp_path, module, keras.Sequential([layers.Dense(16), layers.Dense(16)]), (2, 16))
    trial.works()
    trial.model.save_weights(tmp_path / "k.weights.json", max_shard_size=1500 / 1024**3)
    assert len(list(tmp_path.glob("k_*.weights.h5"))) == 2
    convert(tmp_path / "k.weights.json", tmp_path / "back.pt", like=trial.source)
    torch.testing.assert_close(torch.load(tmp_path / "back.pt"), dict(module.state_dict()))
    with pytest.raises(UsageError, match="in shards"):
        convert(trial.source, trial.dest, like=tmp_path / "k.weights.json")


def test_dest_must_be_what_the_templates_framework_loads(tmp_path, nn, keras, layers):
    trial = Trial(tmp_path, nn.Linear(3, 2), keras.Sequential([layers.Dense(2)]), (2, 3))
    with pytest.raises(UsageError, match=r"must end in \.weights\.h5"):
        convert(trial.source, tmp_path / "x.keras", like=trial.template)
    with pytest.raises(UsageError, match="not from the framework"):
        convert(trial.template, tmp_path / "x.params", like=trial.source)
    convert(trial.template, tmp_path / "flat.npz")
    with pytest.raises(FormatError, match="needs a file that Keras saved"):
        convert(tmp_path / "flat.npz", tmp_path / "x.pt", like=trial.source)


def test_a_guess_goes_by_a_word_that_two_names_share(tmp_path, nn, keras, layers):
    import torch

    names = ["bert.encoder.attention.output.dense", "bert.pooler.dense"]
    torch.save({f"{name}.weight": torch.ones(3, 3) for name in names}, tmp_path / "source.pt")
    dense = [layers.Dense(3, use_bias=False, name=name) for name in ("pooler", "mix")]
    keras.Sequential([keras.Input((3,)), *dense]).save(tmp_path / "fresh.keras")
    with pytest.raises(Unsettled) as raised:
        convert(tmp_path / "source.pt", tmp_path / "out.keras", like=tmp_path / "fresh.keras")
    assert {rule.source: rule.target for rule in parse(raised.value.proposal)} == {names[0]: "mix", names[1]: "pooler"}
