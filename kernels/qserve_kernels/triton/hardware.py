"""What a card does and the interpreter cannot, each with a portable twin, and the ordering of programs."""

from __future__ import annotations

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def release_next(OVERLAP: tl.constexpr) -> None:
    """Let the next kernel start, and fetch its weights, while this one runs."""
    if COMPILED and OVERLAP:
        gdc_launch_dependents()


@triton.jit
def wait_previous(OVERLAP: tl.constexpr) -> None:
    """Wait until the previous kernel has ended. Before this, a program reads only weights and writes nothing.

    Every program must get here, so that a kernel's end implies the end of all earlier ones.
    """
    if COMPILED and OVERLAP:
        gdc_wait()


@triton.jit
def take_turn(OVERLAP: tl.constexpr) -> None:
    """The start of a kernel that has nothing to fetch early."""
    release_next(OVERLAP)
    wait_previous(OVERLAP)


@triton.jit
def last_to_arrive(counter_ptr: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """True in just one of the programs that share a counter. That one sees all that the others stored before."""
    tl.debug_barrier()  # one thread releases the stores of all
    last = tl.atomic_add(counter_ptr, 1, sem="acq_rel", scope="gpu") == programs - 1
    tl.debug_barrier()
    tl.store(counter_ptr, 0, last)
    return last


@triton.jit
def dot_bytes(low: tl.tensor, high: tl.tensor, quad: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total` plus the dot product of the four int16 in `low` and `high` with the four uint8 in `quad`."""
    if COMPILED:
        asm: tl.constexpr = "{.reg .b32 t; dp2a.lo.s32.u32 t, $1, $3, $4; dp2a.hi.s32.u32 $0, $2, $3, t;}"
        total = tl.inline_asm_elementwise(asm, "=r,r,r,r,r", [low, high, quad, total], tl.int32, True, 1)
    else:
        total += (low << 16 >> 16) * (quad & 255) + (low >> 16) * (quad >> 8 & 255)
        total += (high << 16 >> 16) * (quad >> 16 & 255) + (high >> 16) * (quad >> 24 & 255)
    return total


@triton.jit
def pick_bytes(low: tl.tensor, high: tl.tensor, choices: tl.tensor) -> tl.tensor:
    """Byte i is one of the eight in `low` and `high`: that named by nibble i of `choices`, which is below 8."""
    if COMPILED:
        picked = tl.inline_asm_elementwise(
            "prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, choices], tl.int32, True, 1
        )
    else:
        picked = 0
        for i in tl.static_range(4):
            choice = choices >> 4 * i
            picked |= (tl.where((choice & 4) == 0, low, high) >> (choice & 3) * 8 & 255) << 8 * i
    return picked


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`x` as the nearest values of a float dtype."""
    if x.dtype != dtype:
        x = x.to(tl.float32)
        if not COMPILED and dtype == tl.bfloat16:  # the interpreter truncates
            bits = x.to(tl.int32, bitcast=True)
            bits = tl.where(x == x, bits + 0x7FFF + (bits >> 16 & 1) >> 16, 0x7FC0)
            x = bits.to(tl.int16).to(dtype, bitcast=True)
        else:
            x = x.to(dtype)
    return x


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if not COMPILED:  # the interpreter multiplies bfloat16 as integers
        a, b = a.to(tl.float32), b.to(tl.float32)
    if a.dtype == tl.float32:  # noqa: SIM108
        total = tl.dot(a, b, total, input_precision="ieee")
    else:
        total = tl.dot(a, b, total)
    return total
