"""Gives calls on the fake driver their results, from plain PyTorch, so that what lies above them can be checked.

The library still checks every call's arguments. It compiles nothing, and no kernel is tested.
"""

from contextlib import suppress

import torch
from torch.nn.functional import gelu, silu

import dgjit
from checkpoints import READERS
from dgjit import _native, _packing
from dgjit._constants import DG
from dgjit._gate import SCORES
from dgjit._moe_layer import ACTIVATIONS, PRECISIONS
from dgjit._options import launches
from dgjit._quantize import _BLOCKS
from dgjit._weights import WeightsFormat
from dgjit.nn import _schemes
from reference import E4M3, from_fp8, swiglu, to_fp8

matrices = []
quantized = {}


def read(tensors, format, block):
    tensors = {"weight_scale_inv" if name == "scale" else name: each for name, each in tensors.items()}
    if format in ("fp8", "fbgemm_fp8") and "weight_scale" in tensors:
        format = "compressed-tensors"
    is_int4 = "qweight" in tensors or "weight_shape" in tensors or format == "w4afp8"
    return READERS[format](tensors, block[1] if is_int4 else block).exact.float()


def pack_weights(tensors, format, *, block, n_shard, k_shard, **more):
    """Each packed matrix starts with its place in `matrices`."""
    packed = dgjit.pack_weights(tensors, format, block=block, n_shard=n_shard, k_shard=k_shard, **more)
    parts = [read(each, format, block) for each in (tensors if isinstance(tensors, list) else [tensors])]
    shares = _packing.shares_of(n_shard, len(parts))
    parts = [
        part.narrow(-2, *_packing.span_of("", share, part.shape[-2])) for part, share in zip(parts, shares, strict=True)
    ]
    whole = torch.cat(parts, -2)
    whole = whole.narrow(-1, *_packing.span_of("", k_shard, whole.shape[-1]))
    for data, matrix in zip(torch.atleast_2d(packed.data), whole.reshape(-1, *whole.shape[-2:]), strict=True):
        data[:4].view(torch.int32).fill_(len(matrices))
        matrices.append(matrix)
    return packed


def matrix_of(data):
    return matrices[data[:4].view(torch.int32).item()]


def quantize(input, output, scales, code, flags, static_scale, scale_ub):
    name = next(name for name, value in _BLOCKS.items() if value == code)
    if name == "static":
        quantized[output.data_ptr()] = (input / static_scale).clamp(-448, 448).to(E4M3).float() * static_scale
    else:
        input = input.clamp(-scale_ub, scale_ub) if scale_ub else input
        block = (1, input.shape[1] if name == "token" else int(name[2:]))
        quantized[output.data_ptr()] = from_fp8(
            to_fp8(input, block, bool(flags) or scales.dtype != torch.float32), block
        )


def swiglu_quantize(input, output, scales, row_weights, layout, code, rows, alignment, limit, flags, *_):
    assert row_weights is None and layout is None and code == _BLOCKS["1x128"] and not flags & ~DG.SWIGLU_CLAMP
    for destination, part in zip((output, scales), to_fp8(swiglu(input, limit if flags else None)), strict=True):
        destination.copy_(part)


