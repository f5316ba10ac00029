"""Checks of the packed form: that it holds the plugin's values, whole and in shards."""

from __future__ import annotations

from unittest import mock

import numpy as np

from qserve_core import Array, Encoding, Floats, Indices, Plain, Segment
from qserve_kernels.ops import Linear
from qserve_kernels.sharding import Shard

from .failures import ConformanceError, blamed, require
from .subject import DEQUANTIZE, PACKED, Sample, Subject, listed

TAKE_ROWS = "LinearMethod.take_rows"
TOLERANCE = 1e-3  # of a row's largest value: room for one rounding to float16, and none for a wrong code


def check_packed(subject: Subject) -> str:
    compared, unpacked, uncompared, plain = (list[str]() for _ in range(4))
    for sample in subject.samples:
        values, packed = sample.values, sample.packed
        with blamed(DEQUANTIZE, sample.module):
            last = sample.method.dequantize(sample.rows[-1:])
        if not packed:
            _require_same(last, values[-1:], DEQUANTIZE, f"the last row of {sample.module}, read alone,")
            unpacked.append(sample.module)
            continue
        with blamed(PACKED, sample.module):
            require(packed.rows == sample.method.rows, PACKED, f"{sample.module} is packed with {packed.rows} rows")
            for segment in packed.segments:
                _check_ranges(segment, sample.rows, sample.module)
            _require_same(packed.dequantize(sample.rows), values, PACKED, f"the packed form of {sample.module}")
            _require_same(packed.dequantize(sample.rows[-1:]), last, PACKED, f"the last row of {sample.module}, alone,")
        is_plain = all(isinstance(segment.encoding, Plain) for segment in packed.segments)
        (plain if is_plain else uncompared if _dequantizes_through_packed(sample) else compared).append(sample.module)
    if unpacked:
        subject.gaps.append(f"no packed form, so no tuned kernels: {listed(unpacked)}")
    if uncompared:
        subject.gaps.append(f"no {DEQUANTIZE} of its own to compare the packed form with: {listed(uncompared)}")
    return f"equal to dequantize in {len(compared)} of {len(subject.samples) - len(plain)} sampled quantized weights"


def _dequantizes_through_packed(sample: Sample) -> bool:
    """Judged by what it does, since a method may be wrapped, or call its own packed form."""
    with mock.patch.object(Segment, "slab", autospec=True, side_effect=Segment.slab) as slab:
        sample.method.dequantize(sample.rows[:1])
    return bool(slab.called)


def _check_ranges(segment: Segment, rows: Indices, module: str) -> None:
    """Backends keep each field in the width that the encoding states, so what does not fit is lost."""
    slab, encoding = segment.slab(rows), segment.encoding
    if not isinstance(encoding, Encoding):
        return
    lowest = -(2 ** (encoding.sub_bits - 1)) if encoding.offset == "mid" else 0
    integers = {
        "codes": range(len(encoding.codebook) or 2**encoding.bits),
        "sub_scales": range(lowest, lowest + 2**encoding.sub_bits),
        "sub_offsets": range(2**encoding.sub_bits),
    } | ({"offsets": range(256)} if encoding.offset == "zero" else {})
    for name, field in slab._asdict().items():
        if field is not None and name in integers:
            allowed = integers[name]
            problem = f"the {name} of {module} are not all integers from {allowed[0]} to {allowed[-1]}"
            require(np.isin(field, allowed).all(), PACKED, problem)
        elif field is not None:
            with np.errstate(over="ignore"):
                kept = field.astype(encoding.scale_dtype).astype(np.float32)
            problem = f"the {name} of {module} do not fit its scale_dtype, {encoding.scale_dtype}"
            require(_errors(kept, field.astype(np.float32)).max() <= TOLERANCE, PACKED, problem)


def _errors(got: Array, want: Floats) -> Array:
    errors: Array = np.abs(got - want) / np.abs(want).max(1, keepdims=True, initial=1e-30)
    return errors


def _require_same(got: Array, want: Floats, hook: str, described: str) -> None:
    require(got.shape == want.shape, hook, f"{described} has shape {list(got.shape)}, not {list(want.shape)}")
    errors = _errors(got, want)
    at = np.unravel_index(errors.argmax(), errors.shape)
    problem = f"{described} has {got[at]:.6g} in column {at[1]}, where dequantize gives {want[at]:.6g}"
    require(errors[at] <= TOLERANCE, hook, problem)


def check_sharding(subject: Subject) -> str:
    samples = [sample for sample in subject.samples if sample.packed]
    for sample in samples:
        _check_shards(sample)
    if whole := [sample.module for sample in subject.samples if not sample.packed]:
        subject.gaps.append(f"no packed form, so no tensor parallelism: {listed(whole)}")
    return f"{len(samples)} sampled weights split over 2 ranks, by rows and by columns"


def _check_shards(sample: Sample) -> None:
    values, every = sample.values, np.arange(len(sample.rows))
    for rank, half in enumerate(("first", "second")):
        shard, described = Shard(rank, 2), f"the {half} half of {sample.module}"
        rows, span = np.array(shard.span(len(every))), shard.span(sample.method.columns)
        with blamed(TAKE_ROWS, described):
            taken = sample.method.take_rows(sample.rows[rows])
            packed = taken.packed()
            if packed is None:
                raise ConformanceError(TAKE_ROWS, f"{described} has no packed form")
            for form in (taken, packed):
                _require_same(form.dequantize(every[: len(rows)]), values[rows], TAKE_ROWS, f"{described}, by rows,")
        with blamed(PACKED, described):
            part = shard.inputs(Linear(packed), span).weight.dequantize(every[: len(rows)])
            _require_same(part, values[rows, span.start : span.stop], PACKED, f"{described}, by columns,")
