"""Kernels that treat each token's row by itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, NamedTuple

from .emit import (
    F32,
    I32,
    LANES,
    LINE,
    V,
    Var,
    const,
    fields,
    floats,
    lane_numbers,
    load,
    loop,
    prefetch,
    store_first,
    when,
)
from .functions import soft_cap
from .scheduler import F


class NormFields(NamedTuple, Generic[F]):
    weight: F  # 0 for no norm
    epsilon: F
    centered: F


def _mean(columns: V, term: Callable[[V], V]) -> V:
    total = Var(const(0, F32, LANES))
    for column in loop(0, columns, LANES):
        total.add((lane_numbers() < (columns - column).to(I32)).where(term(column), 0.0))
    return total.get().sum() / columns.to(F32)


def normalize(row: V, columns: V, norm: NormFields[V], write: Callable[[V, V], None]) -> None:
    """Call write(column, values) for each vector of a row, normalized if there is a norm."""
    mean = Var(const(0, F32))
    with when(norm.centered > 0):
        mean.set(_mean(columns, lambda column: floats(row + column * 4)))

    def centered(column: V) -> V:
        return floats(row + column * 4) - mean.get()

    with when(norm.weight > 0):
        for at in loop(0, columns * 4, LINE):  # nothing has read them since the last step
            prefetch(norm.weight + at)
        variance = _mean(columns, lambda column: centered(column) * centered(column))
        factor = const(1.0, F32) / (variance + norm.epsilon.as_float()).math("sqrt")
        for column in loop(0, columns, LANES):
            write(column, centered(column) * factor * floats(norm.weight + column * 4))
    with when(norm.weight.eq(0)):
        for column in loop(0, columns, LANES):
            write(column, floats(row + column * 4))


def write_scaled(row: V, column: V, values: V, columns: V, scale: V, add: V) -> None:
    """row[column:] = values * scale, plus what it held if `add`, without passing the row's end."""
    at, result = row + column * 4, Var(values * scale.as_float())
    with when(add > 0):
        result.add(floats(at, values.lanes))
    store_first(at, result.get(), columns - column)


def picked(picks: V, row: V) -> V:
    """picks[row], or `row` if there is no such table."""
    result = Var(row)
    with when(picks > 0):
        result.set(load(picks + row * 8))
    return result.get()


class CopyArguments(NamedTuple, Generic[F]):
    source: F
    source_stride: F
    picks: F  # the source row of each row, or 0
    out: F
    out_stride: F
    columns: F  # of a piece; each piece is normalized by itself
    pieces: F
    norm: F
    scale: F
    add: F


def copy_row(arguments: V, token: V, scratch: V) -> None:
    """Kernel: out (+)= norm(source) * scale."""
    a = fields(CopyArguments, arguments)
    source, out = a.source + picked(a.picks, token) * a.source_stride, a.out + token * a.out_stride
    weight, epsilon, centered = fields(NormFields, a.norm)
    for at in loop(0, a.pieces * a.columns * 4, a.columns * 4):
        norm = NormFields((weight > 0).where(weight + at, 0), epsilon, centered)
        normalize(source + at, a.columns, norm, _writer(out + at, a))


def _writer(row: V, a: CopyArguments[V]) -> Callable[[V, V], None]:
    return lambda column, values: write_scaled(row, column, values, a.columns, a.scale, a.add)


class CapArguments(NamedTuple, Generic[F]):
    rows: F
    stride: F
    columns: F
    cap: F


def cap_row(arguments: V, token: V, scratch: V) -> None:
    """Kernel: a soft cap, in place."""
    a = fields(CapArguments, arguments)
    for column in loop(0, a.columns, LANES):
        at = a.rows + token * a.stride + column * 4
        store_first(at, soft_cap(floats(at), a.cap.as_float()), a.columns - column)
