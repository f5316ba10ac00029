"""Little-endian bit streams, in which code i takes bits [i * width, (i + 1) * width). Plugins may use these.

Words are integers of any size and sign. Widths run from 1 to 8 bits.
"""

from __future__ import annotations

import numpy as np

from qserve_core import Array, Indices


def select_columns(array: Array, columns: Indices) -> Array:
    """`array[:, columns]`, as a view if the columns are consecutive."""
    if len(columns) and (np.diff(columns) == 1).all():
        return array[:, columns[0] : columns[-1] + 1]
    return array.take(columns, axis=1)


def unpack_down(words: Array, width: int, count: int) -> Array:
    """The first `count` codes of the stream that runs down each column, as uint8 [count, columns]."""
    (length, columns), size = words.shape, words.itemsize
    if count * width > length * size * 8:
        raise ValueError(f"{length} words do not hold {count} codes of {width} bits")
    # With each byte of the stream in a row of its own, every later pass is a vector operation on whole rows.
    units = -(-length * size // width)  # a unit is `width` bytes, which hold eight codes
    stream = np.zeros((units * width, columns), np.uint8)
    planes = stream[: length * size].reshape(length, size, columns)
    for byte in range(size):
        np.right_shift(words, 8 * byte, out=planes[:, byte], casting="unsafe", dtype=words.dtype)
    if width == 8:
        return stream[:count]
    unit, codes = stream.reshape(units, width, columns), np.empty((units, 8, columns), np.uint8)
    for index in range(8):
        byte, shift = divmod(index * width, 8)
        np.right_shift(unit[:, byte], shift, out=codes[:, index])
        if shift + width > 8:
            codes[:, index] |= unit[:, byte + 1] << (8 - shift)
    codes &= 2**width - 1
    return codes.reshape(units * 8, columns)[:count]


def unpack_across(words: Array, width: int, indices: Indices) -> Array:
    """The codes at `indices` of the stream that runs across each row, as uint8 [rows, len(indices)]."""
    stream, (byte, bit) = words.view(np.uint8), np.divmod(indices * width, 8)
    shift = bit.astype(np.uint8)
    codes = stream.take(byte, axis=1)
    codes >>= shift
    if 8 % width:
        codes |= stream.take(byte + 1, axis=1, mode="clip") << (8 - shift)
    codes &= 2**width - 1
    return codes


def pack_across(codes: Array, width: int, dtype: str = "int32") -> Array:
    """Each row of codes as a stream of words, the last of which is filled with zeros."""
    bits = np.unpackbits(codes.astype(np.uint8)[..., None], axis=-1, count=width, bitorder="little")
    stream = np.packbits(bits.reshape(len(codes), -1), axis=-1, bitorder="little")
    return np.pad(stream, ((0, 0), (0, -stream.shape[1] % np.dtype(dtype).itemsize))).view(dtype)


def pack_down(codes: Array, width: int, dtype: str = "int32") -> Array:
    """Each column of codes as a stream of words."""
    return np.ascontiguousarray(pack_across(codes.T, width, dtype).T)
