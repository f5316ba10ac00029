"""Round-to-nearest quantizers that follow the formats' descriptions and share no code with qserve.

Each takes a [rows, columns] weight, and gives its tensors by suffix and the values that they stand for.
"""

import numpy as np


def stream(codes, bits, word=32):
    """Each row of codes as unsigned words, by way of one long integer."""
    size = -(-codes.shape[1] * bits // word) * word // 8
    numbers = (sum(code << index * bits for index, code in enumerate(row)) for row in codes.tolist())
    return np.stack([np.frombuffer(number.to_bytes(size, "little"), f"u{word // 8}") for number in numbers])


def signed(words):
    return np.ascontiguousarray(words).view(f"i{words.itemsize}")


def stored_zeros(zeros, bits, writer, word=32):
    if writer == "v2":
        return stream(zeros, bits, word)
    if writer == "field":  # GPTQModel 7 at 3 bits, and AutoGPTQ as long as no zero point is 0
        return stream((zeros - 1) % 2**bits, bits, word)
    words = stream(zeros, bits, word)
    if bits == 3:
        return words - np.resize(np.array([0x24924924, 0x92492492, 0x49249249], np.uint32), words.shape[1])
    return words - stream(np.ones((1, word // bits), int), bits, word)


def gptq(weight, bits=4, group=32, sym=False, act_order=False, writer="field", word=32, seed=0):
    rng, (rows, columns) = np.random.default_rng(seed), weight.shape
    g_idx = (rng.permutation(columns) if act_order else np.arange(columns)) // group
    count = -(-columns // group)
    tops = np.stack([np.abs(weight[:, g_idx == index]).max(1) for index in range(count)])
    scales = (tops / 2 ** (bits - 1) + 1e-4).astype(np.float16)
    zeros = np.full((count, rows), 2 ** (bits - 1)) if sym else rng.integers(2**bits, size=(count, rows))
    step = scales.astype(np.float32)[g_idx].T
    codes = np.clip(np.rint(weight / step) + zeros[g_idx].T, 0, 2**bits - 1).astype(int)
    tensors = {
        "qweight": signed(stream(codes, bits, word).T),
        "qzeros": signed(stored_zeros(zeros, bits, writer, word)),
        "scales": scales,
        "g_idx": g_idx.astype(np.int32),
    }
    return tensors, (codes - zeros[g_idx].T).astype(np.float32) * step


def awq(weight, group=32):
    rng, (rows, columns) = np.random.default_rng(0), weight.shape
    scales = (np.abs(weight).reshape(rows, -1, group).max(2).T / 8 + 1e-4).astype(np.float16)
    zeros, step = rng.integers(16, size=(columns // group, rows)), scales.astype(np.float32).repeat(group, 0)
    codes = np.clip(np.rint(weight.T / step) + zeros.repeat(group, 0), 0, 15).astype(int)
    order = np.arange(rows).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].ravel()
    qweight, qzeros = (signed(stream(fields[:, order], 4)) for fields in (codes, zeros))
    values = (codes - zeros.repeat(group, 0)).astype(np.float32) * step
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales}, values.T


def exl2(weight, groups=((8, 32), (5, 32), (4, 32)), seed=0):
    """`groups` holds widths and sizes, of which the last repeats."""
    rng, (rows, columns) = np.random.default_rng(seed), weight.shape
    order = rng.permutation(columns)
    padded = np.pad(weight, ((0, -rows % 32), (0, 0)))
    values, table, words, nibbles, tops = np.zeros_like(padded), [], [], [], []
    start = 0
    while start < columns:
        bits, size = groups[min(len(table), len(groups) - 1)]
        inputs, middle = order[start : start + size], 2 ** (bits - 1)
        top, nibble = np.float16(np.abs(padded[:, inputs]).max() / middle), rng.integers(10, 16, len(padded))
        scale = (np.float16(top / np.float16(256)) * ((nibble + 1) ** 2).astype(np.float16)).astype(np.float32)[:, None]
        codes = np.clip(np.rint(padded[:, inputs] / np.maximum(scale, 1e-9)) + middle, 0, 2**bits - 1).astype(int)
        values[:, inputs] = (codes - middle) * scale
        table.append((bits, sum(map(len, words))))
        words.append(stream(codes, bits).T)
        nibbles.append(nibble)
        tops.append(top)
        start += size
    tensors = {
        "q_weight": signed(np.vstack(words)),
        "q_invperm": np.argsort(order).astype(np.int32),
        "q_groups": np.array(table, np.int16).ravel(),
        "q_scale": signed(stream(np.stack(nibbles), 4)),
        "q_scale_max": np.array(tops, np.float16),
    }
    return tensors, values[:rows]
