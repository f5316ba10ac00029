"""Triton's interpreter, made to watch for what would go wrong on a card alone.

Every load and store must lie within a tensor that the launch was given, a program may touch nothing but weights
before it waits for the previous kernel, and fresh buffers hold NaN.
"""

import bisect
import contextlib
import functools
import importlib.util
import warnings

import numpy as np
import pytest
import torch

ON_GPU = torch.cuda.is_available()
HAS_TRITON = importlib.util.find_spec("triton") is not None


def tensors_in(argument):
    if isinstance(argument, tuple):
        return [tensor for item in argument for tensor in tensors_in(item)]
    return [argument] if isinstance(argument, torch.Tensor) and argument.numel() else []


def extent(tensor):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size()


class Watch:
    def __init__(self):
        self.waited = True

    def start(self, kernel, arguments):
        self.everything = sorted(map(extent, tensors_in(arguments)))
        self.weights = sorted(map(extent, tensors_in(dict(zip(kernel.arg_names, arguments)).get("strips"))))
        self.waited = True

    def next_program(self):
        assert self.waited, "a program ended without waiting for the previous kernel"
        self.waited = False

    def access(self, pointers, mask, writes):
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool)]
        if addresses.size:
            assert self.waited or not writes, "a store before the wait"
            allowed = self.everything if self.waited else self.weights
            low, high = int(addresses.min()), int(addresses.max())
            index = bisect.bisect(allowed, (low, np.inf)) - 1
            assert index >= 0 and high < allowed[index][1], "an access out of bounds, or before the wait"


@contextlib.contextmanager
def interpreted():
    """While this is open, the triton backend runs on the CPU. It then stays interpreted in this process."""
    with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"), warnings.catch_warnings():
        patch.setenv("TRITON_INTERPRET", "1")
        warnings.filterwarnings("ignore", module="triton.runtime.interpreter")
        from triton.runtime import interpreter, jit

        from qserve_kernels.triton import card, hardware

        watch, builder = Watch(), interpreter.InterpreterBuilder
        twin = functools.cache(lambda function: interpreter.InterpretedFunction(function).rewrite())

        def call(function, *arguments, **keywords):
            """Triton patches the whole language anew for every call, which would take most of the time."""
            watch.waited |= function is hardware.wait_previous
            return twin(function.fn)(*arguments, **keywords)

        def before(owner, name, check):
            original = getattr(owner, name)
            patch.setattr(owner, name, lambda *args, **keywords: (check(*args[1:]), original(*args, **keywords))[1])

        def launch(self, kernel, grid, *arguments, original=card.Card.launch, **options):
            watch.start(kernel, arguments)
            with contextlib.ExitStack() as stack:
                stack.callback(interpreter._patch_lang(interpreter.tl.standard.sum.fn).restore)
                original(self, kernel, grid, *arguments, **options)
            watch.next_program()

        def poisoned(self, *shape, dtype=torch.float32):
            return torch.full(shape, torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max, dtype=dtype)

        patch.setattr(interpreter.InterpretedFunction, "__call__", call)
        patch.setattr(jit.JITFunction, "__call__", call)  # Triton's own helpers, if something imported it earlier
        # Without `debug`, Triton works out every overflow and then ignores it.
        patch.setattr(
            interpreter.interpreter_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False)
        )
        patch.setattr(card.Card, "launch", launch)
        patch.setattr(card.Card, "empty", poisoned)
        before(builder, "set_grid_idx", lambda *_: watch.next_program())
        before(builder, "create_masked_load", lambda pointers, mask, *_: watch.access(pointers, mask, False))
        before(builder, "create_masked_store", lambda pointers, _, mask, *__: watch.access(pointers, mask, True))
        before(builder, "create_atomic_rmw", lambda _, pointers, __, mask, *___: watch.access(pointers, mask, True))
        yield
