"""The quantizers return scales in the shapes and strides that the GEMMs take."""

import pytest

import dgjit
from shapes import bf16, f32, i32


@pytest.mark.parametrize(("block", "columns"), [("token", 1), ("1x64", 6)])
def test_new_scales_are_column_major(gpu, block, columns):
    for _, scales in (
        dgjit.quantize(bf16(5, 360), block=block),
        dgjit.swiglu_quantize(bf16(5, 720), block=block),
        dgjit.rms_norm_quantize(bf16(5, 360), bf16(360), block=block),
    ):
        assert (scales.shape, scales.stride()) == ((5, columns), (1, 8))


@pytest.mark.parametrize(
    ("rows", "given", "expected"),
    [((5,), (), (1, 1)), ((5,), (1,), (1, 1)), ((2, 5), (1, 1), (2, 1, 1)), ((2, 5), (2,), (2, 1, 1))],
)
def test_a_static_scale_comes_back_unwritten(gpu, rows, given, expected):
    scale = f32(2).new_ones(given)
    _, scales = dgjit.quantize(bf16(*rows, 88), block="static", static_scale=scale)
    assert (scales.shape, scales.data_ptr(), scale._version) == (expected, scale.data_ptr(), 0)


def test_groups_of_rows_get_a_static_scale_for_each_row(gpu):
    _, scales = dgjit.swiglu_quantize(
        bf16(9, 80), rows="prefix_sums", layout=i32(3), block="static", static_scale=f32(3)
    )
    assert scales.shape == (9, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"block": "static"}, "static_scale"),
        ({"static_scale": f32(1)}, "static_scale is given"),
        ({"block": "static", "static_scale": f32(3)}, r"static_scale.shape\[0\] = 3"),
    ],
)
def test_a_static_scale_must_fit_the_call(gpu, arguments, message):
    with pytest.raises(dgjit.InvalidError, match=message):
        dgjit.quantize(bf16(5, 88), **arguments)
