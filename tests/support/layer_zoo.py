"""Each public Keras layer, with an input that it takes."""

import inspect

import keras
import numpy as np
from keras import layers

ROWS = 5
RNG = np.random.RandomState(0)


def public(module, base):
    classes = (each for each in vars(module).values() if inspect.isclass(each))
    return {each.__name__: each for each in classes if issubclass(each, base) and each is not base}


def floats(*shape):
    return RNG.uniform(0.1, 0.9, [ROWS, *shape]).astype(np.float32)


VECTORS, SEQUENCES, IMAGES, VOLUMES = floats(4), floats(4, 3), floats(8, 8, 3), floats(4, 4, 4, 2)
IDS = RNG.randint(0, 6, [ROWS, 3])
WORDS = np.array(["a b", "c", "b c a", "a", "d b"], object)
# They wrap another framework or a file, or are only a base for others.
NOT_BUILT = {"FlaxLayer", "JaxLayer", "TorchModuleWrapper", "TFSMLayer", "InputLayer", "Wrapper"}

_REQUIRED = {
    "activation": "gelu",
    "output_size": 2,
    "rate": 0.3,
    "pool_size": 2,
    "filters": 2,
    "kernel_size": 2,
    "height": 5,
    "width": 5,
    "units": 3,
    "stddev": 0.1,
    "num_bins": 7,
    "input_dim": 6,
    "output_dim": 2,
    "factor": 0.3,
    "height_factor": 0.2,
    "width_factor": 0.2,
    "n": 2,
    "scale": 2.0,
    "num_heads": 2,
    "key_dim": 2,
    "axes": 2,
    "dims": (2, 1),
    "head_dim": 2,
    "num_query_heads": 2,
    "num_key_value_heads": 1,
    "target_shape": (2, -1),
}
_UNIT = {"value_range": (0, 1)}
_MERGES = ("Add", "Average", "Concatenate", "Dot", "Maximum", "Minimum", "Multiply", "Subtract")
_ON_IMAGES = (
    *("Rand", "AugMix", "AutoContrast", "CenterCrop", "Contrast", "CutMix", "Equalization"),
    *("MixUp", "Mosaic", "Resizing", "Solarization"),
)
_SPECIAL = {
    "AugMix": lambda: layers.AugMix(num_chains=1, chain_depth=1, all_ops=False, **_UNIT),
    "Bidirectional": lambda: layers.Bidirectional(layers.SimpleRNN(2, dropout=0.3)),
    "CategoryEncoding": lambda: layers.CategoryEncoding(6),
    "Discretization": lambda: layers.Discretization([0.3, 0.6], output_mode="one_hot"),
    "EinsumDense": lambda: layers.EinsumDense("abc,cd->abd", (4, 2), bias_axes="d"),
    "GroupNormalization": lambda: layers.GroupNormalization(3),
    "IntegerLookup": lambda: layers.IntegerLookup(vocabulary=[1, 2, 3]),
    "Lambda": lambda: layers.Lambda(lambda x: x[:, ::-1] ** 2),
    "MaxNumBoundingBoxes": lambda: layers.MaxNumBoundingBoxes(2),
    "MelSpectrogram": lambda: layers.MelSpectrogram(8, 4, num_mel_bins=2),
    "Normalization": lambda: layers.Normalization(mean=0.5, variance=2.0),
    "Pipeline": lambda: layers.Pipeline([layers.Rescaling(2.0), layers.Dropout(0.2)]),
    "RandAugment": lambda: layers.RandAugment(num_ops=1, **_UNIT),
    "RandomBrightness": lambda: layers.RandomBrightness(0.2, **_UNIT),
    "RandomColorJitter": lambda: layers.RandomColorJitter((0, 1), 0.2, 0.2, 0.2, 0.2),
    "RandomPosterization": lambda: layers.RandomPosterization(4, **_UNIT),
    "RandomShear": lambda: layers.RandomShear(0.2, 0.2),
    "RNN": lambda: layers.RNN(layers.SimpleRNNCell(2), return_sequences=True),
    "SpectralNormalization": lambda: layers.SpectralNormalization(layers.Dense(2)),
    "StackedRNNCells": lambda: layers.RNN([layers.SimpleRNNCell(2), layers.SimpleRNNCell(3)]),
    "STFTSpectrogram": lambda: layers.STFTSpectrogram("real", 8, 4, window=None),
    "StringLookup": lambda: layers.StringLookup(vocabulary=["a", "c"]),
    "TextVectorization": lambda: layers.TextVectorization(
        vocabulary=list("abc"), output_mode="count"
    ),
    "TimeDistributed": lambda: layers.TimeDistributed(layers.Dense(2)),
}
_INPUTS = {
    **dict.fromkeys(("CategoryEncoding", "Embedding", "Hashing", "IntegerLookup"), IDS),
    **dict.fromkeys(("StringLookup", "TextVectorization"), WORDS),
    "HashedCrossing": IDS[:, 0],
    "ReversibleEmbedding": IDS,
    "RepeatVector": VECTORS,
    "MelSpectrogram": floats(16),
    "STFTSpectrogram": floats(16, 1),
    "ConvLSTM1D": floats(2, 3, 2),
    "ConvLSTM2D": floats(2, 3, 3, 2),
    "ConvLSTM3D": floats(2, 3, 3, 3, 1),
    "MaxNumBoundingBoxes": IMAGES,
}


def make(name):
    """A function that calls a new layer of this class on one tensor, and an input for it."""
    kind = getattr(layers, name)
    if name in _SPECIAL:
        layer = _SPECIAL[name]()
    else:
        wanted = inspect.signature(kind.__init__).parameters
        given = {
            n: _REQUIRED[n] for n, p in wanted.items() if p.default is p.empty and n in _REQUIRED
        }
        given |= {n: x for n, x in (_UNIT | {"dropout": 0.3}).items() if n in wanted}
        layer = layers.RNN(kind(**given)) if name.endswith("Cell") else kind(**given)
    return layer, _caller(name, layer), _input(name)


def _input(name):
    if name in _INPUTS:
        return _INPUTS[name]
    if "2D" in name or name.startswith(_ON_IMAGES):
        return IMAGES
    return VOLUMES if "3D" in name else SEQUENCES


def _caller(name, layer):
    if name in (*_MERGES, "Attention", "AdditiveAttention"):
        return lambda x: layer([x, keras.ops.square(x)])
    if name == "HashedCrossing":
        return lambda x: layer((x, x + 1))
    return (lambda x: layer(x, x)) if name.endswith("Attention") else layer
