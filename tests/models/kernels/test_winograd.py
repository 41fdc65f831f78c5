import copy
import pickle

import pytest
import torch
from torch.nn import functional as F

from anchordet.models.kernels import onednn, winograd
from anchordet.models.kernels.winograd import WinogradConv2d
from anchordet.models.kernels.winograd_transforms import TILE_SIDES, build_transforms
from anchordet.system.devices import Hardware

SHAPES = [(3, 64, 19, 22), (2, 64, 70, 90), (40, 80, 5, 7), (1, 64, 1, 800)]
ERRORS = {torch.float32: 2e-5, torch.bfloat16: 0.025}  # relative to the result's norm


@pytest.fixture(params=[(dtype, side) for dtype, sides in TILE_SIDES.items() for side in sides], ids=str)
def dtype(request, monkeypatch):
    """Forces one size of tile, on any processor."""
    dtype, side = request.param
    monkeypatch.setattr(winograd, "TILE_SIDES", {dtype: [side]})
    monkeypatch.setattr(winograd, "_MIN_CHANNELS", {dtype: 64})
    monkeypatch.setattr(winograd, "_CHUNK_BYTES", 1 << 18)  # parts then end inside images, and differ in size
    return dtype


@pytest.fixture(params=[False, True], ids=["plain", "packed"])
def packing(request, monkeypatch):
    if request.param and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("needs oneDNN on x86")
    monkeypatch.setattr(onednn, "IS_FASTER", request.param)
    return request.param


def run_both_convolutions(layer, x, dtype):
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        ours = layer(x)
    assert ours.dtype == dtype
    return ours.float(), F.conv2d(x, layer.weight, layer.bias, padding=layer.padding, dilation=layer.dilation)


def compute_error(actual, expected):
    return (actual - expected).norm() / expected.norm()


@pytest.mark.parametrize("dilation", [1, 6])
@pytest.mark.parametrize("shape", SHAPES)
def test_results_and_gradients_equal_direct_convolution(shape, dilation, dtype, monkeypatch):
    monkeypatch.delattr(torch.nn.Conv2d, "forward")
    layer, x = WinogradConv2d(shape[1], 72, dilation), torch.randn(shape, requires_grad=True)
    outputs = run_both_convolutions(layer, x, dtype)
    grad = torch.randn_like(outputs[1])
    results = [(y, *torch.autograd.grad(y, (x, layer.weight, layer.bias), grad)) for y in outputs]
    for ours, direct in zip(*results, strict=True):
        assert compute_error(ours, direct) < ERRORS[dtype]
        if dtype == torch.float32:  # a norm would hide one bad pixel
            assert (ours - direct).abs().max() < 1e-4 * direct.abs().max()


def test_a_frozen_layer_equals_direct_convolution_as_its_input_changes_shape(dtype, packing):
    if packing and dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("needs bfloat16 in oneDNN")
    layer = WinogradConv2d(65, 75).requires_grad_(False)
    for images, _, height, width in SHAPES:
        assert (
            compute_error(*run_both_convolutions(layer, torch.randn(images, 65, height, width), dtype)) < ERRORS[dtype]
        )
    assert layer._frozen_kernel.points.is_mkldnn == packing


def test_a_frozen_layer_notices_new_weights_can_be_copied_and_passes_gradients_on(packing):
    layer, other, x = WinogradConv2d(64, 64).requires_grad_(False), WinogradConv2d(64, 64), torch.randn(1, 64, 16, 16)
    with torch.inference_mode():
        layer(x)
    layer.load_state_dict(other.state_dict())
    torch.testing.assert_close(layer(x), other(x), atol=1e-4, rtol=1e-4)
    other.weight.data = layer.weight.data.copy_(other.weight.flip(2)).clone()  # such an edit leaves no trace in torch
    torch.testing.assert_close(layer(x), other(x), atol=1e-4, rtol=1e-4)
    for duplicate in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert torch.equal(duplicate(x), layer(x))
    x.requires_grad_()
    assert compute_error(*(torch.autograd.grad(each(x).square().sum(), x)[0] for each in (layer, other))) < 1e-4


@pytest.mark.parametrize("side", TILE_SIDES[torch.bfloat16])
def test_bfloat16_holds_the_tile_transforms_exactly(side):
    half, single = (build_transforms(side, dtype) for dtype in (torch.bfloat16, torch.float32))
    assert torch.equal(half.input.float(), single.input)
    assert torch.equal(half.output.float(), single.output)


def test_one_switch_turns_every_kernel_off(monkeypatch):
    monkeypatch.setenv("ANCHORDET_CPU_KERNELS", "0")
    monkeypatch.setattr(onednn, "IS_FASTER", True)
    monkeypatch.setattr(onednn, "_reshape_to_pixels", None)
    monkeypatch.setattr(winograd, "_apply_convolution", None)
    linear, x = onednn.OneDnnLinear(16, 8), torch.randn(4, 64, 16, 16)
    with torch.no_grad():
        assert torch.equal(*run_both_convolutions(WinogradConv2d(64, 64), x, torch.float32))
        assert torch.equal(linear(x), F.linear(x, linear.weight, linear.bias))


def test_a_missing_private_operator_has_a_fallback(monkeypatch):
    monkeypatch.setattr(onednn, "IS_FASTER", True)
    monkeypatch.setattr(onednn, "can_pack_matrices", onednn.can_pack_matrices.__wrapped__)
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    layer = WinogradConv2d(64, 64).requires_grad_(False)
    assert (
        compute_error(*run_both_convolutions(layer, torch.randn(1, 64, 16, 16), torch.float32)) < ERRORS[torch.float32]
    )
    assert Hardware("cpu").precision == "32-true"
