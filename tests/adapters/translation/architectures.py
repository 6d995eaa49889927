"""The same networks in torch, Keras and MXNet, each written as its own users would. Inputs have channels first."""

import numpy as np

SHAPES = {
    "cnn": (2, 3, 9, 8),
    "cnn1d": (2, 3, 10),
    "cnn3d": (2, 2, 4, 5, 6),
    "recurrent": (2, 5),
    "attention": (2, 5, 8),
    "autoencoder": (2, 3, 6, 6),
}


def inputs(name):
    random = np.random.default_rng(0)
    return random.integers(0, 6, SHAPES[name]) if name == "recurrent" else random.normal(size=SHAPES[name]).astype("f4")


def trained(name, shape, seed):
    """Values that show any mistake: no bias is zero, and no statistic is trivial."""
    random = np.random.default_rng(seed)
    return (random.uniform(0.5, 1.5, shape) if "var" in name else random.uniform(-0.6, 0.6, shape)).astype("f4")


def torch_model(name):
    from torch import nn

    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(6, 6)
            self.lstm = nn.LSTM(6, 3, num_layers=2, bidirectional=True, batch_first=True)
            self.both = nn.GRU(6, 2, bidirectional=True, batch_first=True)
            self.gru = nn.GRU(4, 4, num_layers=2, batch_first=True)
            self.last = nn.LSTM(4, 5, batch_first=True)
            self.head = nn.Linear(5, 5, bias=False)

        def forward(self, x):
            x = self.embed(x)
            for layer in (self.lstm, self.both, self.gru, self.last):
                x = layer(x)[0]
            return self.head(x)

    def cnn():
        return [
            *(nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3), nn.Tanh()),
            *(nn.Conv2d(3, 6, (3, 2), groups=3), nn.BatchNorm2d(6)),
            *(nn.ConvTranspose2d(6, 4, (2, 3), stride=2), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()),
            *(nn.BatchNorm1d(440), nn.Linear(440, 7), nn.Tanh()),
            *(nn.Linear(7, 7), nn.Tanh(), nn.Linear(7, 7), nn.Linear(7, 3)),
        ]

    def cnn1d():
        return [
            nn.Conv1d(3, 4, 3),
            nn.Conv1d(4, 4, 2, groups=4),
            nn.ConvTranspose1d(4, 5, 3),
            nn.Flatten(),
            nn.Linear(45, 2),
        ]

    def cnn3d():
        return [nn.Conv3d(2, 4, (2, 3, 2)), nn.ConvTranspose3d(4, 3, 2), nn.Flatten(), nn.Linear(288, 2)]

    def attention():
        return [nn.TransformerEncoderLayer(8, 2, 12, dropout=0, batch_first=True) for _ in range(2)]

    def autoencoder():
        return [
            *(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(64, 5), nn.Tanh()),
            *(nn.Linear(5, 24), nn.Unflatten(1, (4, 2, 3)), nn.ConvTranspose2d(4, 3, 2)),
        ]

    return (Recurrent() if name == "recurrent" else nn.Sequential(*locals()[name]())).eval()


def keras_model(name):
    import keras
    from keras import layers

    def norm():
        return layers.BatchNormalization(epsilon=1e-5)

    def cnn():
        return [
            *(layers.Conv2D(3, 3), norm(), layers.Activation("tanh")),
            *(layers.DepthwiseConv2D((3, 2), depth_multiplier=2), norm()),
            *(layers.Conv2DTranspose(4, (2, 3), strides=2), norm(), layers.Activation("tanh"), layers.Flatten()),
            *(norm(), layers.Dense(7, "tanh"), layers.Dense(7, "tanh"), layers.Dense(7), layers.Dense(3)),
        ]

    def cnn1d():
        return [
            layers.Conv1D(4, 3),
            layers.DepthwiseConv1D(2),
            layers.Conv1DTranspose(5, 3),
            layers.Flatten(),
            layers.Dense(2),
        ]

    def cnn3d():
        return [layers.Conv3D(4, (2, 3, 2)), layers.Conv3DTranspose(3, 2), layers.Flatten(), layers.Dense(2)]

    def recurrent():
        options = {"return_sequences": True, "unroll": True}
        return [
            layers.Embedding(6, 6),
            *(layers.Bidirectional(layers.LSTM(3, **options)) for _ in range(2)),
            layers.Bidirectional(layers.GRU(2, **options)),
            *(layers.GRU(4, **options) for _ in range(2)),
            layers.LSTM(5, **options),
            layers.Dense(5, use_bias=False),
        ]

    def autoencoder():
        return [
            *(layers.Conv2D(4, 3), layers.Flatten(), layers.Dense(5, "tanh", name="code")),
            *(layers.Dense(24, name="grow"), layers.Reshape((2, 3, 4)), layers.Conv2DTranspose(3, 2)),
        ]

    x = start = keras.Input(keras_inputs(name).shape[1:])
    if name != "attention":
        return keras.Sequential([start, *locals()[name]()])
    for _ in range(2):
        x = layers.LayerNormalization(epsilon=1e-5)(x + layers.MultiHeadAttention(2, 4)(x, x))
        hidden = layers.Dense(12, "relu")(x)
        x = layers.LayerNormalization(epsilon=1e-5)(x + layers.Dense(8)(hidden))
    return keras.Model(start, x)


