"""The matrix-matrix kernel, and the kernel that writes out a matrix's values."""

from __future__ import annotations

import triton
import triton.language as tl

from .epilogue import Output, finish_product, write
from .hardware import dot, last_to_arrive, take_turn
from .unpack import UNIT, tile_values


@triton.jit
def _product(
    x_ptrs: tl.tensor, live: tl.tensor, strips: tl.tuple, base: tl.tensor, split: tl.tensor, ROWS: tl.constexpr,
    COLUMNS: tl.constexpr, SPLITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """[tokens, ROWS], over every SPLITS-th tile. Weights are the left operand, which may stay in registers."""
    total = tl.zeros((ROWS, x_ptrs.shape[0]), tl.float32)
    for i in tl.static_range(len(strips)):
        for turn in range(split, (strips[i].units * UNIT + COLUMNS - 1) // COLUMNS, SPLITS):
            stored = turn * COLUMNS + tl.arange(0, COLUMNS)[:, None]
            mask = live[None, :] & (stored < strips[i].units * UNIT)
            total = dot(
                tile_values(
                    strips[i], base, tl.arange(0, ROWS), turn * (COLUMNS // UNIT), COLUMNS, x_ptrs.dtype.element_ty
                ),
                tl.load(x_ptrs[None, :] + (strips[i].start * UNIT + stored), mask, 0.0),
                total,
            )
    return tl.trans(total)


@triton.jit(do_not_specialize=["count"])
def gemm_kernel(
    x_ptr: tl.tensor, width: tl.tensor, count: tl.tensor, strips: tl.tuple, bias_ptr: tl.tensor, out: Output,
    partial_ptr: tl.tensor, counters_ptr: tl.tensor, TOKENS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """`count` rows of x times a matrix. Split sums are added in a fixed order, so that results repeat exactly."""
    take_turn(OVERLAP)
    tokens, block, split = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1), tl.program_id(2)
    base, live = block.to(tl.int64) * ROWS, tokens < count
    y = _product(x_ptr + tokens.to(tl.int64) * width, live, strips, base, split, ROWS, COLUMNS, SPLITS)
    if SPLITS > 1:
        tile = block * tl.num_programs(0) + tl.program_id(0)
        partial_ptr += (tile * SPLITS * TOKENS + tl.arange(0, TOKENS)[:, None]) * ROWS + tl.arange(0, ROWS)[None, :]
        tl.store(partial_ptr + split * TOKENS * ROWS, y, live[:, None])
        if not last_to_arrive(counters_ptr + tile, SPLITS):
            return
        y = tl.zeros((TOKENS, ROWS), tl.float32)
        for i in tl.static_range(SPLITS):
            y += tl.load(partial_ptr + i * TOKENS * ROWS, live[:, None], 0.0, cache_modifier=".cg")
    finish_product(out, y, tokens[:, None], live[:, None], bias_ptr, base, block)


@triton.jit(do_not_specialize=["capacity"])
def routed_gemm_kernel(
    x_ptr: tl.tensor, width: tl.tensor, queues_ptr: tl.tensor, capacity: tl.tensor, strips: tl.tuple,
    bias_ptr: tl.tensor, out: Output, member_rows: tl.tensor, FANOUT: tl.constexpr, TOKENS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """For each `t` in a member's queue, output row `t` is input row `t // FANOUT` times that member."""
    take_turn(OVERLAP)
    block, member = tl.program_id(1), tl.program_id(2)
    base = member.to(tl.int64) * member_rows + block * ROWS
    queues_ptr += member * capacity
    count = tl.load(queues_ptr)
    for first in range(tl.program_id(0) * TOKENS, count, tl.num_programs(0) * TOKENS):
        places = first + tl.arange(0, TOKENS)
        live = places < count
        tokens = tl.load(queues_ptr + 1 + places, live, 0)
        y = _product(x_ptr + (tokens // FANOUT).to(tl.int64) * width, live, strips, base, 0, ROWS, COLUMNS, 1)
        finish_product(out, y, tokens[:, None], live[:, None], bias_ptr, base, block)


@triton.jit(do_not_specialize=["first_block"])
def expand_kernel(
    strips: tl.tuple, ids_ptr: tl.tensor, first_block: tl.tensor, inputs_ptr: tl.tensor, out: Output,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The values of the rows that `ids` names, or else of the blocks from `first_block` on.

    Columns stay in stored order unless `inputs` is given.
    """
    take_turn(OVERLAP)
    targets = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if ids_ptr is None:
        base, rows = (first_block + tl.program_id(0)).to(tl.int64) * ROWS, tl.arange(0, ROWS)
    else:
        base, rows = 0, tl.load(ids_ptr + targets).to(tl.int64)
    for i in tl.static_range(len(strips)):
        for turn in range(tl.program_id(1), (strips[i].units * UNIT + COLUMNS - 1) // COLUMNS, tl.num_programs(1)):
            values = tile_values(strips[i], base, rows, turn * (COLUMNS // UNIT), COLUMNS, tl.float32)
            stored = turn * COLUMNS + tl.arange(0, COLUMNS)[None, :]
            columns, live = strips[i].start * UNIT + stored, stored < strips[i].units * UNIT
            if inputs_ptr is not None:
                columns = tl.load(inputs_ptr + columns, live, 0)
            write(out, values, targets[:, None], live, columns)
