import signal

import numpy as np
import pytest

import ckptfs
from ckptfs.adapters.translation.translate import Unsettled
from ckptfs.errors import NotFound, UsageError
from tests.api.inspecting import assert_same, download, fetched, step_of

X, Y = np.random.default_rng(0).random((2, 16, 3), np.float32)


def network(keras, seed, width=3, **adam):
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((3,)), layers.Dense(width), layers.Dropout(0.3), layers.BatchNormalization(), layers.Dense(3)]
    )
    model.compile(keras.optimizers.Adam(**adam), "mse", metrics=["mae"], run_eagerly=True)
    return model


def values(*owners):
    return [variable.numpy() for owner in owners for variable in owner.variables]


def test_training_continues_bit_for_bit_in_a_new_optimizer(keras, run):
    first, second = network(keras, 0, learning_rate=0.1, beta_1=0.5, amsgrad=True), network(keras, 1)
    first.train_on_batch(X, Y)
    run.save(1, model=first, optimizer=first.optimizer)
    run.load(model=second, optimizer=second.optimizer)
    for model in (first, second):
        model.train_on_batch(X, Y)
    assert_same(values(second, second.optimizer), values(first, first.optimizer))
    assert list(step_of(run, 1).arrays())[:2] == [f"{first.layers[0].name}.{name}" for name in ("kernel", "bias")]


def test_a_misfit_is_named_and_changes_nothing(keras, run):
    first, wide = network(keras, 0), network(keras, 1, width=5)
    first.train_on_batch(X, Y)
    run.save(1, model=first, optimizer=first.optimizer)
    before = values(wide)
    with pytest.raises(UsageError, match=r"'model.dense\w*.kernel' has the shape \(3, 5\)"):
        run.load(model=wide)
    with pytest.raises(UsageError, match=r"'optimizer\..*momentum' has the shape \(3, 5\)"):
        run.load(optimizer=wide.optimizer, model=wide)
    with pytest.raises(UsageError, match="not saved from a Keras SGD"):
        run.load(optimizer=keras.optimizers.SGD())
    assert_same(values(wide), before)
    assert not wide.optimizer.built


def test_a_subset_of_named_layers_loads_by_name(keras, run):
    def named(names):
        return keras.Sequential([keras.Input((3,)), *(keras.layers.Dense(3, name=name) for name in names)])

    whole, part = named("abc"), named("cb")
    run.save(1, model=whole)
    run.load(model=part)
    assert_same(values(*part.layers), values(whole.layers[2], whole.layers[1]))
    with pytest.raises(NotFound, match=r"model\.d\.kernel"):
        run.load(model=named("ad"))


def subclassed(keras):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.blocks = [[keras.layers.Dense(4, dtype="bfloat16")], [keras.layers.GRU(4, return_sequences=True)]]
            self.attention = keras.layers.MultiHeadAttention(2, 2)

        def call(self, x):
            x = self.blocks[1][0](self.blocks[0][0](x))
            return self.attention(x, x)

    (model := Net())(X[None])
    return model


def test_keras_own_files_load(keras, run, natively):
    first, second = network(keras, 0), network(keras, 1)
    first.train_on_batch(X, Y)
    natively(lambda directory: first.save(directory / "step-1.keras"))
    run.load(model=second, optimizer=second.optimizer)
    assert_same(second.get_weights() + values(second.optimizer), first.get_weights() + values(first.optimizer))
    first = subclassed(keras)
    natively(lambda directory: first.save_weights(directory / "step-2.weights.h5"))
    run.save(3, model=first)
    for step in (2, 3):
        run.load(step, model=(second := subclassed(keras)))
        assert_same(second.get_weights(), first.get_weights())


def test_a_tensorflow_checkpoint_of_a_compiled_model_loads(tf, keras, run, natively):
    first, second = network(keras, 0), network(keras, 1)
    first.train_on_batch(X, Y)
    natively(lambda directory: tf.train.Checkpoint(model=first).write(str(directory / "ckpt-1")))
    run.load(model=second)
    assert_same(second.get_weights(), first.get_weights())
    with pytest.raises(NotFound, match="has no 'ema'"):
        run.load(ema=second)


