"""Teaches a recurrent forecaster that demand falls with price.

A GRU reads twelve weeks of sales, and gives a negative binomial for each of the next three weeks
at a planned price. The sales are simulated. The shop charges more when it expects a rush that the
history does not show, so the data suggests that high prices sell more.

Usage: python examples/demand.py
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributions import NegativeBinomial

import cmtp2_ext

WEEKS, HORIZONS, STEPS = 12, 3, 300
THRESHOLDS = torch.tensor([0.0, 1, 2, 4, 6, 9, 13, 19, 28, 42])
PRICES = -0.6, 0.6  # the log of the price over the list price, as far as the shop might go


def make_negative_binomial(log_mean: Tensor, shape: Tensor) -> NegativeBinomial:
    return NegativeBinomial(shape, logits=log_mean - shape.log())


def simulate_sales(product_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the planned price [N, 1], past sales [N, WEEKS], and future sales [N, HORIZONS]."""
    level = (
        2
        + torch.randn(product_count, 1) / 2
        + torch.randn(product_count, WEEKS + HORIZONS).cumsum(1) / 12
    )
    rush = (torch.rand(product_count, 1) < 0.1).float()
    price = (torch.rand(product_count, 1) - 0.7) * 0.6 + 0.3 * rush
    level[:, WEEKS:] += 0.9 * rush - 1.5 * price
    sales = make_negative_binomial(level, torch.tensor(8.0)).sample()
    return price, sales[:, :WEEKS], sales[:, WEEKS:]


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = nn.GRU(1, 16, batch_first=True)
        self.decoder = nn.Sequential(nn.Linear(17, 32), nn.SiLU(), nn.Linear(32, 2 * HORIZONS))

    def distribution(self, price: Tensor, history: Tensor) -> NegativeBinomial:
        _, state = self.encoder(history.log1p()[..., None] - 2)
        log_mean, log_shape = self.decoder(torch.cat([5 * price, state[0]], 1)).chunk(2, 1)
        return make_negative_binomial(2 + log_mean, (2 + log_shape).exp())

    def forward(self, price: Tensor, history: Tensor) -> Tensor:
        """Return the log-CDFs that the penalty reads, [N, HORIZONS, K]."""
        return cmtp2_ext.log_cdf_of(self.distribution(price, history), THRESHOLDS)


def train_model(
    price: Tensor,
    history: Tensor,
    sales: Tensor,
    combine_losses: Callable[..., Tensor] | None,
    steps: int = STEPS,
) -> Forecaster:
    """Train with ``combine_losses(nll, penalty, parameters)``, or with no penalty if it is None."""
    model = Forecaster()
    penalty = cmtp2_ext.AxisTP2Loss([-1], order="stochastic", span={0: PRICES}, grid_dims=1)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for batch in torch.randint(len(price), (steps, 128)):
        loss = -model.distribution(price[batch], history[batch]).log_prob(sales[batch]).mean()
        if combine_losses:
            violation = penalty(model, price[batch], history[batch])
            loss = combine_losses(loss, violation, model.parameters())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
    return model.eval()


def audit_model(model: Forecaster, price: Tensor, history: Tensor) -> cmtp2_ext.AuditReport:
    """Audit the mean. The audit takes one array, so the history is passed as free columns."""
    return cmtp2_ext.audit(
        lambda X: model.distribution(X[:, :1], X[:, 1:]).mean,
        torch.cat([price, history], 1),
        {"price": -1},
        names=["price", *(f"week {week}" for week in range(WEEKS))],
        span={"price": PRICES},
    )


def main() -> list[cmtp2_ext.AuditReport]:
    torch.manual_seed(0)
    training, (price, history, sales) = simulate_sales(4000), simulate_sales(500)
    reports = []
    # The data contradicts the direction, so the penalty's gradient must outweigh the task's.
    balance_losses = functools.partial(cmtp2_ext.balance_losses, ratio=3)
    for name, combine_losses in [("No penalty", None), ("Penalty", balance_losses)]:
        model = train_model(*training, combine_losses)
        nll = -model.distribution(price, history).log_prob(sales).mean().item()
        reports.append(audit_model(model, price, history))
        print(f"{name}: held-out NLL {nll:.3f}\n{reports[-1]}\n")
    return reports


if __name__ == "__main__":
    main()
