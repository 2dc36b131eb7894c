"""How the GEMMs read the shapes of scales, and the rest of an epilogue."""

import pytest
import torch

import deep_gemm
import dgjit
from shapes import bf16, f16, f32, fp4, fp8, i32

G, M, N, K = 3, 5, 256, 384


def dense(a_shape, b_shape, **more):
    return dgjit.gemm(fp8(M, K)[0], fp8(N, K)[0], a_scale=f32(*a_shape), b_scale=f32(*b_shape), **more)


def batched(a_shape, b_shape, **more):
    a, b = fp8(G, M, K)[0], fp8(G, N, K)[0]
    return dgjit.batched_gemm(a, b, a_scale=f32(*a_shape), b_scale=f32(*b_shape), **more)


def grouped(a_shape, b_shape, **more):
    a, b = fp8(M, K)[0], fp8(G, N, K)[0]
    return dgjit.grouped_gemm(a, b, i32(G + 1), "offsets", a_scale=f32(*a_shape), b_scale=f32(*b_shape), **more)


def two_meanings(a_columns=8, **more):
    """Eight channels, and eight blocks of K."""
    return dgjit.gemm(fp8(M, 1024)[0], fp8(8, 1024)[0], a_scale=f32(M, a_columns), b_scale=f32(1, 8), **more)


def scales_in(words):
    return {word for word in words if "_scale=" in word}


@pytest.mark.parametrize(
    ("call", "a_shape", "b_shape", "meant"),
    [
        (dense, [M], [N], "a_scale=token b_scale=channel"),
        (dense, [M, 1], [N, 1], "a_scale=token b_scale=channel"),
        (dense, [M, 1], [1, N], "a_scale=token b_scale=channel"),
        (dense, [], [1], "a_scale=tensor b_scale=tensor"),
        (dense, [1, 1], [2, 3], "a_scale=tensor"),
        (dense, [M, 3], [], "b_scale=tensor"),
        (batched, [G, M], [G, N], "a_scale=token b_scale=channel"),
        (batched, [G], [G, 1, N], "a_scale=tensor b_scale=channel"),
        (batched, [1, 1], [G, 1], "a_scale=tensor b_scale=tensor"),
        (grouped, [M], [G], "a_scale=token b_scale=tensor"),
        (grouped, [], [G, N], "a_scale=tensor b_scale=channel"),
        (grouped, [M, 3], [], "b_scale=tensor"),
    ],
)
def test_a_shape_says_what_shares_a_scale(seen, call, a_shape, b_shape, meant):
    call(a_shape, b_shape)
    assert scales_in(seen()) == set(meant.split())


@pytest.mark.parametrize(
    ("b_block", "meant"), [("channel", {"b_scale=channel"}), ("128x128", set()), ("blocks", set())]
)
def test_a_stated_block_decides_between_two_meanings(seen, b_block, meant):
    two_meanings(b_block=b_block)
    assert scales_in(seen()) == meant


def test_scales_that_fit_blocks_are_blocks_beside_an_a_in_blocks(seen):
    two_meanings()
    assert scales_in(seen()) == set()


EPILOGUE_CALLS = {
    "gemm": lambda **more: dgjit.gemm(f16(M, K), f16(N, K), **more),
    "batched": lambda **more: dgjit.batched_gemm(f16(G, M, K), f16(G, N, K), **more),
    "batch_reduce": lambda **more: dgjit.batch_reduce_gemm(f16(G, M, K), f16(G, N, K), **more),
    "grouped": lambda **more: dgjit.grouped_gemm(f16(G, M, K), f16(G, N, K), i32(G), "masked", **more),
}


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("name", EPILOGUE_CALLS)
def test_the_epilogue_reaches_the_library(seen, name, backend):
    def call(bias):
        return EPILOGUE_CALLS[name](alpha=0.0, bias=bias, activation="gelu_tanh")

    torch.compiler.reset()
    d = (torch.compile(call, fullgraph=True, backend=backend, dynamic=True) if backend else call)(f32(N))
    assert d.dtype == torch.float16
    assert seen() >= {"type=fp16", "out=fp16", "alpha=0", "bias=fp32", "activation=gelu_tanh"}


def test_a_warm_up_tells_epilogues_apart(gpu):
    gpu.use_new_context()
    variants = [{}, {"alpha": 2}, {"activation": "relu"}, {"activation": "relu2"}]
    for variant in variants:
        EPILOGUE_CALLS["gemm"](**variant, options=dgjit.Options(launch=False))
    loads = gpu.loads()
    for variant in variants:
        EPILOGUE_CALLS["gemm"](**variant)
    assert gpu.loads() == loads


