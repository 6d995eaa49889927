"""A load that succeeds leaves each value where it belongs, and one that could not is refused."""

import numpy as np
import pytest

import ckptfs
from ckptfs.errors import NotFound, UsageError
from tests.api.inspecting import assert_same

X = np.random.default_rng(0).random((8, 3), np.float32)


@pytest.fixture
def save(run, natively, tf):
    def save(route, model, **others):
        if route == "api":
            run.save(1, model=model, **others)
        elif route == "h5":
            natively(lambda at: model.save_weights(at / "step-1.weights.h5"))
        else:
            natively(lambda at: tf.train.Checkpoint(model=model).write(str(at / "ckpt-1")))

    return save


def stack(keras, names, optimizer="adam", frozen=""):
    layers = [keras.layers.Dense(3, name=name, trainable=name != frozen) for name in names]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile(optimizer, "mse", run_eagerly=True)
    return model


def module(tf, **members):
    made = tf.Module()
    for name, member in members.items():
        setattr(made, name, member)
    return made


@pytest.mark.parametrize("route", ["api", "h5", "tf"])
def test_a_layer_never_gets_the_weights_of_another_name(keras, run, save, route):
    save(route, whole := stack(keras, ["stem", "body", "dense_900", "dense_901"]))
    with pytest.raises(NotFound, match="lacks"):
        run.load(model=stack(keras, ["body", "head", "dense_900", "dense_901"]))
    with pytest.raises(UsageError, match="default names cannot be relied on"):
        run.load(model=stack(keras, ["stem", "body", "dense_901"]))
    run.load(model=(renamed := stack(keras, ["stem", "x", None, None])))
    assert_same(renamed.get_weights(), whole.get_weights())


@pytest.mark.parametrize("route", ["api", "h5"])
def test_a_base_is_found_in_the_model_around_it_only_by_a_given_name(keras, run, save, route):
    def base(name):
        return keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)], name=name)

    save(route, keras.Sequential([keras.Input((3,)), first := base("base"), base(None), keras.layers.Dense(3)]))
    run.load(model=(second := base("base")))
    assert_same(second.get_weights(), first.get_weights())
    with pytest.raises(UsageError, match="default names cannot be relied on"):
        run.load(model=base(None))


@pytest.mark.parametrize("route", ["api", "h5", "tf"])
def test_first_layers_load_by_position_where_their_default_names_fit_no_other(keras, run, save, route):
    save(route, whole := stack(keras, ["dense_900", "dense_901", "dense_902"]))
    run.load(model=(part := stack(keras, ["dense_902", "dense_903"])))
    assert_same(part.get_weights(), whole.get_weights()[:4])


def test_layers_that_tensorflow_did_not_save_are_missed(keras, run, save):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.blocks, self.head = [keras.layers.Dense(3)], keras.layers.Dense(3)

        def call(self, x):
            return self.head(self.blocks[0](x))

    first, second = Net(), Net()
    first(X), second(X)
    save("tf", first)
    with pytest.raises(NotFound, match="kernel"):
        run.load(model=second)


@pytest.mark.parametrize(("route", "order", "frozen"), [("api", "ba", ""), ("h5", "ba", ""), ("api", "ab", "b")])
def test_an_optimizer_of_other_weights_is_refused(keras, run, save, route, order, frozen):
    first, second = stack(keras, "ab", frozen=frozen and "a"), stack(keras, order, frozen=frozen)
    first.train_on_batch(X, X)
    save(route, first, optimizer=first.optimizer)
    with pytest.raises(UsageError, match="trains other weights"):
        run.load(model=second, optimizer=second.optimizer)
    run.load(model=(renamed := stack(keras, "xy", frozen=frozen and "x")), optimizer=renamed.optimizer)
    assert renamed.optimizer.iterations == 1


@pytest.mark.parametrize("route", ["api", "h5"])
def test_a_loss_scale_optimizer_goes_on_and_takes_no_other_kind(keras, run, save, route):
    def make(kind="Adam", **settings):
        return stack(keras, "ab", keras.optimizers.LossScaleOptimizer(getattr(keras.optimizers, kind)(**settings)))

    first, second, other = make(beta_1=0.5), make() if route == "api" else make(beta_1=0.5), make("Adamax")
    first.train_on_batch(X, X)
    save(route, first, optimizer=first.optimizer)
    with pytest.raises(UsageError, match="not saved from a Keras Adamax"):
        run.load(model=other, optimizer=other.optimizer)
    run.load(model=second, optimizer=second.optimizer)
    for model in (first, second):
        model.train_on_batch(X, X)
    assert_same(second.get_weights(), first.get_weights())


def test_a_new_optimizer_is_built_on_the_variables_that_it_had(tf, keras, run):
    def make():
        net = module(tf, z=tf.Variable([1.0]), a=tf.Variable([2.0]), untrained=tf.Variable([0.0]))
        return {"net": net, "optimizer": keras.optimizers.Adam(0.1)}

    def train(net, optimizer):
        optimizer.apply([net.z * 5, -net.a], [net.z, net.a])
        return [net.z.numpy(), net.a.numpy()]

    first, second = make(), make()
    train(**first)
    run.save(1, state=first)
    run.load(state=second)
    assert_same(train(**second), train(**first))


