"""What a call leaves in the outputs that it makes, and in the versions of those that it overwrites."""

import weakref

import pytest
import torch

import dgjit
from checkpoints import plain
from dgjit._kernel_writes import read_only_pointers
from dgjit._outputs import as_input, new_outputs
from experts import HIDDEN, Layer, make_tokens
from shapes import bf16, cache, f32, fp4, fp8, i32


@pytest.fixture
def poisoned_allocations():
    torch.use_deterministic_algorithms(True)  # New tensors then hold NaN.
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(("grouping", "a", "entries"), [("masked", (2, 8), 2), ("offsets", (8,), 3), ("ids", (8,), 8)])
def test_a_new_output_is_zeroed_where_no_kernel_will(gpu, poisoned_allocations, grouping, a, entries):
    operands = bf16(*a, 64), bf16(2, 64, 64), i32(entries)
    assert dgjit.grouped_gemm(*operands, grouping, keep_padding=grouping == "ids").eq(0).all()


def test_rows_outside_the_groups_of_new_quantized_outputs_are_zero(gpu, poisoned_allocations):
    outputs = dgjit.swiglu_quantize(bf16(2, 8, 256), rows="masked", layout=i32(2))
    assert all(output.float().eq(0).all() for output in outputs)


def test_paged_logits_are_cleaned_by_default(gpu, capfd):
    dgjit.paged_mqa_logits(fp8(3, 1, 64, 128)[0], cache(9, 64, 1, 132), f32(3, 64), i32(3), i32(3, 4), 211)
    assert "clean=1" in capfd.readouterr().err


def new_tensor(like, shape, dtype, strides=None):
    return new_outputs(lambda _: ((shape, dtype, strides),), like)[0]


@pytest.mark.parametrize("shape", [(), (5,), (3, 0), (2, 0, 3), (2, 3, 4), torch.Size([7, 2])])
def test_new_outputs_lie_as_pytorchs_do_and_come_from_its_allocator(gpu, shape):
    asked = []
    gpu.attach(empty_strided=lambda *arguments: asked.append(arguments) or arguments)
    assert new_tensor(bf16(1), shape, torch.int32) == (tuple(shape), torch.empty(shape).stride(), torch.int32)
    assert [type(extents) for extents, *_ in asked] == [tuple]


def test_unusual_outputs_are_left_to_new_empty(gpu):
    gpu.attach(empty_strided=lambda *_: pytest.fail("the allocator checks nothing"))
    assert new_tensor(bf16(1).to("meta"), (2, 3), torch.int32, (1, 4)).is_meta
    assert new_tensor(torch.nn.Parameter(f32(1)), (2, 3), torch.int32, (1, 4)).stride() == (1, 4)
    assert new_tensor(bf16(1), (torch.tensor(2), 3), torch.int32).shape == (2, 3)
    with pytest.raises(RuntimeError, match="negative dimension"):
        new_tensor(bf16(1), (2, -1), torch.int32)
    with pytest.raises(TypeError, match="dtype"):
        new_tensor(bf16(1), (2,), "int32")


@pytest.mark.parametrize("missing", ["empty_strided", "exchange"])
def test_outputs_are_made_without_pytorchs_shortcuts(gpu, missing):
    gpu.attach(**{missing: None})
    values, scales = dgjit.quantize(bf16(3, 256))
    assert (values.shape, values.dtype, scales.shape, scales.stride()) == (
        (3, 256),
        torch.float8_e4m3fn,
        (3, 2),
        (1, 4),
    )


def test_a_rule_runs_once_for_the_same_arguments_and_again_for_any_others(gpu):
    runs = []

    def rule(x, *rest):
        runs.append(rest)
        return *as_input(x), None

    inputs = [(x,) for x in (bf16(2, 3), bf16(3, 2), bf16(6), bf16(2, 3, 1), f32(2, 3), i32(2, 3))]
    inputs += [(bf16(2), other) for other in (None, 0, False, 1, True, -1, "a", "b", torch.int8, torch.uint8, bf16(1))]
    made = [new_outputs(rule, *arguments) for arguments in inputs * 2]
    assert len(runs) == len(inputs)
    assert [(y.shape, y.dtype, none) for y, none in made] == [(x.shape, x.dtype, None) for x, *_ in inputs * 2]
    assert len({y.untyped_storage().data_ptr() for y, _ in made}) == len(made)


def test_a_rule_always_runs_for_an_argument_that_can_change(gpu):
    def rule(_, sizes):
        return (((sizes[0],), torch.int32, None),)

    sizes = [2]
    first = new_outputs(rule, bf16(1), sizes)
    sizes[0] = 3
    assert [len(y) for y in (*first, *new_outputs(rule, bf16(1), sizes))] == [2, 3]