def in_blocks(values, scales):
    """Blocks must divide the matrix."""
    if scales.dtype == torch.int32:
        scales = (scales.contiguous().view(torch.uint8) - 127.0).exp2()
    return from_fp8((values, scales), (len(values) // len(scales), values.shape[1] // scales.shape[1]))


def gemm(a, a_scale, b, b_scale, c, d, a_block, b_block, alpha, bias, activation, left, mid, right, weights, *_):
    if b_scale is not None:
        a, b = in_blocks(a, a_scale), in_blocks(b, b_scale)
    elif a_scale is not None:
        a = quantized.pop(a.data_ptr())
    d.copy_(a.float() @ (matrix_of(weights) if b is None else b.float()).T + (0 if bias is None else bias))


def activated(sums, activation, limit, alpha, flags):
    gate, up = (sums[:, ::2], sums[:, 1::2]) if flags & DG.LAYER_INTERLEAVED else sums.chunk(2, 1)
    if flags & DG.LAYER_UNGATED:
        gate, up = sums, 1
    elif limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return {
        ACTIVATIONS["silu"]: lambda: silu(gate) * up,
        ACTIVATIONS["gelu"]: lambda: gelu(gate) * up,
        ACTIVATIONS["gelu_tanh"]: lambda: gelu(gate, approximate="tanh") * up,
        ACTIVATIONS["relu2"]: lambda: gate.relu().square() * up,
        ACTIVATIONS["swiglu_oai"]: lambda: gate * (gate * (alpha or 1.702)).sigmoid() * (up + 1),
    }[activation]()


def linear(x, l1, l1_format, l2, l2_format, l1_bias, l2_bias, precision, y, y_scale, activation, limit, alpha, *rest):
    flags = rest[-1]
    assert y_scale is None and precision != PRECISIONS["default"]

    def product(x, data, word, bias):
        if precision != PRECISIONS["16_bit"]:
            format = WeightsFormat(*map(int, word.split()))
            side = format.block_k if format.codes == DG.E4M3 and format.block_k > 0 else 128
            block = (1, x.shape[1] if precision == PRECISIONS["e4m3_token"] else side)
            x = from_fp8(to_fp8(x, block, bool(flags & DG.LAYER_POWER_OF_TWO_SCALES)), block)
        return x.float() @ matrix_of(data).T + (0 if bias is None else bias)

    sums = product(x, l1, l1_format, l1_bias)
    if flags & DG.LINEAR_ACTIVATED:
        sums = activated(sums, activation, limit, alpha, flags)
    y.copy_(sums if l2 is None else product(sums, l2, l2_format, l2_bias))


def rms_norm(input, weight, residual, normalized, output, scales, static_scale, block, scale_ub, epsilon, flags):
    normalized.copy_(torch.rms_norm(input.float(), weight.shape, weight.float(), epsilon))


def moe_gate(logits, bias, weights, ids, score, shared, groups, topk_groups, factor, flags):
    assert score != SCORES["sqrtsoftplus"]
    scores = logits.float().softmax(1) if score == SCORES["softmax"] else logits.float().sigmoid()
    ranks = (scores + (0 if bias is None else bias)).unflatten(1, (groups, -1))
    worst = ranks.topk(1 if bias is None else 2).values.sum(2).argsort(descending=True)[:, topk_groups or groups :]
    ranks[torch.arange(len(ranks))[:, None], worst] = -torch.inf
    best = ranks.flatten(1).topk(ids.shape[1] - shared).indices
    total = scores.gather(1, best).sum(1, keepdim=True)
    ids.copy_(torch.cat((best, logits.shape[1] + torch.arange(shared).expand(len(best), -1)), 1))
    weights.copy_(torch.cat((scores.gather(1, best), (total / factor).expand(-1, shared)), 1))
    weights /= total if flags & DG.GATE_RENORMALIZE else 1
    weights *= factor if flags & DG.GATE_SCALE_OUTPUT else 1


def moe_router(x, router, bias, weights, ids, score, shared, groups, topk_groups, factor, softcap, logit_bias, *rest):
    *unused, logits, flags = rest
    assert not softcap and all(each is None for each in unused)
    sums = x.float() @ router.float().T + (0 if logit_bias is None else logit_bias)
    moe_gate(sums, bias, weights, ids, score, shared, groups, topk_groups, factor, flags)
    if logits is not None:
        logits.copy_(sums)


def topk_logits(logits, starts, ends, positions, flags, slots, block_table, sequences, page_size):
    for row, values in enumerate(logits):
        start, end = 0 if starts is None else int(starts[row]), len(values) if ends is None else int(ends[row])
        k = (slots if positions is None else positions).shape[1]
        best = values[start:end].argsort(descending=True, stable=True)[:k].sort().values
        best += 0 if flags & DG.TOPK_RELATIVE else start
        if positions is not None:
            positions[row].fill_(-1)[: len(best)] = best
        if slots is not None:
            pages = block_table[row * len(block_table) // len(logits) if sequences is None else sequences[row]]
            slots[row].fill_(-1)[: len(best)] = pages[best // page_size] * page_size + best % page_size


def kv_store(input, indices, cache, format, page_size, rope, tail):
    assert format == DG.KV_V32 and rope is None
    codes, scales = to_fp8(input, power_of_two=True)
    rows = torch.cat([each.contiguous().view(torch.uint8) for each in (codes, scales, tail)], 1)
    cache.view(-1, rows.shape[1])[indices[indices >= 0]] = rows[indices >= 0]


def moe_layer(x, ids, weights, y, *rest):
    routed, shared, (shared_gate, expert_map, activation, limit, alpha, _, _, flags) = rest[:7], rest[7:14], rest[14:]
    assert shared_gate is None

    def mlp(members, expert, x):
        l1, _, l2, _, l1_bias, l2_bias, _ = members
        sums = x.float() @ matrix_of(l1[expert]).T + (0 if l1_bias is None else l1_bias[expert])
        inner = activated(sums, activation, limit, alpha, flags)
        return inner @ matrix_of(l2[expert]).T + (0 if l2_bias is None else l2_bias[expert])

    if expert_map is not None:
        ids = torch.where(ids < 0, -1, expert_map[ids.long()])
    sums = torch.zeros_like(x, dtype=torch.float32) if shared[0] is None else mlp(shared, ..., x)
    for expert in range(len(routed[0])):
        tokens, slots = (ids == expert).nonzero().unbind(1)
        own = weights[tokens, slots, None]
        before, after = (own, 1) if flags & DG.LAYER_WEIGHTS_ON_INPUT else (1, own)
        sums.index_add_(0, tokens, mlp(routed, expert, x[tokens] * before) * after)
    y.copy_(sums)


def moe_load_tokens(buffer, *arguments):
    """Only the routing, as no emulated call reads the tokens."""
    *shape, _, ids, weights = arguments
    views = _native.moe_layout(tuple(shape))[1]
    for name, given in (("topk_idx", ids), ("topk_weights", weights)):
        offset, type_name, sizes, strides = views[name]
        buffer[offset:].view(getattr(torch, type_name)).as_strided(sizes, strides)[: len(given)] = given


def as_on_a_gpu(argument):
    """On the host, a checkpoint's tensors stay where its file is mapped."""
    is_mapped = isinstance(argument, torch.Tensor) and argument.untyped_storage().data_ptr() % 16
    return argument.clone() if is_mapped else argument


def emulate(monkeypatch):
    """The process must run under DG_JIT_NO_COMPILE, which ends each valid call with UnavailableError."""

    def wrap(name, compute):
        check = getattr(_native, name)

        def call(code, *arguments):
            with suppress(dgjit.UnavailableError):
                check(code, *map(as_on_a_gpu, arguments))
            if launches(code):
                with torch.no_grad():
                    compute(*arguments)

        monkeypatch.setattr(_native, name, call)

    quantizers = quantize, swiglu_quantize, rms_norm, kv_store
    for compute in (*quantizers, gemm, linear, moe_gate, moe_router, moe_layer, moe_load_tokens, topk_logits):
        wrap(compute.__name__, compute)
    wrap("pack_weights", lambda *_: None)
    wrap("mega_moe", lambda *_: None)
    wrap("pack_fp4", lambda weights, packed: packed.view(weights.dtype).copy_(weights))
    monkeypatch.setattr(_schemes, "pack_weights", pack_weights)
    matrices.clear()
