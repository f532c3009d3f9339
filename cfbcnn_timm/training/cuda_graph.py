"""CUDA graph capture, and concurrent execution of a network's streams."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

WARMUP_CALL_COUNT = 2  # eager calls, which create the optimizer state and the cuDNN plans


@cache
def get_cuda_stream(index: int) -> torch.cuda.Stream:
    """Return one of a fixed set of CUDA streams, because cuBLAS keeps a workspace for each stream that it has used."""
    return torch.cuda.Stream()


def run_concurrently(modules: list[nn.Module], inputs: list[Tensor]) -> list[Tensor]:
    """Run each module on its own CUDA stream. Autograd runs each backward pass on the same stream."""
    current_stream, outputs = torch.cuda.current_stream(), []
    cuda_streams = [get_cuda_stream(index + 1) for index in range(len(modules))]
    for module, x, cuda_stream in zip(modules, inputs, cuda_streams, strict=True):
        cuda_stream.wait_stream(current_stream)
        with torch.cuda.stream(cuda_stream):
            outputs.append(module(x))
    for cuda_stream in cuda_streams:
        current_stream.wait_stream(cuda_stream)
    return outputs


class CudaGraphRunner:
    """Runs one function of tensors of fixed shapes: eagerly at first, and then by replaying a captured graph."""

    def __init__(self) -> None:
        self.call_count = 0
        self.graph = torch.cuda.CUDAGraph()
        self.static_inputs: list[Tensor] = []

    def run_function(self, function: Callable[..., None], *inputs: Tensor) -> None:
        self.call_count += 1
        cuda_stream = get_cuda_stream(0)
        if self.call_count <= WARMUP_CALL_COUNT:
            cuda_stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(cuda_stream):
                function(*inputs)
            torch.cuda.current_stream().wait_stream(cuda_stream)
            return
        if not self.static_inputs:
            self.static_inputs = [x.clone() for x in inputs]
            # Other threads may prefetch a batch or write a checkpoint during the capture.
            with torch.cuda.graph(self.graph, stream=cuda_stream, capture_error_mode="thread_local"):
                function(*self.static_inputs)
        for static_input, x in zip(self.static_inputs, inputs, strict=True):
            static_input.copy_(x)
        self.graph.replay()