def test_only_so_many_rules_are_remembered(gpu):
    def rule(x):
        return as_input(x)

    x, first = bf16(1), weakref.ref(rule)
    new_outputs(rule, x)
    del rule
    assert first() is not None
    for size in range(5000):
        assert len(new_tensor(x, (size,), torch.uint8)) == size
    assert first() is None


def test_the_last_row_of_new_logits_has_its_padding(gpu):
    logits = dgjit.paged_mqa_logits(fp8(3, 1, 64, 128)[0], cache(9, 64, 132), f32(3, 64), i32(3), i32(3, 4), 211)
    assert (logits.shape, logits.stride(), logits.untyped_storage().nbytes()) == ((3, 211), (256, 1), 3 * 1024)


# Each is the call, its inputs and its outputs.
WRITERS = {
    "gemm": (lambda a, b, d: dgjit.gemm(a, b, d, c=d), lambda: [bf16(8, 64), bf16(8, 64)], lambda: [bf16(8, 8)]),
    "batched_gemm": (dgjit.batched_gemm, lambda: [bf16(2, 8, 64), bf16(2, 8, 64)], lambda: [bf16(2, 8, 8)]),
    "batch_reduce_gemm": (dgjit.batch_reduce_gemm, lambda: [bf16(2, 8, 64), bf16(2, 8, 64)], lambda: [f32(8, 8)]),
    "grouped_gemm": (
        lambda a, b, ids, d: dgjit.grouped_gemm(a, b, ids, "ids", d),
        lambda: [bf16(8, 64), bf16(2, 64, 64), i32(8)],
        lambda: [bf16(8, 64)],
    ),
    "moe_gate": (
        lambda logits, weights, ids: dgjit.moe_gate(logits, 2, weights=weights, ids=ids),
        lambda: [f32(3, 8)],
        lambda: [f32(3, 2), i32(3, 2)],
    ),
    "moe_router": (
        lambda x, router, weights, ids, logits: dgjit.moe_router(x, router, 2, weights=weights, ids=ids, logits=logits),
        lambda: [bf16(3, 64), bf16(8, 64)],
        lambda: [f32(3, 2), i32(3, 2), f32(3, 8)],
    ),
    "moe_layer": (
        lambda x, ids, weights, l1, l2, y: dgjit.moe_layer(x, ids, weights, dgjit.Experts(l1, l2), y),
        lambda: [bf16(3, 64), i32(3, 2), f32(3, 2), plain(4, 128, 64).pack(), plain(4, 64, 64).pack()],
        lambda: [bf16(3, 64)],
    ),
    "linear": (
        lambda x, weights, y: dgjit.linear(x, weights, None, y),
        lambda: [bf16(3, 64), plain(128, 64).pack()],
        lambda: [bf16(3, 128)],
    ),
    "kv_store": (
        lambda x, slots, pages: dgjit.kv_store(x, pages, slots, format="indexer", page_size=32),
        lambda: [bf16(3, 128), i32(3)],
        lambda: [cache(2, 32, 1, 132)],
    ),
    "quantize": (lambda x, *out: dgjit.quantize(x, out=out), lambda: [bf16(3, 128)], lambda: fp8(3, 128)),
    "swiglu_quantize": (lambda x, *out: dgjit.swiglu_quantize(x, out=out), lambda: [bf16(3, 256)], lambda: fp8(3, 128)),
    "rms_norm": (
        lambda x, w, scale, r, y, q: dgjit.rms_norm_quantize(
            x, w, residual=r, normalized=y, block="static", static_scale=scale, out=(q, None)
        ),
        lambda: [bf16(3, 128), bf16(128), f32(1)],
        lambda: [bf16(3, 128), bf16(3, 128), fp8(3, 128)[0]],
    ),
    "transform_scales": (dgjit.transform_scales, lambda: [f32(3, 4)], lambda: [f32(3, 4)]),
    "pack_fp4": (
        lambda scales, weights: dgjit.pack_fp4(weights, scales, in_place=True),
        lambda: fp4(8, 128)[1:],
        lambda: fp4(8, 128)[:1],
    ),
    "mqa_logits": (
        lambda *given: dgjit.mqa_logits(*given[:-1], logits=given[-1]),
        lambda: [fp8(3, 32, 64)[0], fp8(50, 64)[0], f32(50), f32(3, 32), i32(3), i32(3)],
        lambda: [f32(3, 50)],
    ),
    "paged_mqa_logits": (
        lambda *given: dgjit.paged_mqa_logits(*given[:-1], 100, logits=given[-1]),
        lambda: [fp8(3, 1, 64, 128)[0], cache(9, 64 * 132), f32(3, 64), i32(3), i32(3, 4)],
        lambda: [f32(3, 100)],
    ),
    "topk_logits": (lambda x, out: dgjit.topk_logits(x, 4, positions=out), lambda: [f32(3, 9)], lambda: [i32(3, 4)]),
    "hc_prenorm_gemm": (dgjit.hc_prenorm_gemm, lambda: [bf16(3, 64), f32(8, 64)], lambda: [f32(3, 8), f32(3)]),
}


