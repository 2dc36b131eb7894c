import pytest
import torch

import dgjit
from experts import Layer, make_tokens
from reference import assert_same
from traced import every_operator, make_inputs


@pytest.mark.parametrize(("backend", "dynamic"), [("inductor", False), ("aot_eager", True)])
def test_compiled_calls_give_the_eager_bits(backend, dynamic):
    torch.compiler.reset()
    compiled = torch.compile(every_operator, fullgraph=True, backend=backend, dynamic=dynamic)
    for tokens in (21, 37) if dynamic else (21,):
        eager_inputs = make_inputs(tokens)
        inputs = eager_inputs | {name: eager_inputs[name].clone() for name in ("total", "cache")}
        for actual, expected in zip(compiled(**inputs), every_operator(**eager_inputs), strict=True):
            assert_same(actual, expected)
        assert_same(inputs["total"], eager_inputs["total"])
        assert_same(inputs["cache"], eager_inputs["cache"])


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_mega_moe_sees_what_the_graph_wrote_to_its_buffer(backend):
    layer, (x, ids, weights) = Layer("fp8xfp8"), make_tokens(20)

    def two_layers(x):
        layer.buffer.load_tokens(x, ids, weights)
        return layer(dgjit.mega_moe(layer.buffer, layer.l1, layer.l2, x.shape[0]), ids, weights)

    torch.compiler.reset()
    assert_same(torch.compile(two_layers, fullgraph=True, backend=backend)(x), two_layers(x))