def keras_inputs(name):
    return inputs(name) if name in ("recurrent", "attention") else np.moveaxis(inputs(name), 1, -1)


def keras_outputs(name, model):
    outputs = np.asarray(model(keras_inputs(name)))
    return np.moveaxis(outputs, -1, 1) if name == "autoencoder" else outputs


def mxnet_model(name):
    from mxnet import nd
    from mxnet.gluon import nn, rnn

    class Encoder(nn.Block):
        def __init__(self):
            super().__init__()
            self.proj_out, self.proj_value, self.proj_key, self.proj_query = (
                nn.Dense(8, flatten=False) for _ in "ovkq"
            )
            self.ln1, self.ln2 = nn.LayerNorm(), nn.LayerNorm()
            self.up, self.down = nn.Dense(12, "relu", flatten=False), nn.Dense(8, flatten=False)

        def forward(self, x):
            q, k, v = (
                project(x).reshape(0, 0, 2, 4).swapaxes(1, 2).reshape(-1, 5, 4)
                for project in (self.proj_query, self.proj_key, self.proj_value)
            )
            mixed = nd.batch_dot(nd.softmax(nd.batch_dot(q, k, transpose_b=True) / 2), v)
            x = self.ln1(x + self.proj_out(mixed.reshape(-1, 2, 5, 4).swapaxes(1, 2).reshape(0, 0, 8)))
            return self.ln2(x + self.down(self.up(x)))

    def cnn():
        return [
            *(nn.Conv2D(3, 3), nn.BatchNorm(), nn.Activation("tanh")),
            *(nn.Conv2D(6, (3, 2), groups=3), nn.BatchNorm()),
            *(nn.Conv2DTranspose(4, (2, 3), strides=2), nn.BatchNorm(), nn.Activation("tanh"), nn.Flatten()),
            *(nn.BatchNorm(), nn.Dense(7, "tanh"), nn.Dense(7, "tanh"), nn.Dense(7), nn.Dense(3)),
        ]

    def cnn1d():
        return [nn.Conv1D(4, 3), nn.Conv1D(4, 2, groups=4), nn.Conv1DTranspose(5, 3), nn.Dense(2)]

    def cnn3d():
        return [nn.Conv3D(4, (2, 3, 2)), nn.Conv3DTranspose(3, 2), nn.Dense(2)]

    def recurrent():
        return [
            nn.Embedding(6, 6),
            rnn.LSTM(3, 2, "NTC", bidirectional=True),
            rnn.GRU(2, 1, "NTC", bidirectional=True),
            rnn.GRU(4, 2, "NTC"),
            rnn.LSTM(5, 1, "NTC"),
            nn.Dense(5, use_bias=False, flatten=False),
        ]

    def attention():
        return [Encoder(), Encoder()]

    def autoencoder():
        unflatten = nn.HybridLambda(lambda _, x: x.reshape((0, 4, 2, 3)))
        return [nn.Conv2D(4, 3), nn.Dense(5, "tanh"), nn.Dense(24), unflatten, nn.Conv2DTranspose(3, 2)]

    model = nn.Sequential()
    model.add(*locals()[name]())
    return model
