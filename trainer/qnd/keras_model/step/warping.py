"""Bilinear projective transforms of images, as in a random rotation, zoom or shift.

TensorFlow's kernel for CPUs finds a pixel's source anew for each channel, one number at a time.
"""

import atexit
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from qnd.inputs.tuning import unconverted

_IMAGES_AT_ONCE = 32
_MARGIN = 2


def _reflected(at: Any, size: int) -> Any:
    at = tf.where(at < 0, -at - 1, at)
    at -= 2 * size * tf.floor(tf.maximum(at, 0.0) / (2 * size))
    return _nearest(tf.minimum(at, 2 * size - 1 - at), size)


def _nearest(at: Any, size: int) -> Any:
    return tf.clip_by_value(at, 0, size - 1)


# Where a coordinate is read. WRAP jumps at an edge, where rounding could pick another pixel.
FILL_MODES: dict[bytes, Callable[[Any, int], Any]] = {
    b"REFLECT": _reflected,
    b"NEAREST": _nearest,
    b"CONSTANT": lambda at, size: tf.clip_by_value(at, -1, size),
}


def warped(images: Any, transforms: Any, size: tuple[int, int], mode: bytes, fill: Any) -> Any:
    """One image at a time, so that XLA compiles once for any number of rows and layers."""
    warp = _compiled(size, mode)
    return tf.map_fn(
        unconverted(lambda each: warp(*each, fill)),
        [images, tf.broadcast_to(transforms, [tf.shape(images)[0], 8])],
        fn_output_signature=tf.TensorSpec([*size, images.shape[-1]], images.dtype),
        parallel_iterations=_IMAGES_AT_ONCE,
    )


@functools.cache
def _compiled(size: tuple[int, int], mode: bytes) -> Any:
    def warp(image: Any, transform: Any, fill: Any) -> Any:
        height, width, channels = image.shape
        numbers = tf.range(size[0] * size[1])
        y, x = (tf.cast(each, tf.float32) for each in (numbers // size[1], numbers % size[1]))
        a, b, c, d, e, f, g, h = tf.unstack(transform)
        depth = g * x + h * y + 1
        row, column = (
            tf.where(tf.equal(depth, 0), -float(_MARGIN), FILL_MODES[mode](at / depth, length))
            for at, length in ((d * x + e * y + f, height), (a * x + b * y + c, width))
        )
        # Within a margin, no read needs a test.
        margins = [[_MARGIN, _MARGIN]] * 2 + [[0, 0]]
        pixels = tf.reshape(tf.pad(image, margins, constant_values=fill), [-1, channels])
        line = width + 2 * _MARGIN
        top, left = (tf.cast(tf.floor(each), tf.int32) + _MARGIN for each in (row, column))

        def along(first: Any) -> Any:
            return _between(tf.gather(pixels, first), tf.gather(pixels, first + 1), column)

        corner = top * line + left
        return tf.reshape(_between(along(corner), along(corner + line), row), [*size, channels])

    return tf.function(warp, jit_compile=True, autograph=False)


# TensorFlow's functions must go before its modules do.
atexit.register(_compiled.cache_clear)


def _between(first: Any, second: Any, at: Any) -> Any:
    share = (at - tf.floor(at))[:, None]
    return (1 - share) * first + share * second
