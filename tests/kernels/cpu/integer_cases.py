"""Cases for integer arithmetic, which only the CPU has. Each holds a backend to the definition's very bits."""

import torch

from lockstep.kernels import integer
from lockstep.kernels.blocks import BlockType, split_blocks
from lockstep.kernels.layouts import Activation, Blocking, Grouping, Matrix, WeightFormat
from lockstep.kernels.testing.catalogue import BLOCKS, NIBBLES, standalone
from lockstep.kernels.testing.matmul import RandomWeight, Storage
from lockstep.kernels.testing.rig import require_close, require_same_bits

CODES = (torch.int16, torch.int8)


def operands(rig, rows, outputs, inputs):
    """With channels of very different sizes, so that the equalizers differ."""
    sizes = 2.0 ** (rig.integers(9, inputs) - 4)
    matrix = rig.normal(outputs, inputs) * sizes / inputs**0.5
    return rig.normal(rows, inputs) / sizes, matrix, integer.equalizers_of(matrix.abs().amax(0))


def quantized(rig, values, codes, equalizers, activation=Activation.NONE):
    return rig.ops.pack(Matrix(values, WeightFormat(values.dtype, codes=codes), equalizers=equalizers), activation)


def multiply(rig, x, weight, bias=None):
    out = rig.blank(len(x) + 2, weight.out_features)
    rig.ops.matmul(rig.matrix(x, padding=2), weight, out, rig.live(len(x)), bias)
    return out[: len(x)]


def defined(rig, codes, dtype, counts, outputs, inputs):
    x, matrix, equalizers = operands(rig, max(counts), outputs, inputs)
    matrix = matrix.to(dtype)
    weight, expected = quantized(rig, matrix, codes, equalizers), integer.multiply(x, matrix, codes, equalizers)
    require_close("the definition", expected, x @ matrix.float().T, 3e-4 if codes == torch.int16 else 3e-2)
    for count in counts:
        require_same_bits(f"the kernel, at {count} rows,", multiply(rig, x[-count:], weight), expected[-count:])
    return {"product": expected}


def activated(rig, codes, activation):
    x, matrix, equalizers = operands(rig, 7, 2 * 37, 300)
    bias = rig.normal(len(matrix))
    out = multiply(rig, x, quantized(rig, matrix, codes, equalizers, activation), bias)
    sums = integer.multiply(x, matrix, codes, equalizers) + bias
    expected = torch.nn.functional.silu(sums[:, :37]) * sums[:, 37:] if activation.gated else sums.relu()
    require_close("the activation", out, expected, 1e-6)
    return {"product": out}


def by_expert(rig, codes, rows):
    x, matrix, shared = operands(rig, rows, 5 * 41, 270)
    matrices, equalizers = matrix.view(5, 41, -1), shared * 2.0 ** rig.integers(3, 5, 270)
    x[::3, 200] *= 1000
    ids, out = torch.stack([rig.shuffled(5)[:2] for _ in range(rows)]), rig.blank(rows, 2, 41)
    weight = quantized(rig, matrices, codes, equalizers)
    rig.ops.expert_matmul(rig.matrix(x), weight, rig.indices(ids), out, rig.live(rows))
    every = torch.stack([integer.multiply(x, matrices[e], codes, equalizers[e]) for e in range(5)], dim=1)
    require_same_bits("the kernel", out, every[torch.arange(rows)[:, None], ids])
    return {"product": out}


def extremes(rig, codes, inputs):
    """Every row meets itself and its negative: parallel vectors have the largest dot products."""
    signs = rig.integers(2, inputs) * 2.0 - 1
    shapes = [signs * (torch.arange(inputs) % 256 < count) for count in (0, 1, 2, 3, 5, 64, 128, 255, 256)]
    shapes += [torch.ones(inputs), torch.eye(inputs)[-1], *(rig.normal(12, inputs) ** 3), *rig.normal(12, inputs)]
    matrix, ones = torch.cat([torch.stack(shapes), -torch.stack(shapes)]), torch.ones(inputs)
    results = {}
    for x_scale, w_scale in ((1, 1), (1e30, 1e-28), (1e-28, 1e30), (1e-41, 1e20), (1e-20, 1e-20), (1e15, 1e15)):
        x, scaled = matrix * x_scale, matrix * w_scale
        out = results[f"{x_scale} by {w_scale}"] = multiply(rig, x, quantized(rig, scaled, codes, ones))
        require_same_bits("the kernel", out, integer.multiply(x, scaled, codes, ones))
        if x_scale > 1e-30 and x_scale * w_scale > 1e-30:
            require_close("the product", out, (x.double() @ scaled.double().T).float(), 3e-2)
    return results


