"""Python's words for C's constants come from the headers."""

import re
from pathlib import Path
from typing import get_args

import pytest

import dgjit
from dgjit import _checkpoints, _constants, _gate, _gemm, _kv_store, _moe_layer, _native, _quantize
from reference import ACTIVATIONS
from shapes import bf16


def test_every_enumerator_of_the_headers_is_exported():
    headers = "".join(path.read_text() for path in (Path(__file__).parents[3] / "include/dgjit").glob("*.h"))
    declared = {name: int(value) for name, value in re.findall(r"\b(DG_\w+) = (-?\d+)", headers)}
    assert declared == _native.CONSTANTS


@pytest.mark.parametrize(
    ("annotation", "words"),
    [
        (_checkpoints.CheckpointFormat, _checkpoints.FORMATS),
        (_gemm.Grouping, _gemm._GROUPINGS),
        (_gate.Score, _gate.SCORES),
        (_kv_store.CacheFormat, _kv_store.FORMATS),
        (_moe_layer.Activation, _moe_layer.ACTIVATIONS),
        (_moe_layer.Gating, _moe_layer.GATINGS),
        (_moe_layer.Precision, _moe_layer.PRECISIONS),
        (_quantize.Block, _quantize._BLOCKS),
        (_quantize.Rows, _quantize._ROWS),
    ],
)
def test_an_annotation_lists_the_words_that_are_taken(annotation, words):
    assert set(get_args(annotation)) == set(words)


def test_every_activation_is_taken_and_has_a_reference(gpu):
    with pytest.raises(dgjit.InvalidError) as refusal:
        dgjit.gemm(bf16(8, 8), bf16(8, 8), activation="")
    taken = set(re.findall(r"'(\w+)'", str(refusal.value)))
    assert taken == set(_constants.words_for("DG_ACTIVATION_")) == set(ACTIVATIONS)
