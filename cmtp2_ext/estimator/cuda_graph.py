"""Replays a training step as a CUDA graph, which removes the launch overhead of its kernels."""

from collections.abc import Callable

import torch
from torch import Tensor

WARMUP_STEPS = 3  # Libraries create handles and workspaces on first use, which a capture forbids.


def capture_step(step: Callable[..., None], device: torch.device) -> Callable[..., None]:
    """Return a function that has the effect of ``step(*tensors)`` in every call.

    ``step`` must take tensors of fixed shapes on ``device``, update its state in place, and read
    nothing back to the host. On a device other than CUDA, the result is ``step`` itself.
    """
    return _GraphedStep(step, device) if device.type == "cuda" else step


class _GraphedStep:
    def __init__(self, step: Callable[..., None], device: torch.device) -> None:
        self.step, self.device, self.call_count = step, device, 0
        self.stream, self.graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()
        self.static_inputs: list[Tensor] = []

    def __call__(self, *inputs: Tensor) -> None:
        self.call_count += 1
        with torch.cuda.device(self.device):
            if self.call_count <= WARMUP_STEPS:
                self.stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self.stream):
                    self.step(*inputs)
                torch.cuda.current_stream().wait_stream(self.stream)
                return
            if self.call_count == WARMUP_STEPS + 1:
                self.static_inputs = [torch.empty_like(tensor) for tensor in inputs]
                with torch.cuda.graph(
                    self.graph, stream=self.stream, capture_error_mode="thread_local"
                ):
                    self.step(*self.static_inputs)
            for static_input, tensor in zip(self.static_inputs, inputs, strict=True):
                static_input.copy_(tensor)
            self.graph.replay()