def outliers(rig, inputs):
    """Rows have up to six, of one size or of many. Where they meet no weights, only the harm that they do shows."""
    x, matrix, ones = rig.normal(14, inputs), rig.normal(67, inputs), torch.ones(inputs)
    places = torch.cat([torch.tensor([inputs - 1]), rig.shuffled(min(inputs - 1, 128))[:6]])
    for row in range(len(x)):
        count = row % 7
        x[row, places[:count]] = -30_000 * (10.0 ** torch.arange(count) if row >= 7 else 1)
    matrix[:30, places] = 0
    weight, expected = quantized(rig, matrix, torch.int16, ones), integer.multiply(x, matrix, torch.int16, ones)
    few = torch.arange(len(x)) % 7 <= integer.SCHEMES[torch.int16].most_outliers
    require_close("the other inputs' product", expected[few, :30], (x @ matrix.T)[few, :30], 3e-4)
    for count in range(1, len(x) + 1):
        require_same_bits(f"the kernel, at {count} rows,", multiply(rig, x[-count:], weight), expected[-count:])
    return {"product": expected}


def embedded(rig):
    _, matrix, equalizers = operands(rig, 1, 70, 600)
    ids, out = [0, 69, 33, 16], rig.blank(4, 600)
    rig.ops.embed(rig.indices(ids), quantized(rig, matrix, torch.int16, equalizers), out, rig.live(4))
    blocks = integer.quantize(matrix[ids] / equalizers, torch.int16, weights=True)
    expected = torch.cat([codes * scales for codes, scales in blocks], dim=1)[:, :600] * equalizers
    require_same_bits("the kernel", out, expected)
    require_close("the table", out, matrix[ids], 1e-3)
    return {"rows": out}


def grouped(rig, storage, inputs):
    """The first rows of each side are as far from zero as codes go."""
    weight, x = RandomWeight(rig, storage, 37, inputs), rig.normal(13, inputs)
    x[0], x[1], x[2] = 1, -1, 0
    weight.matrix.values[0], weight.matrix.values[1] = 0, 255
    if weight.matrix.zeros is not None:
        weight.matrix.zeros[0], weight.matrix.zeros[1] = 16, 0
    expected, packed = integer.multiply_groups(x, weight.matrix), weight.pack()
    for count in (1, 2, 3, 5, 13):
        require_same_bits(f"the kernel, at {count} rows,", multiply(rig, x[:count], packed), expected[:count])
    return {"product": expected}