@pytest.mark.parametrize("held", [False, True])
def test_layers_of_a_tensorflow_checkpoint_go_by_their_names(tf, keras, run, natively, held):
    def make(*names):
        model = keras.Sequential([keras.Input((4,)), *(keras.layers.Dense(4, name=name) for name in names)])
        return model, {"model": tf.train.Checkpoint(net=model) if held else model}

    whole, objects = make("a", None, "c")
    natively(lambda directory: tf.train.Checkpoint(**objects).write(str(directory / "ckpt-1")))
    for names, places in [(["c"], [2]), (["c", None, "a"], [2, 1, 0]), (["a", None], [0, 1]), ("xyz", [0, 1, 2])]:
        part, objects = make(*names)
        run.load(**objects)
        assert_same([it.get_weights() for it in part.layers], [whole.layers[at].get_weights() for at in places])
    for names in (["x"], ["c", "x"]):
        with pytest.raises(NotFound, match="lacks"):
            run.load(**make(*names)[1])


def test_listing_a_tensorflow_step_fetches_only_the_end_of_its_data(tf, machine, natively):
    checkpoint = tf.train.Checkpoint(w=tf.Variable(tf.random.normal([3_200_000])))
    natively(lambda directory: checkpoint.write(str(directory / "ckpt-1")))
    cold = machine()
    assert cold.steps() == [1]
    assert fetched(cold) < 1 << 20


def test_torch_and_keras_load_each_others_steps(keras, run):
    import torch

    nn, layers = torch.nn, keras.layers

    def in_torch():
        return nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(36, 2))

    images = np.random.default_rng(0).random((2, 5, 5, 3), np.float32)
    first, last = in_torch(), in_torch()
    middle = keras.Sequential(
        [keras.Input((5, 5, 3)), layers.Conv2D(4, 3, activation="relu"), layers.Flatten(), layers.Dense(2)]
    )
    run.save(1, model=first)
    run.load(model=middle)
    assert np.allclose(middle(images), first(torch.tensor(images).permute(0, 3, 1, 2)).detach(), atol=1e-5)
    run.save(2, model=middle)
    run.load(model=last)
    assert_same(last.state_dict(), first.state_dict())


def test_a_translation_says_what_the_weights_cannot_tell(keras, run):
    import torch

    nn, layers = torch.nn, keras.layers
    run.save(1, model=nn.Sequential(nn.Conv2d(3, 4, 3), nn.LayerNorm((4, 4, 4))))
    normed = keras.Sequential([keras.Input((6, 6, 3)), layers.Conv2D(4, 3), layers.LayerNormalization((1, 2, 3))])
    with pytest.raises(ckptfs.CkptfsError, match="where its channels are"):
        run.load(model=normed)
    run.save(2, model=nn.Sequential(nn.Flatten(), nn.Linear(48, 5)))
    with pytest.raises(Unsettled):
        run.load(model=keras.Sequential([keras.Input((4, 4, 3)), layers.Flatten(), layers.Dense(5)]))


def test_an_open_translation_asks_and_takes_a_mapping(keras, run):
    import torch

    source = torch.nn.ModuleDict({"left": torch.nn.Linear(3, 3), "right": torch.nn.Linear(3, 3)})
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, name="only")])
    run.save(1, model=source)
    with pytest.raises(Unsettled, match="mapping=") as caught:
        run.load(model=model)
    assert "-> only" in caught.value.proposal
    run.load(model=model, mapping="right -> only\ndrop left")
    assert np.array_equal(model.get_weights()[0], source["right"].weight.detach().T)


def module(tf, keras, seed):
    root = tf.Module()
    root.weights = [tf.Variable(tf.fill([2], seed * 1.0)), tf.Variable(tf.cast([seed], tf.bfloat16))]
    root.inner = tf.Module()
    root.inner.dense = keras.layers.Dense(2)
    root.inner.dense.build((None, 3))
    root.inner.table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, [0.0, 0.0])
    root.inner.table.insert(tf.constant([seed], tf.int64), [[seed, seed * 1.0]])
    return root


