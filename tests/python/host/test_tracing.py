import pytest
import torch

import dgjit
from experts import Layer, make_tokens
from traced import every_operator, make_inputs


def describe(tensors):
    return [(tensor.dtype, tensor.shape, tensor.stride()) for tensor in tensors]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_whole_graph_holds_every_operator_and_launches_what_eager_does(gpu, dynamic):
    graphs = []

    def keep_graph(graph, example_inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    torch.compiler.reset()
    compiled = torch.compile(every_operator, fullgraph=True, backend=keep_graph, dynamic=dynamic)
    for tokens in (21, 37) if dynamic else (21,):
        inputs, start = make_inputs(tokens), gpu.launches()
        expected = every_operator(**inputs)
        eager_launches = gpu.launches() - start
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert describe(compiled(**inputs)) == describe(expected)
        assert gpu.launches() - start == 2 * eager_launches
    assert {str(node.target) for node in graphs[-1].graph.nodes} >= {f"dgjit.{name}" for name in dgjit._native.SCHEMAS}


def test_eager_calls_pass_the_dispatcher_by(gpu):
    inputs = make_inputs(5)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        every_operator(**inputs)
    names = {event.name for event in profile.events()}
    assert "aten::new_empty" in names
    assert not [name for name in names if name.startswith("dgjit::")]


def test_a_compiled_graph_leaves_its_writes_in_the_moe_buffer(gpu):
    layer, (x, ids, weights) = Layer("fp8xfp4"), make_tokens(20)
    launches = gpu.launches()
    layer(x, ids * 0, weights)
    eager_launches = gpu.launches() - launches
    torch.compiler.reset()
    torch.compile(lambda: layer(x, ids, weights), fullgraph=True, backend="aot_eager")()
    assert gpu.launches() - launches == 2 * eager_launches
    assert torch.equal(layer.buffer.topk_idx[:20], ids)