def in_blocks(rig, storage, counts):
    """The first rows of each side are as far from zero as codes go. Other rows have groups of every size."""
    form = storage.blocks.type.form
    inputs = 3 * form.size + 512
    weight, x = RandomWeight(rig, storage, 69, inputs), rig.normal(max(counts), inputs)
    x[0], x[1], x[2], x[3], x[4] = 1, -1, 0, x[3] * 1e30, x[4] * 1e-35
    x[5::2] *= (2.0 ** -rig.integers(70, inputs // 16)).repeat_interleave(16)
    x[6] = torch.tensor([127, 63.75, 63.74, 0.5]).repeat_interleave(inputs // 4)  # where a group's power changes
    blocks = weight.matrix.values.unflatten(1, (-1, form.bytes))
    codes = slice(0, 192) if storage.blocks.type == BlockType.Q6_K else slice(-form.size * form.bits // 8, None)
    for row, byte in enumerate((0, 255, 127, 128)):
        blocks[row, :, codes] = byte
    expected, packed = integer.multiply_blocks(x, weight.matrix), weight.pack()
    for count in counts:
        require_same_bits(f"the kernel, at {count} rows,", multiply(rig, x[:count], packed), expected[:count])
    x[0, 40], x[1, -1] = torch.inf, torch.nan
    spoiled = multiply(rig, x[:7], packed)
    assert spoiled[:2].isnan().all()
    require_same_bits("the neighbours of rows that are not finite", spoiled[2:], expected[2:7])
    return {"product": expected}


def embedded_blocks(rig, type):
    """Any bytes, and so scales of every size."""
    values = rig.integers(256, 300, 2 * type.form.bytes).to(torch.uint8)
    expected = split_blocks(values, type).weights()
    out, table = rig.blank(*expected.shape), rig.ops.pack(Matrix(values, WeightFormat.of_blocks(type)))
    rig.ops.embed(rig.indices(list(range(300))), table, out, rig.live(300))
    require_same_bits("the kernel", out.nan_to_num(), expected.nan_to_num())
    return {"rows": out.nan_to_num()}


def round_to_groups(rig, values):
    count = len(values)
    out = torch.empty(count, 16, dtype=torch.uint8), torch.empty(count, 1), torch.empty(count, 1, dtype=torch.uint8)
    rig.ops.backend.call("round_to_groups", values, *out)
    return out


def rounded_as_stored(rig, dtype):
    """Neither the type that holds a group nor its neighbours change how it is rounded."""
    values = rig.normal(1061, 32).to(dtype)
    pieces = zip(*(round_to_groups(rig, piece.float()) for piece in values.split(53)), strict=True)
    results = {}
    for name, ours, parts in zip(("codes", "scales", "zeros"), round_to_groups(rig, values), pieces, strict=True):
        results[name] = ours.float()
        require_same_bits(name, results[name], torch.cat(parts).float())
    return results


def rounded(rig):
    values = rig.normal(45, 32) ** 3
    values[0], values[1], values[2] = 0, values[1].abs() * 1e30, values[2] * 1e-30
    codes, scales, zeros = round_to_groups(rig, values)
    ours = (Matrix(codes, WeightFormat(torch.uint8, groups=Grouping(32))).nibbles().float() - zeros) * scales
    low, high = values.amin(1, keepdim=True).clamp(max=0), values.amax(1, keepdim=True).clamp(min=0)
    step = ((high - low) / 15).clamp(min=1e-37)
    zero = (-low / step).round()
    nearest = (((values / step).round() + zero).clamp(0, 15) - zero) * step
    errors = [((each - values) / step).square().sum(1) for each in (ours, nearest)]
    assert (errors[0] <= errors[1] * 1.001).all() and errors[0].sum() < 0.95 * errors[1].sum(), errors
    return {"rounded": ours}


def round_to_blocks(rig, values, type):
    out = torch.empty(len(values), type.form.bytes, dtype=torch.uint8)
    rig.ops.backend.call("round_to_blocks", values, out, int(type))
    return out


def rounded_to_blocks(rig, type):
    """Closer on the whole than with each peak on the lowest level, as llama.cpp's Q4_0 and Q5_0 put it."""
    values = (rig.normal(1061, 32) * 2.0 ** (rig.integers(12, 1061, 1) - 6)).bfloat16()
    values[0], values[1], values[2, 5], values[3, 9], values[4] = 0, values[1] * 1e-30, torch.nan, torch.inf, 1e30
    blocks = round_to_blocks(rig, values, type)
    pieces = torch.cat([round_to_blocks(rig, piece.float(), type) for piece in values.split(53)])
    require_same_bits("blocks that are rounded apart", pieces.float(), blocks.float())
    ours = split_blocks(blocks, type).weights()
    assert (ours[:2] == 0).all() and ours[2:5].isnan().all()
    ours, values = ours[5:], values[5:].float()
    levels = torch.tensor(type.form.table or range(-16, 16))
    step = values.gather(1, values.abs().argmax(1, keepdim=True)) / levels[0]
    nearest = levels[((values / step)[..., None] - levels).abs().argmin(2)] * step
    errors = [((each - values) / step).square().sum(1) for each in (ours, nearest)]
    assert (errors[0] <= errors[1] * 1.25).all() and errors[0].sum() < 0.92 * errors[1].sum(), errors
    return {"blocks": blocks.float()}


def cases_of(codes):
    return [
        standalone(defined, codes, torch.bfloat16, (*range(1, 14), 131), 67, 2112),
        standalone(defined, codes, torch.float16, (1, 19), 131, 333),
        standalone(defined, codes, torch.float32, (3,), 1, 1),
        standalone(defined, codes, torch.float32, (191, 601), 70, 150),  # the second goes in stripes
        *(standalone(activated, codes, activation) for activation in (Activation.SWIGLU, Activation.RELU)),
        *(standalone(by_expert, codes, rows) for rows in (1, 45)),
        *(standalone(extremes, codes, inputs) for inputs in (2, 256, 257, 700)),
    ]


INTEGER_CASES = [*(case for codes in CODES for case in cases_of(codes)), standalone(embedded), standalone(rounded)]
INTEGER_CASES += [standalone(rounded_to_blocks, type) for type in (BlockType.IQ4_NL, BlockType.Q5_0)]
INTEGER_CASES += [standalone(rounded_as_stored, dtype) for dtype in (torch.bfloat16, torch.float16)]
INTEGER_CASES += [standalone(outliers, inputs) for inputs in (100, 256, 650)]
INTEGER_CASES += [
    standalone(grouped, each, inputs)
    for each in (*NIBBLES, Storage(torch.uint8, groups=Grouping(48)))
    for inputs in (16, 416)
]
INTEGER_CASES += [standalone(in_blocks, each, (*range(1, 18), 50)) for each in BLOCKS]
INTEGER_CASES += [standalone(in_blocks, Storage(torch.uint8, blocks=Blocking(BlockType.Q6_K, True)), (7, 601))]
INTEGER_CASES += [standalone(embedded_blocks, each) for each in BlockType]
