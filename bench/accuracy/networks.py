"""The study's networks. Each maps ``[B, feature_count]`` to ``[B, output_count]``."""

import torch
from torch import Tensor, nn

MLP_WIDTH, TOKEN_WIDTH, DROPOUT = 64, 16, 0.1


def build_mlp(feature_count: int, output_count: int) -> nn.Module:
    first, second = nn.Linear(feature_count, MLP_WIDTH), nn.Linear(MLP_WIDTH, MLP_WIDTH)
    return nn.Sequential(first, nn.SiLU(), second, nn.SiLU(), nn.Linear(MLP_WIDTH, output_count))


class Transformer(nn.Module):
    """One encoder layer with dropout, on one token for each feature, and the tokens' mean."""

    def __init__(self, feature_count: int, output_count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(feature_count, TOKEN_WIDTH) / 2)
        self.bias = nn.Parameter(torch.randn(feature_count, TOKEN_WIDTH) / 2)
        self.encoder = nn.TransformerEncoderLayer(
            TOKEN_WIDTH, 2, 2 * TOKEN_WIDTH, DROPOUT, "gelu", batch_first=True, norm_first=True
        )
        self.output = nn.Linear(TOKEN_WIDTH, output_count)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.encoder(x[..., None] * self.weight + self.bias).mean(1))


ARCHITECTURES = {"mlp": build_mlp, "transformer": Transformer}