REFUSALS = {
    r"b_scale\.shape ends with \[1, 8\].*b_block must be 'channel' or '128x128'": lambda: two_meanings(a_columns=1),
    r"b_scale\.shape\[0\] = 3: must be 256 as in b": lambda: dense([M], [3]),
    r"a_scale\.shape ends with \[1, 5\]": lambda: dense([1, M], [N]),
    r"a_scale\.shape ends with \[1, 1\]: must be \[5, 1\]": lambda: dense([], [N], a_block="token"),
    r"b_scale\.shape ends with \[256, 1\]: must be \[1, 1\]": lambda: dense([], [N], b_block="tensor"),
    r"b_scale\.ndim = 1: must be 2": lambda: dense([], [N], b_block="1x128"),
    r"b_scale\.shape\[0\] = 256: must be 3 as in b": lambda: batched([], [N]),
    r"b_scale\.shape\[0\] = 1: must be 3 as in b": lambda: batched([], [1, N]),
    r"b_scale\.shape\[1\] = 2: must be 256 as in b": lambda: batched([], [G, 2]),
    r"a_scale\.shape\[0\] = 3: must be 5 as in a": lambda: grouped([G], [G]),
    r"a_block = 'channel': must be 'token'": lambda: dense([M], [N], a_block="channel"),
    r"b_block = '0x128'": lambda: dense([M], [N], b_block="0x128"),
    r"b_block = '1x128x'": lambda: dense([M], [N], b_block="1x128x"),
    r"b_block = \(1, 128\): must be a name": lambda: dense([M], [N], b_block=(1, 128)),
    r"b_block = \{16, 16\}": lambda: dense([M], [16, 24], b_block="16x16"),
    r"a_block = .*BF16 has no scales": lambda: dgjit.gemm(bf16(M, K), bf16(N, K), a_block="token"),
    r"activation = 'tanh': must be 'identity' or 'relu'": lambda: dense([], [], activation="tanh"),
    r"activation = 'relu\\x00'": lambda: dense([], [], activation="relu\0"),
    r"alpha = nan": lambda: dense([], [], alpha=float("nan")),
    r"bias\.shape\[0\] = 5: must be 256": lambda: dense([], [], bias=f32(M)),
    r"bias\.dtype": lambda: dense([], [], bias=i32(N)),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_refusals(gpu, message):
    launches = gpu.launches()
    with pytest.raises(dgjit.InvalidError, match=rf"^dg_\w+: {message}"):
        REFUSALS[message]()
    assert gpu.launches() == launches


DEEP_GEMM_CALLS = {
    "dense": ([], [], lambda a, b: deep_gemm.fp8_gemm_nt(a, b, bf16(M, N))),
    "recipe": ([], [], lambda a, b: deep_gemm.fp8_gemm_nt(a, b, bf16(M, N), recipe=(1, 128, 128))),
    "heads": ([], [], lambda a, b: deep_gemm.fp8_gemm_nt_skip_head_mid(a, b, bf16(M, N + 16), (64, 8, 64))),
    "contiguous": ([], [G], lambda a, b: deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, bf16(M, N), i32(M))),
    "masked": ([G], [G], lambda a, b: deep_gemm.m_grouped_fp8_gemm_nt_masked(a, b, bf16(G, M, N), i32(G), M)),
    "einsum": ([M], [M], lambda a, b: deep_gemm.fp8_einsum("bhr,hdr->bhd", a, b, bf16(M, M, N))),
}


@pytest.mark.parametrize("name", DEEP_GEMM_CALLS)
def test_deep_gemm_takes_scales_only_in_blocks(gpu, name):
    a_groups, b_groups, call = DEEP_GEMM_CALLS[name]
    a, b = fp8(*a_groups, M, K), fp8(*b_groups, N, K, rows=128)
    for shape in [[M, 1], [1, 1], [M], []]:
        with pytest.raises(dgjit.InvalidError, match="a_scale"):
            call((a[0], f32(*a_groups, *shape)), b)
    for shape in [[N, 1], [1, N], [1, 1], [N], []]:
        with pytest.raises(dgjit.InvalidError, match="b_scale"):
            call(a, (b[0], f32(*b_groups, *shape)))
    with pytest.raises(dgjit.InvalidError, match="a_scale"):
        deep_gemm.fp8_fp4_gemm_nt((fp8(M, K)[0], f32(M, 1)), fp4(N, K), bf16(M, N))


def test_deep_gemm_takes_fp16(seen):
    deep_gemm.bf16_gemm_nt(f16(M, K), f16(N, K), f16(M, N))
    assert seen() >= {"type=fp16", "out=fp16"}


def empty(dtype, *shape):
    return torch.empty(shape, dtype=dtype)


def test_16_bit_activations_take_e4m3_weights_as_they_are_and_4_bit_ones_only_packed(seen):
    dgjit.gemm(bf16(M, K), fp8(N, K)[0], b_scale=f32(2, 3))
    assert {"quant_dense", "weights=e4m3_block"} <= seen()
    with pytest.raises(dgjit.InvalidError, match="pack_weights"):
        dgjit.gemm(bf16(M, K), fp4(N, K)[0], b_scale=torch.empty(N, K // 32, dtype=torch.uint8))
