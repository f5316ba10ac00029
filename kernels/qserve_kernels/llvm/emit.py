"""Python that emits LLVM IR.

A kernel is a function that runs once, at compile time. Its `range` loops and `if` statements are therefore unrolled,
while `loop` and `when` emit run-time control flow. Addresses are plain 64-bit integers.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias, TypeVar

from llvmlite import ir

Kind: TypeAlias = Any  # an LLVM scalar type
Record = TypeVar("Record", bound=NamedTuple)

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F16, F32, VOID = ir.HalfType(), ir.FloatType(), ir.VoidType()
LINE = 64  # bytes in a cache line
LANES = 16  # floats in a cache line, and in the vectors of kernels that do not depend on the instruction set

_builder: ContextVar[Any] = ContextVar("builder")
_b = _builder.get


def _binary(int_op: str, float_op: str = "") -> Callable[[V, V | float], V]:
    def method(self: V, other: V | float) -> V:
        return V(getattr(_b(), float_op if self.kind == F32 else int_op)(self.ir, self.like(other).ir))

    return method


def _compare(op: str) -> Callable[[V, V | float], V]:
    def method(self: V, other: V | float) -> V:
        return V((_b().fcmp_ordered if self.kind == F32 else _b().icmp_signed)(op, self.ir, self.like(other).ir))

    return method


class V:
    """A scalar or vector value. Numbers and scalars are broadcast as right operands."""

    def __init__(self, value: Any) -> None:
        self.ir = value
        self.lanes: int = getattr(value.type, "count", 0)  # 0 for a scalar
        self.kind: Kind = value.type.element if self.lanes else value.type

    __add__, __radd__, __sub__ = _binary("add", "fadd"), _binary("add", "fadd"), _binary("sub", "fsub")
    __mul__, __rmul__, __truediv__ = _binary("mul", "fmul"), _binary("mul", "fmul"), _binary("", "fdiv")
    __floordiv__, __mod__, __and__, __or__ = _binary("udiv"), _binary("urem"), _binary("and_"), _binary("or_")
    __lshift__, __rshift__, signed_shift = _binary("shl"), _binary("lshr"), _binary("ashr")
    __lt__, __le__, __gt__, __ge__, eq = _compare("<"), _compare("<="), _compare(">"), _compare(">="), _compare("==")

    def like(self, other: V | float) -> V:
        value = other if isinstance(other, V) else const(other, self.kind)
        return value.splat(self.lanes) if self.lanes and not value.lanes else value

    def splat(self, lanes: int) -> V:
        if isinstance(self.ir, ir.Constant):
            return const(self.ir.constant, self.kind, lanes)
        return V(_b().insert_element(ir.VectorType(self.kind, 1)(ir.Undefined), self.ir, I32(0))).shuffle([0] * lanes)

    def shuffle(self, lanes: Iterable[int], other: V | None = None) -> V:
        return V(_b().shuffle_vector(self.ir, (other or self).ir, _mask(tuple(lanes))))

    def split(self, lanes: int) -> list[V]:
        if lanes == self.lanes:
            return [self]
        return [self.shuffle(range(first, first + lanes)) for first in range(0, self.lanes, lanes)]

    def view(self, kind: Kind) -> V:
        """The same bits as lanes of another type."""
        return V(_b().bitcast(self.ir, type_of(kind, self.lanes * size_of(self.kind) // size_of(kind))))

    def to(self, kind: Kind, signed: bool = True) -> V:
        """Convert lane by lane, except from floats to integers."""
        grow = size_of(kind) > size_of(self.kind)
        if not isinstance(self.kind, ir.IntType):
            name = "fpext" if grow else "fptrunc"
        elif isinstance(kind, ir.IntType):
            name = ("sext" if signed else "zext") if grow else "trunc"
        else:
            name = "sitofp"
        return V(getattr(_b(), name)(self.ir, type_of(kind, self.lanes)))

    def as_float(self) -> V:
        """The float in a record's field."""
        return self.to(I32).view(F32)

    def where(self, yes: V, no: V | float) -> V:
        return V(_b().select(self.ir, yes.ir, yes.like(no).ir))

    def max(self, other: V | float) -> V:
        """The larger; a NaN in `self` stays."""
        return (self < other).where(self.like(other), self)

    def min(self, other: V | float) -> V:
        return (self > other).where(self.like(other), self)

    def fold(self, op: Callable[[V, V], V]) -> V:
        """Reduce a power of two of lanes to a scalar by halving."""
        if self.lanes == 1:
            return V(_b().extract_element(self.ir, I32(0)))
        return op(*self.split(self.lanes // 2)).fold(op)

    def sum(self) -> V:
        return self.fold(lambda a, b: a + b)

    def math(self, name: str, *others: V | float) -> V:
        """An LLVM float intrinsic, such as fabs or sqrt."""
        suffix = f"v{self.lanes}f32" if self.lanes else "f32"
        return intrinsic(f"llvm.{name}.{suffix}", self.ir.type, self, *map(self.like, others))

    def fma(self, times: V | float, plus: V | float) -> V:
        return self.math("fmuladd", times, plus)


class Var:
    """A value that changes inside run-time control flow."""

    def __init__(self, first: V) -> None:
        with _b().goto_entry_block():
            self._slot = _b().alloca(first.ir.type)
        self.set(first)

    def get(self) -> V:
        return V(_b().load(self._slot))

    def set(self, value: V) -> None:
        _b().store(value.ir, self._slot)

    def add(self, value: V | float) -> None:
        self.set(self.get() + value)


@functools.cache
def _mask(lanes: tuple[int, ...]) -> Any:
    return ir.VectorType(I32, len(lanes))(list(lanes))


def size_of(kind: Kind) -> int:
    return int(kind.width // 8) if isinstance(kind, ir.IntType) else 2 if kind == F16 else 4


def type_of(kind: Kind, lanes: int) -> Any:
    return ir.VectorType(kind, lanes) if lanes else kind


def const(value: float | list[int], kind: Kind = I64, lanes: int = 0) -> V:
    if not lanes:
        return V(kind(value))
    if isinstance(value, list):
        return V(_SpelledOut(type_of(kind, lanes), "<" + ", ".join(f"{kind} {item}" for item in value) + ">"))
    return V(_SpelledOut(type_of(kind, lanes), f"splat ({kind(value)})"))


class _SpelledOut(ir.Value):  # type: ignore[misc]
    """A constant vector as text, which is far quicker than llvmlite's object for each lane."""

    def __init__(self, vector_type: Any, text: str) -> None:
        self.type, self._text = vector_type, text

    def get_reference(self) -> str:
        return self._text


def lane_numbers(lanes: int = LANES) -> V:
    return const(list(range(lanes)), I32, lanes)


def added(parts: Iterable[V]) -> V:
    return functools.reduce(V.__add__, parts)


def join(parts: list[V]) -> V:
    """Concatenate a power of two of equal vectors."""
    while len(parts) > 1:
        parts = [a.shuffle(range(2 * a.lanes), b) for a, b in zip(parts[::2], parts[1::2])]
    return parts[0]


def intrinsic(name: str, result: Any, *arguments: V) -> V:
    module, signature = _b().module, ir.FunctionType(result, [argument.ir.type for argument in arguments])
    function = module.globals.get(name) or ir.Function(module, signature, name)
    return V(_b().call(function, [argument.ir for argument in arguments]))


def _pointer(address: V, to: Any) -> Any:
    return _b().inttoptr(address.ir, to.as_pointer())


def load(address: V, kind: Kind = I64, lanes: int = 0) -> V:
    return V(_b().load(_pointer(address, type_of(kind, lanes)), align=1))


def floats(address: V, lanes: int = LANES) -> V:
    return load(address, F32, lanes)


def fields(record: type[Record], address: V, index: V | int = 0) -> Record:
    """The 64-bit fields of one of an array of records."""
    address += index * (8 * len(record._fields))
    return record._make(load(address + 8 * field) for field in range(len(record._fields)))


def store(address: V, value: V) -> None:
    _b().store(value.ir, _pointer(address, value.ir.type), align=1)


def store_first(address: V, value: V, count: V) -> None:
    """Store a vector of floats, but no more than `count` lanes of it."""
    with _b().if_else((count >= value.lanes).ir, likely=True) as (whole, part):
        with whole:
            store(address, value)
        with part:
            for lane in loop(0, count):
                store(address + lane * 4, V(_b().extract_element(value.ir, lane.ir)))


def prefetch(address: V, write: bool = False) -> None:
    flags = (const(flag, I32) for flag in (write * 1, 3, 1))  # keep in every level, data
    intrinsic("llvm.prefetch.p0", VOID, V(_pointer(address, I8)), *flags)


def atomic_load(address: V) -> V:
    return V(_b().load_atomic(_pointer(address, I64), "acquire", 8))


def atomic_store(address: V, value: V) -> None:
    _b().store_atomic(value.ir, _pointer(address, I64), "release", 8)


def atomic_add(address: V, value: V) -> V:
    """Add, and return the earlier value."""
    return V(_b().atomic_rmw("add", _pointer(address, I64), value.ir, "acq_rel"))


def call(function: V, *arguments: V) -> None:
    signature = ir.FunctionType(VOID, [argument.ir.type for argument in arguments])
    _b().call(_pointer(function, signature), [argument.ir for argument in arguments])


def assembly(text: str = "") -> None:
    """Instructions, or none. The compiler moves no memory access across them."""
    _b().asm(ir.FunctionType(VOID, []), text, "~{memory}", [], True)


def pinned(value: V) -> V:
    """An x86 vector register's value, hidden from the optimizer."""
    return V(_b().asm(ir.FunctionType(value.ir.type, [value.ir.type]), "", "=x,0", [value.ir], True))


def when(condition: V) -> AbstractContextManager[object]:
    block: AbstractContextManager[object] = _b().if_then(condition.ir)
    return block


def while_(condition: Callable[[], V]) -> Iterator[None]:
    """`for _ in while_(...)`: a run-time loop whose body is traced once."""
    head, body, done = (_b().append_basic_block() for _ in range(3))
    _b().branch(head)
    _b().position_at_end(head)
    _b().cbranch(condition().ir, body, done)
    _b().position_at_end(body)
    yield
    _b().branch(head)
    _b().position_at_end(done)


def loop(start: V | int, stop: V | int, step: V | int = 1) -> Iterator[V]:
    """`for i in loop(...)`: the run-time twin of `range`."""
    index = Var(const(0).like(start))
    for _ in while_(lambda: index.get() < stop):
        yield index.get()
        index.add(step)


def trace(name: str, arity: int, body: Callable[..., None]) -> str:
    """The IR of a function of `arity` 64-bit integers, whose body is what `body` emits."""
    function = ir.Function(ir.Module(), ir.FunctionType(VOID, [I64] * arity), name)
    function.attributes.add("nounwind")
    token = _builder.set(ir.IRBuilder(function.append_basic_block()))
    try:
        body(*map(V, function.args))
        _b().ret_void()
    finally:
        _builder.reset(token)
    return str(function.module)