def contents(root):
    return [each.numpy() for each in (*root.weights, *root.inner.dense.weights, *root.inner.table.export())]


def test_modules_variables_and_tables_load_from_both_kinds_of_step(tf, keras, run, natively):
    first, step = module(tf, keras, 1), tf.Variable(9, dtype=tf.int64)
    run.save(1, net=first, counter=step)
    natively(lambda directory: tf.train.Checkpoint(net=first, counter=step).write(str(directory / "ckpt-2")))
    for number in (1, 2):
        second, counter = module(tf, keras, 2), tf.Variable(0, dtype=tf.int64)
        run.load(number, net=second, counter=counter)
        assert_same([*contents(second), counter.numpy()], [*contents(first), np.int64(9)])
    first.batches = iter(tf.data.Dataset.range(3))
    with pytest.raises(UsageError, match=r"cannot save 'net\.batches'"):
        run.save(3, net=first)
    second.more = tf.Variable(1)
    with pytest.raises(NotFound, match=r"net\.more"):
        run.load(1, net=second)


def test_tensorflow_strings_and_generators_come_back(tf, run):
    def make(seed):
        words = tf.lookup.experimental.DenseHashTable(tf.string, tf.int64, -1, "", "$")
        words.insert(tf.constant([f"word{seed}"]), tf.constant([seed], tf.int64))
        return {"rng": tf.random.Generator.from_seed(seed), "words": words, "name": tf.Variable(f"n{seed}")}

    first, second = make(1), make(2)
    run.save(1, **first)
    run.load(**second)
    assert second["words"].lookup(tf.constant(["word1", "word2"])).numpy().tolist() == [1, -1]
    assert (second["name"].numpy(), float(second["rng"].normal(()))) == (b"n1", float(first["rng"].normal(())))


@pytest.mark.parametrize("batches", [4, 6])  # at the end of an epoch, and inside one
def test_fit_that_is_terminated_and_resumed_ends_with_the_same_weights(keras, machine, batches):
    def fit(name, seed, stop=None):
        model = network(keras, seed, learning_rate=0.1)

        def terminate(batch, logs):
            if int(model.optimizer.iterations) == stop:
                signal.raise_signal(signal.SIGTERM)

        callbacks = [ckptfs.KerasCallback(machine(name)), keras.callbacks.LambdaCallback(on_train_batch_end=terminate)]
        callbacks.append(keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2))
        model.fit(X, Y, batch_size=4, epochs=3, shuffle=False, verbose=0, callbacks=callbacks)
        return values(model, model.optimizer)

    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(SystemExit, match="143"):
        fit("stopped", 0, stop=batches)
    assert (machine("stopped").steps(), signal.getsignal(signal.SIGTERM)) == ([batches], handler)
    assert_same(fit("stopped", 1), fit("whole", 0))
    assert machine("stopped").steps() == [batches, 12]
    assert "mae" in machine("stopped").metadata()["metrics"]


def test_the_callback_keeps_the_best_epoch_and_exports_a_saved_model(tf, keras, run, tmp_path):
    model = network(keras, 0, learning_rate=0.1)
    callback = ckptfs.KerasCallback(run, keep_best=1, metric="loss", mode="max")
    history = model.fit(X, Y, batch_size=8, epochs=3, verbose=0, callbacks=[callback]).history
    assert run.steps() == sorted({2 + 2 * int(np.argmax(history["loss"])), 6})
    run.export(6, model)
    assert step_of(run, 6, "m/serving").complete
    served = tf.saved_model.load(str(download(run, "m/serving/6", tmp_path / "served")))
    assert np.allclose(served.serve(X), model(X), atol=1e-6)


def test_a_keras_file_that_was_in_the_store_before_loads(keras, machine, store):
    saved, loaded = (keras.Sequential([keras.Input((4,)), keras.layers.Dense(5)]) for _ in range(2))
    (store / "m").mkdir(parents=True)
    saved.save(store / "m/step-4.keras")
    assert machine().load(model=loaded) == 4
    assert np.array_equal(loaded.get_weights()[0], saved.get_weights()[0])


