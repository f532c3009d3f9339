"""The fused `full` head with its classifier, forward and backward, in fp32."""

from itertools import accumulate

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import ProfilerActivity, profile

from cfbcnn_timm.models.descriptor import DESCRIPTOR_NORM, BilinearDescriptor
from cfbcnn_timm.models.fused_head import compute_head_logits
from cfbcnn_timm.models.head import Head
from cfbcnn_timm.models.readout import FeatureLayout
from cfbcnn_timm.runtime.devices import get_default_device


def compute_reference_logits(x, fc):
    a, b = x.flatten(2).chunk(2, dim=1)
    y = torch.bmm(a, b.mT).flatten(1) / a.shape[2]
    return F.linear(F.normalize(torch.sign(y) * torch.sqrt(y.abs() + 1e-8)), fc.weight) * DESCRIPTOR_NORM + fc.bias


def compute_unnormalized_logits(x, fc):
    a, b = x.flatten(2).chunk(2, dim=1)
    return fc(torch.bmm(a, b.mT).flatten(1))


def measure_peak_bytes(function):
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
        initial_bytes = torch.cuda.memory_allocated()
        function()
        return torch.cuda.max_memory_allocated() - initial_bytes
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(accumulate(event.nbytes() for event in events))


@pytest.mark.parametrize(
    ("channel_count", "grid_size", "batch_size", "class_count"),
    [
        (256, 7, 32, 81),
        (512, 5, 8, 81),
        (512, 9, 32, 81),
        (512, 9, 64, 128),
        (1024, 7, 16, 10),
        (2048, 5, 32, 81),
        (512, 28, 16, 200),
        (512, 7, 32, 1000),
    ],
)
def test_fused_head_speed_and_memory(
    compare_timings, report_metrics, channel_count, grid_size, batch_size, class_count
):
    device = get_default_device()
    descriptor = BilinearDescriptor("full", FeatureLayout([channel_count] * 2), grid_size * grid_size, 0)
    head = Head(descriptor.size, 0, class_count, 0.0, device=device)
    x = torch.randn(batch_size, 2 * channel_count, grid_size, grid_size, device=device).relu().requires_grad_()
    labels = torch.randint(class_count, (batch_size,), device=device)

    def create_step(compute_logits):
        return lambda: torch.autograd.grad(F.cross_entropy(compute_logits(x, head.fc), labels), [x, head.fc.weight])

    with torch.no_grad():
        expected = compute_reference_logits(x, head.fc)
        torch.testing.assert_close(compute_head_logits(descriptor, head, x), expected, atol=5e-3, rtol=0)
    torch.compiler.reset()
    fused_step = create_step(lambda x, _: compute_head_logits(descriptor, head, x))
    reference_step = create_step(compute_reference_logits)
    compiled_step = create_step(torch.compile(compute_reference_logits))
    products_step = create_step(compute_unnormalized_logits)
    compare_timings(fused_step, textbook=reference_step, compiled=compiled_step, products=products_step, rounds=3)
    gradient_bytes = 4 * head.fc.weight.numel()  # both steps allocate it, and it is not an activation
    fused_bytes, reference_bytes = measure_peak_bytes(fused_step), measure_peak_bytes(reference_step)
    report_metrics(memory_fraction=(fused_bytes - gradient_bytes) / (reference_bytes - gradient_bytes))