def run_by(backend, call):
    torch.compiler.reset()
    return torch.compile(call, fullgraph=True, backend=backend) if backend else call


def test_every_operator_is_listed():
    assert set(WRITERS) == set(dgjit._native.SCHEMAS)


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
@pytest.mark.parametrize("name", WRITERS)
def test_only_the_outputs_versions_rise(gpu, name, backend):
    call, make_inputs, make_outputs = WRITERS[name]
    inputs, outputs = make_inputs(), make_outputs()
    tensors = [given.data if isinstance(given, dgjit.PackedWeights) else given for given in inputs]
    before = [tensor._version for tensor in tensors]
    run_by(backend, call)(*inputs, *outputs)
    assert [tensor._version for tensor in tensors] == before
    assert min(tensor._version for tensor in outputs) > 0


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_autograd_refuses_a_saved_tensor_that_was_overwritten(gpu, backend):
    saved = bf16(16, 8)
    loss = (torch.ones(16, 8, requires_grad=True) * saved).sum()
    run_by(backend, lambda a, d: dgjit.gemm(a, a, d[8:]))(bf16(8, 64), saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_call_that_writes_nothing_keeps_the_version(gpu):
    a, d = bf16(8, 64), bf16(8, 8)
    dgjit.gemm(a, a, d, options=dgjit.Options(launch=False))
    with pytest.raises(dgjit.InvalidError):
        dgjit.gemm(a, bf16(8, 32), d)
    assert d._version == 0


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_inference_tensors_are_served(gpu, backend):
    a, ordinary, launches = bf16(8, 64), bf16(8, 8), gpu.launches()
    gemm = run_by(backend, lambda a, d: dgjit.gemm(a, a, d))
    with torch.inference_mode():
        inference = bf16(8, 8)
        gemm(a, inference)
        gemm(a, ordinary)
    dgjit.gemm(a, a, inference)
    assert (gpu.launches() - launches, ordinary._version > 0) == (3, True)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_the_versions_of_a_moe_buffers_views_rise(gpu, backend):
    layer, y, received = Layer("fp8xfp8"), bf16(3, HIDDEN), i32(8)
    buffer = layer.buffer
    pool = [buffer.l1_acts, buffer.l1_acts_sf, buffer.l2_acts, buffer.l2_acts_sf]
    for call, written in [
        (buffer.load_tokens, [buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights]),
        (lambda *_: dgjit.mega_moe(buffer, layer.l1, layer.l2, y, received=received), [y, received, *pool]),
    ]:
        before = {tensor: tensor._version for tensor in (buffer.buffer, *written)}
        run_by(backend, call)(*make_tokens(3))
        assert all(tensor._version > version for tensor, version in before.items())


@pytest.mark.parametrize(
    ("parameters", "expected"),
    [
        ("float *a, const float *b, float const *__restrict__ c, int n", {1, 2}),
        ("float *const a, const float **b, /* const */ float *c, // const, \n const unsigned char* d", {3}),
        ("BOTH_OUTPUTS, const float *a", set()),
        ("Pair<int, int> a, const float *b, float *c", set()),
    ],
)
def test_pointers_to_const_are_found(parameters, expected):
    source = f'// k(const int *old) {{\nextern "C" __global__ void __launch_bounds__(32) k({parameters}) {{}}'
    assert read_only_pointers(source, "k") == expected


@pytest.mark.parametrize(
    ("parameter", "body", "writes", "expected"),
    [
        ("float *x", "", None, 1),
        ("const float *x", "", None, 0),
        ("float *x", "", (), 0),
        ("const float *x", "", [0], 1),
        ("const Map x", "", None, 0),
        ("const Map x", 'const char *store = ".bulk_group";', None, 1),
        ("const Map x", "", [0], 1),
    ],
)
def test_a_custom_kernel_raises_the_version_of_what_it_may_write(gpu, parameter, body, writes, expected):
    x, is_map = f32(8, 16), "Map" in parameter
    gpu.keep_params(128 if is_map else 8)
    source = f'struct Map {{ char bytes[128]; }}; extern "C" __global__ void k({parameter}) {{ {body} }}'
    kernel = dgjit.Kernel(source, "k", writes=writes)
    for options in (dgjit.Options(launch=False), dgjit.Options()):
        kernel.launch(dgjit.TensorMap(x, (8, 16)) if is_map else x, grid=1, block=1, options=options)
    assert x._version == expected