def test_lora_goes_on_training_after_a_load(keras, run):
    def adapted(seed):
        model = network(keras, seed)
        model.layers[0].enable_lora(2)
        model.compile(keras.optimizers.Adam(0.1), "mse", run_eagerly=True)
        return model

    base, first, second = network(keras, 2), adapted(0), adapted(1)
    run.save(1, model=base)
    run.load(model=first)
    assert np.array_equal(first(X), base(X))
    first.train_on_batch(X, Y)
    assert first.layers[0].lora_kernel_b.numpy().any()
    run.save(2, model=first, optimizer=first.optimizer)
    run.load(model=base)
    assert np.allclose(base(X), first(X), atol=1e-6)
    run.load(model=second, optimizer=second.optimizer)
    for model in (first, second):
        model.train_on_batch(X, Y)
    assert_same(values(second), values(first))


def test_the_callback_resumes_further_objects_too(keras, run):
    def fit(epochs):
        seen = {"batches": 0}

        def count(batch, logs):
            seen["batches"] += 1
            if (epochs, seen["batches"]) == (2, 2):
                signal.raise_signal(signal.SIGTERM)

        callbacks = [ckptfs.KerasCallback(run, seen=seen), keras.callbacks.LambdaCallback(on_train_batch_end=count)]
        network(keras, 0).fit(X, Y, batch_size=4, epochs=epochs, verbose=0, callbacks=callbacks)
        return seen["batches"]

    with pytest.raises(SystemExit):
        fit(2)
    assert fit(1) == 4


def test_python_state_that_tensorflow_tracks_comes_back(tf, run):
    class Position(tf.train.experimental.PythonState):
        text = "0"

        def serialize(self):
            return self.text

        def deserialize(self, text):
            self.text = text

    first, second = (tf.train.Checkpoint(position=Position(), step=tf.Variable(1)) for _ in range(2))
    first.position.text = "17"
    run.save(1, state=first)
    run.load(state=second)
    assert second.position.text == "17"


@pytest.mark.parametrize("changed", [{"beta_1": 0.5}, {"weight_decay": 0.1}, {"clipnorm": 1.0}])
def test_a_fit_that_was_compiled_with_other_settings_is_not_resumed(keras, run, changed):
    def fit(epochs, **adam):
        network(keras, 0, **adam).fit(X, Y, epochs=epochs, verbose=0, callbacks=[ckptfs.KerasCallback(run)])

    fit(1)
    with pytest.raises(UsageError, match=f"began with the {next(iter(changed))} "):
        fit(2, **changed)
    fit(2)
    assert run.steps() == [1, 2]


def test_a_fit_that_failed_holds_back_no_sigterm_and_no_epoch(keras, run):
    model, received = network(keras, 0), []
    model.fit(X, Y, verbose=0, callbacks=[ckptfs.KerasCallback(run)])
    failing = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)
    before = signal.signal(signal.SIGTERM, lambda *_: received.append(True))
    try:
        with pytest.raises(ZeroDivisionError):
            model.fit(X, Y, epochs=2, verbose=0, callbacks=[ckptfs.KerasCallback(run), failing])
        assert model.fit(X, Y, verbose=0).epoch == [0]
        signal.raise_signal(signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert received


@pytest.mark.parametrize("mode", ["int", "tf_idf"])
def test_vocabularies_are_restored(keras, run, mode):
    def build(texts, numbers):
        text, ids = keras.layers.TextVectorization(output_mode=mode), keras.layers.IntegerLookup()
        text.adapt(texts)
        ids.adapt(numbers)
        inputs = [keras.Input((), dtype="string"), keras.Input((), dtype="int64")]
        return keras.Model(inputs, [text(inputs[0]), ids(inputs[1])])

    def outputs(model):
        return [each.numpy().tolist() for each in model([*map(keras.ops.convert_to_tensor, (["a b c"], [7]))])]

    first, second = build(["a a a b b c", "a"], [7, 7, 8]), build(["c c c b b a", "c"], [8, 8, 7])
    assert outputs(first) != outputs(second)
    run.save(1, model=first)
    run.load(model=second)
    assert outputs(first) == outputs(second)