def test_the_callback_resumes_every_optimizer_that_the_model_holds(tf, keras, machine):
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = [keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)]) for _ in range(2)]
            self.first_optimizer, self.second_optimizer = keras.optimizers.Adam(0.1), keras.optimizers.Adam(0.2)
            self.built = True

        def train_step(self, batch):
            for part, optimizer in zip(self.parts, (self.first_optimizer, self.second_optimizer), strict=True):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum(part(batch) ** 2)
                optimizer.apply(tape.gradient(loss, part.weights), part.weights)
            return {"loss": loss}

    def fit(name, epochs):
        keras.utils.set_random_seed(0)
        (model := Pair()).compile(run_eagerly=True)
        model.fit(
            X, batch_size=4, epochs=epochs, shuffle=False, verbose=0, callbacks=[ckptfs.KerasCallback(machine(name))]
        )
        return model.get_weights()

    fit("stopped", 1)
    assert_same(fit("stopped", 2), fit("whole", 2))


def test_the_callback_does_not_undo_a_compile_with_another_rate(keras, run):
    def fit(epochs):
        halving = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
        model.fit(X, X, epochs=epochs, verbose=0, callbacks=[ckptfs.KerasCallback(run), halving])

    model = stack(keras, "a", keras.optimizers.Adam(0.5))
    fit(1)
    fit(2)
    model.compile(keras.optimizers.Adam(0.001), "mse", run_eagerly=True)
    with pytest.raises(UsageError, match=r"began with the learning rate 0\.5"):
        fit(3)
    model.compile(keras.optimizers.Adam(0.5), "mse", run_eagerly=True)
    fit(3)
    assert (run.steps(), model.optimizer.learning_rate) == ([1, 2, 3], 0.0625)


@pytest.mark.parametrize("route", ["api", "tf"])
def test_recurrent_state_and_normalization_come_back(keras, run, save, route):
    def make(scale, batch=2):
        (norm := keras.layers.Normalization()).adapt(batches * scale)
        recurrent = keras.layers.SimpleRNN(2, stateful=True, unroll=True)
        return keras.Sequential([keras.Input((4, 3), batch), norm, recurrent])

    batches = X.reshape(2, 4, 3)
    first, second = make(1), make(5)
    first(batches)
    save(route, first)
    run.load(model=second)
    assert_same(second(batches).numpy(), first(batches).numpy())
    run.load(model=(single := make(5, batch=1)))
    assert_same(single.get_weights(), first.get_weights())


@pytest.mark.parametrize("route", ["api", "tf"])
def test_a_modules_variables_go_by_each_of_their_names(tf, run, save, route):
    shared, values = tf.Variable(1.0), {"w": 2.0, "_w": 3.0, "save_counter": 4.0, "text": b"id\0"}
    save(route, module(tf, a=shared, b=shared, **{name: tf.Variable(value) for name, value in values.items()}))
    second = module(tf, b=tf.Variable(0.0), **{name: tf.Variable(type(values[name])()) for name in reversed(values)})
    run.load(model=second)
    assert {name: getattr(second, name).numpy() for name in ("b", *values)} == {"b": 1.0, **values}
    with pytest.raises(UsageError, match="are one tensor here"):
        run.load(model=module(tf, a=shared, w=shared))


def test_a_module_with_its_optimizer_loads_from_tensorflows_file_only_in_order(tf, keras, run, save):
    def make(names):
        (net := stack(keras, names)).train_on_batch(X, X)
        return module(tf, net=net)

    save("tf", first := make("ab"))
    run.load(model=(second := make("ab")))
    assert_same(*([it.numpy() for it in each.net.optimizer.variables] for each in (first, second)))
    with pytest.raises(UsageError, match="in another order"):
        run.load(model=make("ba"))


def test_an_optimizer_whose_slots_would_be_lost_is_refused(tf, run):
    with pytest.raises(UsageError, match="optimizer of TensorFlow 1"):
        run.save(1, model=module(tf, w=tf.Variable(1.0), opt=tf.compat.v1.train.AdamOptimizer()))


@pytest.mark.parametrize("is_dense", [False, True])
@pytest.mark.parametrize("keys", [[b"a", b"a\0", b"b"], [b"a", b"bc"]])
def test_binary_keys_of_a_tensorflow_checkpoint_stay_apart(tf, run, save, keys, is_dense):
    def make():
        kind, sentinels = ("Dense", (b"", b"$")) if is_dense else ("Mutable", ())
        return module(tf, t=getattr(tf.lookup.experimental, f"{kind}HashTable")(tf.string, tf.int64, -1, *sentinels))

    first, second = make(), make()
    first.t.insert(keys, np.arange(len(keys)))
    save("tf", first)
    run.load(model=second)
    assert second.t.lookup(tf.constant([*keys, b"c"])).numpy().tolist() == [*range(len(keys)), -1]
