"""Multiplying by stored weights: which parts share a matrix, and which kernel a batch gets."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from qserve_core import Activation, PackedWeight

from ..columns import UNIT, regular
from ..ops import Linear, Mlp
from ..torch.arithmetic import slabs, to_tensor
from .card import Card, Tile
from .epilogue import Output, output
from .gemm import expand_kernel, gemm_kernel, routed_gemm_kernel
from .gemv import RUN, gemv_kernel
from .layout import ROW_STEP, Matrix, Strip, plain_strip, same_inputs, shape_of
from .rows import StoredNorm, move_rows

EXPANDED_VALUES = 1 << 26  # the most weights that exist unpacked at once, for a long prompt
MOST_SPLITS = 8


class Routes(NamedTuple):
    """Which member of a matrix each output row takes."""

    chosen: Tensor  # [rows]; -1 leaves the row alone
    queues: Tensor | None  # for each member, the count of its rows and then those rows; None for few rows
    expected: int  # rows in a queue, on average


@dataclass(frozen=True)
class Stack:
    """Parts that one launch multiplies by."""

    matrix: Matrix
    bias: Tensor | None
    new_inputs: bool  # whether its inputs are in another order than those of the stack before it


class Store:
    """Puts weights on the card."""

    def __init__(self, card: Card, threads: int) -> None:
        self._card, self._threads = card, threads
        self._regular: dict[PackedWeight, PackedWeight] = {}
        self._matrices: dict[Hashable, Matrix] = {}

    def regular(self, weight: PackedWeight) -> PackedWeight:
        if weight not in self._regular:
            self._regular[weight] = regular(weight)
        return self._regular[weight]

    def matrix(self, members: Sequence[Sequence[PackedWeight]], interleave: bool = False) -> Matrix:
        key = tuple(map(tuple, members)), interleave
        if key not in self._matrices:
            weights = [list(map(self.regular, member)) for member in members]
            self._matrices[key] = Matrix(weights, interleave, self._card.device, self._threads)
        return self._matrices[key]

    def stacks(self, members: Sequence[Sequence[Linear[PackedWeight]]], interleave: bool = False) -> list[Stack]:
        """The parts of each member, with neighbours joined wherever their layouts agree."""
        weights = [[self.regular(part.weight) for part in member] for member in members]
        runs = [(0, True)]
        for index in range(1, len(members[0])):
            shared = all(same_inputs(member[index - 1], member[index]) for member in weights)
            if not shared or shape_of(weights[0][index - 1]) != shape_of(weights[0][index]):
                runs.append((index, not shared))
        stacks = []
        for (start, new_inputs), stop in zip(runs, [*(start for start, _ in runs[1:]), None]):
            parts = [member[start:stop] for member in members]
            matrix = self.matrix([[part.weight for part in member] for member in parts], interleave)
            stacks.append(Stack(matrix, self._bias(matrix, parts), new_inputs))
        return stacks

    def _bias(self, matrix: Matrix, members: Sequence[Sequence[Linear[PackedWeight]]]) -> Tensor | None:
        bias = np.zeros((len(members), matrix.member_rows), np.float32)
        for row, member in zip(bias, members):
            for places, part in zip(matrix.places, member):
                row[places] = 0 if part.bias is None else part.bias
        return to_tensor(bias.ravel(), self._card.device) if bias.any() else None

    def clear(self) -> None:
        """Let go of the checkpoint."""
        self._regular.clear()
        self._matrices.clear()


class Projection:
    """The outputs of several parts, side by side."""

    def __init__(self, card: Card, stacks: Sequence[Stack]) -> None:
        self._card, self._stacks = card, stacks
        self._edges = list(accumulate((stack.matrix.rows for stack in stacks), initial=0))
        self.rows = self._edges[-1]

    def __call__(self, x: Tensor, norm: StoredNorm | None, out: Output, routes: Routes | None = None) -> None:
        _multiply(self._card, x, norm, self._stacks, [out.part(*edges) for edges in pairwise(self._edges)], routes)


class FeedForward:
    """MLPs of one shape: a single one, or experts."""

    def __init__(self, card: Card, store: Store, mlps: Sequence[Mlp[PackedWeight]]) -> None:
        self._card, self._width, self._gated = card, mlps[0].up.weight.rows, mlps[0].gate is not None
        self._activation: Activation = mlps[0].activation
        self._first = store.stacks([[mlp.gate, mlp.up] if mlp.gate else [mlp.up] for mlp in mlps], interleave=True)
        self._down = Projection(card, store.stacks([[mlp.down] for mlp in mlps]))
        self.rows = self._down.rows

    def __call__(self, x: Tensor, norm: StoredNorm | None, out: Output, routes: Routes | None = None) -> None:
        hidden = self._card.empty(len(out.ptr), self._width, dtype=x.dtype)
        outputs = [output(hidden, activation=self._activation, gated=self._gated and len(self._first) == 1)]
        if len(self._first) == 2:
            outputs.append(output(hidden, merge="multiply"))
        _multiply(self._card, x, norm, self._first, outputs, routes)
        self._down(hidden, None, out, routes)


def look_up(card: Card, matrix: Matrix, ids: Tensor, out: Output) -> Tensor:
    grid = len(ids), cdiv(matrix.stored_columns, 1024)
    card.launch(expand_kernel, grid, matrix.strips, ids, 0, matrix.inputs, out, 1, 1024)
    return out.ptr


def _multiply(
    card: Card, x: Tensor, norm: StoredNorm | None, stacks: Sequence[Stack], outputs: Sequence[Output],
    routes: Routes | None,
) -> None:  # fmt: skip
    count = len(outputs[0].ptr)
    by_vector = count == 1 if routes is None else routes.queues is None
    staged, pending = x, norm
    for stack, out in zip(stacks, outputs) if count else ():
        matrix = stack.matrix
        if stack.new_inputs:
            staged, pending = x, norm
            # A gather inside the multiply would be repeated by each of its programs.
            if matrix.inputs is not None or (norm and (norm.CENTERED or not by_vector)):
                chosen = routes.chosen if routes and matrix.inputs is not None else None
                buffer = output(card.empty(count, matrix.stored_columns, dtype=x.dtype))
                staged, pending = move_rows(card, x, buffer, norm, None, matrix.inputs, chosen), None
        if by_vector:
            _by_vector(card, staged, pending, stack, out, routes.chosen if routes else None)
        elif routes:
            _by_queue(card, staged, stack, out, routes)
        elif count > card.tuning.expand_tokens and not _plain(matrix.strips):
            _by_expanding(card, staged, stack, out)
        else:
            _by_tile(card, staged, matrix.strips, matrix.rows, stack.bias, out)


def _plain(strips: Sequence[Strip]) -> bool:
    return not any(strip.fields for strip in strips)


def _tile(card: Card, x: Tensor, strips: Sequence[Strip], tokens: int) -> Tile:
    tuning = card.tuning
    values = [strip.planes[0] for strip in strips if not strip.fields]
    if any(tensor.dtype == torch.float32 for tensor in (x, *values)):
        tiles = tuning.float32
    else:
        tiles = tuning.plain if len(values) == len(strips) else tuning.packed
    return next((tile for tile in tiles if tile.tokens >= tokens), tiles[-1])


def _by_vector(
    card: Card, x: Tensor, norm: StoredNorm | None, stack: Stack, out: Output, chosen: Tensor | None
) -> None:
    matrix, count, rows = stack.matrix, len(out.ptr), card.tuning.vector_rows
    shares = max(strip.units * (1 if strip.fields else UNIT // RUN.value) for strip in matrix.strips)
    warps = min(card.tuning.vector_warps, next_power_of_2(cdiv(shares, 32)))
    card.launch(
        gemv_kernel, (cdiv(matrix.rows, rows), count), x, x.shape[1], norm and norm.weight, norm and norm.epsilon,
        matrix.strips, stack.bias, out, chosen, matrix.member_rows, count // len(x), rows, 32 * warps,
        shares > 32 * warps, warps=warps,
    )  # fmt: skip


def _by_tile(card: Card, x: Tensor, strips: tuple[Strip, ...], rows: int, bias: Tensor | None, out: Output) -> None:
    count, width = x.shape
    tile = _tile(card, x, strips, count)
    grid = cdiv(count, tile.tokens), cdiv(rows, tile.rows)
    # A split needs a few turns to fill its pipeline, and large tiles have too much to add up.
    most = min(MOST_SPLITS, width // (2 * tile.columns)) if tile.tokens <= 64 else 1
    splits = card.splits(grid[0] * grid[1], most)
    partial = card.empty(*grid, splits, tile.tokens, tile.rows) if splits > 1 else None
    card.launch(
        gemm_kernel, (*grid, splits), x, width, count, strips, bias, out, partial, card.counters, *tile[:3], splits,
        warps=tile.warps, stages=tile.stages,
    )  # fmt: skip


def _by_queue(card: Card, x: Tensor, stack: Stack, out: Output, routes: Routes) -> None:
    assert routes.queues is not None
    matrix, (members, capacity) = stack.matrix, routes.queues.shape
    tile = _tile(card, x, matrix.strips, min(routes.expected, 64))
    grid = cdiv(min(2 * routes.expected, capacity - 1), tile.tokens), cdiv(matrix.rows, tile.rows), members
    card.launch(
        routed_gemm_kernel, grid, x, x.shape[1], routes.queues, capacity, matrix.strips, stack.bias, out,
        matrix.member_rows, len(out.ptr) // len(x), *tile[:3], warps=tile.warps, stages=tile.stages,
    )  # fmt: skip


def _by_expanding(card: Card, x: Tensor, stack: Stack, out: Output) -> None:
    matrix, width = stack.matrix, x.shape[1]
    rows, per_output = max(16, card.tuning.vector_rows), 2 if out.GATED else 1
    for slab in slabs(matrix.member_rows // ROW_STEP, ROW_STEP * width, EXPANDED_VALUES):
        start, stop = slab.start * ROW_STEP, slab.stop * ROW_STEP
        values = card.empty(stop - start, width, dtype=x.dtype)
        grid = len(values) // rows, cdiv(width, 1024)
        card.launch(expand_kernel, grid, matrix.strips, None, start // rows, None, output(values), rows, 256)
        bias = None if stack.bias is None else stack.bias[start:]
        part = out.part(start // per_output, stop // per_output)
        _by_tile(card, x, (plain_strip(values),), min(stop, matrix.rows) - start, bias, part)
