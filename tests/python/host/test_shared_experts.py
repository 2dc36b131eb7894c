"""The calls that Mega MoE's shared experts make. layers/test_vllm.py checks their results."""

import pytest
import torch

import deep_gemm
import dgjit
from experts import EXPERTS, HIDDEN, TOPK, WIDTH, in_deep_gemm_order, make_linears, make_shared
from shapes import bf16, f16, f32


@pytest.fixture(autouse=True)
def engines_order(gpu, monkeypatch):
    monkeypatch.setattr(deep_gemm._mega_moe, "_has_transformed", False)
    monkeypatch.setattr(deep_gemm._settings, "options", dgjit.Options())


def make_buffer(count=1, width=WIDTH):
    return deep_gemm.get_symm_buffer_for_mega_moe(None, EXPERTS, 50, TOPK, HIDDEN, width, num_shared_experts=count)


def make_call(buffer, is_mxfp8=False, change=lambda l1, l2: (l1, l2)):
    routed = in_deep_gemm_order(make_linears(False)[0])
    l1, l2 = change(*in_deep_gemm_order(make_shared(is_mxfp8, 1)[0]))
    return lambda y: deep_gemm.fp8_fp4_mega_moe(y, *routed, buffer, shared_l1_weights=l1, shared_l2_weights=l2)


@pytest.mark.parametrize("is_mxfp8", [False, True])
def test_a_compiled_graph_launches_what_eager_does(gpu, is_mxfp8):
    call, start = make_call(make_buffer(), is_mxfp8), gpu.launches()
    call(f16(5, HIDDEN))
    eager_launches = gpu.launches() - start
    torch.compiler.reset()
    torch.compile(call, fullgraph=True, backend="aot_eager")(f16(5, HIDDEN))
    assert gpu.launches() - start == 2 * eager_launches


def test_a_rank_without_tokens_still_serves_the_others(monkeypatch):
    served = []
    monkeypatch.setattr(deep_gemm._mega_moe, "mega_moe", lambda buffer, l1, l2, y, **_: served.append(len(y)))
    make_call(make_buffer())(bf16(0, HIDDEN))
    assert served == [0]


def test_compile_mode_loads_every_kernel_and_leaves_y(gpu, monkeypatch):
    monkeypatch.setattr(deep_gemm._settings, "options", dgjit.Options(prepare_rows=384))
    gpu.use_new_context()
    call, y = make_call(make_buffer()), bf16(5, HIDDEN)
    deep_gemm.set_compile_mode(1)
    call(y)
    deep_gemm.set_compile_mode(0)
    assert y._version == 0
    loads = gpu.loads()
    for tokens in (1, 37, 384):
        call(bf16(tokens, HIDDEN))
    assert gpu.loads() == loads


def misaligned(codes):
    return codes.new_empty(codes.numel() + 1)[1:].view(codes.shape)


BAD_WEIGHTS = {
    r"shared_l1_weights is of <class 'NoneType'>": lambda l1, l2: (None, None),
    r"shared_l2_weights is of <class 'NoneType'>": lambda l1, l2: (l1, None),
    r"shared_l1_weights holds <class 'torch.Tensor'> and <class 'NoneType'>": lambda l1, l2: ((l1[0], None), l2),
    r"shared_l2_weights is torch.bfloat16 with": lambda l1, l2: (l1, (l2[0].bfloat16(), l2[1])),
    r"shared_l1_weights is \[512, 384\] with scales of \[4, 3\]: must be \[768, 512\]": lambda l1, l2: (l2, l1),
    r"shared_l2_weights is .* of \[512, 3\]: must be .* \[4, 3\]": lambda l1, l2: (l1, (l2[0], f32(HIDDEN, 3))),
    r"dg_gemm: shared_l1_weights\[0\]": lambda l1, l2: ((misaligned(l1[0]), l1[1]), l2),
    r"dg_gemm: shared_l2_weights\[0\]": lambda l1, l2: (l1, (misaligned(l2[0]), l2[1])),
}


@pytest.mark.parametrize("message", BAD_WEIGHTS)
def test_bad_weights_are_refused_before_the_routed_experts_run(monkeypatch, message):
    monkeypatch.setattr(deep_gemm._mega_moe, "mega_moe", lambda *_, **__: pytest.fail("the routed experts ran"))
    with pytest.raises(dgjit.InvalidError, match=f"^{message}"):
        make_call(make_buffer(), change=BAD_WEIGHTS[message])(bf16(5, HIDDEN))


BAD_CALLS = {
    r"num_shared_experts = -1": lambda: make_buffer(-1),
    r"num_shared_experts = 1.5": lambda: make_buffer(1.5),
    r"hidden = 512, intermediate_hidden = 96": lambda: make_buffer(width=96),
    r"shared_l1_weights is given": lambda: make_call(make_buffer(0))(bf16(5, HIDDEN)),
    r"shared_l2_weights is given": lambda: make_call(make_buffer(None), change=lambda _, l2: (None, l2))(bf16(5, 512)),
    r"y.shape = \[5, 128\]": lambda: make_call(make_buffer())(bf16(5, 128)),
    r"y.shape = \[385, 512\]: must be \[tokens, 512\], with at most 384": lambda: make_call(make_buffer())(
        bf16(385, 512)
    ),
    r"shared_l1_weights is of": lambda: deep_gemm.fp8_mega_moe(bf16(5, HIDDEN), *make_linears(False)[0], make_buffer()),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_what_disagrees_with_the_buffer_launches_nothing(gpu, message):
    launches = gpu.launches()
    with pytest.raises(dgjit.InvalidError, match=f"^{message}"):
        BAD_CALLS[message]()
    assert gpu.launches() == launches
