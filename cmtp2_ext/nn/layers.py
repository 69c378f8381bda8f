"""Linear layers whose weights have fixed signs."""

import torch
from torch import Tensor, nn

from cmtp2_ext.nn.constants import ModuleWithConstants


class SignedLinear(ModuleWithConstants):
    """One linear layer for each member, ``[M, N, I]`` to ``[M, N, O]``, that keeps directions.

    A unit's *sign* is 1 if it rises along the directions, -1 if it falls, and 0 if it
    ignores the constrained features. A weight between signed units has the product of their signs.
    No weight leads from a signed unit to a free one, and those from free units are free.
    """

    signed: Tensor
    free: Tensor

    def __init__(
        self,
        member_count: int,
        input_signs: Tensor,
        output_signs: Tensor,
        generator: torch.Generator | None,
    ) -> None:
        super().__init__()
        self.register_constant("signed", input_signs[:, None] * output_signs)
        free = (input_signs == 0)[:, None].expand_as(self.signed)
        self.register_constant("free", free.to(input_signs.dtype).contiguous())
        weight = torch.empty(member_count, len(input_signs), len(output_signs), device="cpu")
        bias = torch.empty(member_count, 1, len(output_signs), device="cpu")
        weight.uniform_(-1, 1, generator=generator).mul_(max(len(input_signs), 1) ** -0.5)
        self.weight = nn.Parameter(torch.where(self.signed == 0, weight * free, weight.abs()))
        self.bias = nn.Parameter(bias.uniform_(-0.3, 0.3, generator=generator))

    def forward(self, x: Tensor, emphasis: Tensor | None = None) -> Tensor:
        """Apply the layer. ``emphasis``, ``[M, I, 1]`` and nonnegative, scales each input."""
        weight = self.weight * torch.addcmul(self.free, self.signed, self.weight.detach().sign())
        return torch.baddbmm(self.bias, x, weight if emphasis is None else weight * emphasis)
