from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from cfbcnn_timm.models import fused_head
from cfbcnn_timm.models.descriptor import BilinearDescriptor
from cfbcnn_timm.models.fused_head import compute_head_logits
from cfbcnn_timm.models.head import Head
from cfbcnn_timm.models.readout import FeatureLayout


def create_modules(m, n, dtype=torch.float64, drop_rate=0.0):
    return BilinearDescriptor("full", FeatureLayout([m, n]), 4, 0), Head(
        m * n, 0, 3, drop_rate, device="cpu", dtype=dtype
    )


@given(st.integers(1, 40), st.integers(1, 9), st.integers(1, 3), st.booleans())
def test_fused_head_matches_unfused_values_and_gradients(m, n, batch_size, frozen_streams):
    descriptor, head = create_modules(m, n)
    x = torch.randn(batch_size, m + n, 2, 2, dtype=torch.float64, requires_grad=not frozen_streams)
    leaves, weights = [t for t in (x, *head.parameters()) if t.requires_grad], torch.randn(batch_size, 3).double()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused_head, "CPU_BLOCK_SIZE", 1)
        fused, unfused = compute_head_logits(descriptor, head, x), head(descriptor(x))
        torch.testing.assert_close(fused, unfused)
        torch.testing.assert_close(*(torch.autograd.grad(logits, leaves, weights) for logits in (fused, unfused)))


def test_fused_head_supports_second_derivatives():
    descriptor, head = create_modules(3, 2)
    x = torch.rand(2, 5, 2, 2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: compute_head_logits(descriptor, head, x), x)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is:FutureWarning")  # from torch's forward-mode decompositions
def test_fused_head_supports_function_transforms_and_forward_mode():
    descriptor, head = create_modules(3, 2)
    x = torch.rand(2, 5, 2, 2, dtype=torch.float64, requires_grad=True)
    compute_logits = partial(compute_head_logits, descriptor, head)
    assert torch.autograd.gradcheck(compute_logits, x, check_forward_ad=True)
    expected = torch.autograd.functional.jacobian(compute_logits, x)
    torch.testing.assert_close(torch.func.jacrev(compute_logits)(x), expected)


def test_fused_head_does_not_save_descriptor():
    descriptor, head = create_modules(64, 64)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: (saved.append(t), t)[1], lambda t: t):
        compute_head_logits(descriptor, head, torch.randn(2, 128, 2, 2).double().requires_grad_())
    assert sum(t.numel() for t in saved if t is not head.fc.weight) < 64 * 64


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("scale", [0, 1, 2000])
def test_fused_head_matches_fp32_in_half_precision(dtype, scale):
    descriptor, head = create_modules(32, 32, torch.float32)
    x = (scale * torch.randn(2, 64, 2, 2)).to(dtype).requires_grad_()
    with torch.autocast("cpu", dtype):
        logits = compute_head_logits(descriptor, head, x)
    logits.sum().backward()
    torch.testing.assert_close(logits.float(), head(descriptor(x.float())), atol=0.02, rtol=0)
    assert logits.dtype == dtype and x.grad.isfinite().all() and head.fc.weight.grad.isfinite().all()


def test_dropout_and_hooks_receive_descriptor():
    descriptor, head = create_modules(8, 8, drop_rate=0.5)
    x, input_shapes = torch.randn(1, 16, 2, 2).double(), []
    assert not torch.equal(compute_head_logits(descriptor, head, x), compute_head_logits(descriptor, head, x))
    head.eval().fc.register_forward_hook(lambda _, inputs, output: input_shapes.append(inputs[0].shape))
    compute_head_logits(descriptor, head, x)
    assert input_shapes == [(1, 64)]
