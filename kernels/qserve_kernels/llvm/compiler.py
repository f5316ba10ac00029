"""Compiling kernels, with a disk cache of object code.

A kernel takes its run-time arguments (64-bit integers) by position, and its compile-time ones by keyword.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, TypeAlias

import llvmlite
import llvmlite.binding as llvm

from .emit import trace
from .isa import Isa

Kernel: TypeAlias = Callable[..., None]

_lock = threading.Lock()
_addresses: dict[Hashable, int] = {}


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "qserve"
    return Path(os.environ.get("QSERVE_CACHE") or default) / "llvm"


def target_machine(isa: Isa, triple: str | None = None) -> Any:
    """A compiler for a baseline CPU with just the features of `isa`, so that its code suits any CPU that has them."""
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    target = llvm.Target.from_triple(triple or llvm.get_process_triple())
    features = ",".join(f"+{feature}" for feature in (*isa.features, *isa.tuning))
    return target.create_target_machine("", features, opt=3, jit=True)


def optimized(machine: Any, name: str, kernel: Kernel, constants: dict[str, Any]) -> Any:
    """The kernel as an optimized LLVM module."""
    module = llvm.parse_assembly(trace(name, kernel.__code__.co_argcount, functools.partial(kernel, **constants)))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module


def compiled(isa: Isa, kernel: Kernel, /, **constants: Hashable) -> int:
    """The address of a kernel. It is given `isa` too, if it has a parameter of that name."""
    key = (isa.name, kernel, *constants.items())
    with _lock:
        if key not in _addresses:
            _addresses[key] = _load(isa, kernel, constants)
        return _addresses[key]


def as_function(isa: Isa, kernel: Kernel, /, **constants: Hashable) -> Callable[..., None]:
    """A kernel as a Python function that releases the GIL."""
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * kernel.__code__.co_argcount)
    return signature(compiled(isa, kernel, **constants))


def _load(isa: Isa, kernel: Kernel, constants: dict[str, Any]) -> int:
    if "isa" in kernel.__annotations__:
        constants = {**constants, "isa": isa}
    identity = repr((_source_digest(Path(kernel.__code__.co_filename).parent), kernel.__name__, isa, constants))
    name = f"{kernel.__name__}_{hashlib.sha256(identity.encode()).hexdigest()[:32]}"
    code = _read_cached(name)
    if code is None:
        machine = target_machine(isa)
        code = machine.emit_object(optimized(machine, name, kernel, constants))
        _write_cached(name, code)
    _engine().add_object_file(llvm.ObjectFileRef.from_data(code))
    _engine().finalize_object()
    _loaded_objects.append(code)
    return int(_engine().get_function_address(name))


_loaded_objects: list[bytes] = []  # LLVM may keep pointing into them


@functools.cache
def _engine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_mcjit_compiler(
        llvm.parse_assembly(""), llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    )


@functools.cache
def _source_digest(folder: Path) -> str:
    """Covers every file that can shape a kernel's code."""
    package = Path(__file__).parent
    files = sorted({*folder.glob("*.py"), *package.glob("*.py"), *package.parent.glob("*.py")})
    versions = f"{llvmlite.__version__} {llvm.get_process_triple()}".encode()
    return hashlib.sha256(b"".join([versions, *(file.read_bytes() for file in files)])).hexdigest()


def _read_cached(name: str) -> bytes | None:
    """Object code behind its checksum, since a damaged object would crash the process."""
    try:
        content = (cache_folder() / name).read_bytes()
    except OSError:
        return None
    return content[32:] if hashlib.sha256(content[32:]).digest() == content[:32] else None


def _write_cached(name: str, code: bytes) -> None:
    with contextlib.suppress(OSError):  # a cache that cannot be written costs only time
        cache_folder().mkdir(parents=True, exist_ok=True, mode=0o700)
        (cache_folder() / name).write_bytes(hashlib.sha256(code).digest() + code)
