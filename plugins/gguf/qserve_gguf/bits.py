"""Pulling bit fields out of blocks, as flat arrays.

NumPy is fast only in long inner loops, and blocks are short. So all arithmetic runs over contiguous arrays, and
runs of bytes change places as single opaque items.
"""

from __future__ import annotations

import itertools

import numpy as np

from qserve_core import Array


def split(blocks: Array, *sizes: int) -> list[Array]:
    """Consecutive members of [blocks, bytes], each as one contiguous array of bytes."""
    members = (blocks[:, end - size : end] for size, end in zip(sizes, itertools.accumulate(sizes)))
    return [member.view(f"V{size}").flatten().view(np.uint8) for member, size in zip(members, sizes)]


def interleave(run: int, *planes: Array) -> Array:
    """The bytes of the planes, `run` from each in turn."""
    item = f"V{run}"
    mixed = np.empty((planes[0].nbytes // run, len(planes)), item)
    for column, plane in enumerate(planes):
        mixed[:, column] = plane.view(item)
    return mixed.reshape(-1).view(np.uint8)


def fields(packed: Array, bits: int, run: int, shift: int = 0) -> Array:
    """A byte for each field of `bits` bits, moved up by `shift`. Each run of bytes gives its lowest fields first."""
    item = f"V{run}"
    mixed = np.empty((len(packed) // run, 8 // bits), item)
    plane = np.empty_like(packed)
    words = np.uint8 if len(packed) % 8 else np.uint64
    for column, place in enumerate(range(0, 8, bits)):
        move = np.right_shift if place > shift else np.left_shift
        moved = packed if place == shift else move(packed.view(words), abs(place - shift), plane.view(words))
        np.bitwise_and(moved.view(np.uint8), (2**bits - 1) << shift, plane)
        mixed[:, column] = plane.view(item)
    return mixed.reshape(-1).view(np.uint8)


def merged(low: Array, high: Array) -> Array:
    """`low | high`, in the memory of `low`."""
    low |= high
    return low


def halves(member: Array) -> Array:
    return member.view(np.float16)
