"""One chain across all ranks, under DDP.

    torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/distributed.py

The two losses need none of this: give them the DDP wrapper, as `loss(model, x)`.
"""

import torch
import torch.distributed as dist
from torch import nn

from cmtp2_ext import CumulativeSoftmaxHead, balance_losses, chain_penalty, gather_rows


def main() -> None:
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)
    head = CumulativeSoftmaxHead(torch.linspace(-3, 3, 15))
    network = nn.Sequential(nn.Linear(1, 32), nn.Tanh(), nn.Linear(32, head.in_features))
    network = nn.parallel.DistributedDataParallel(network)
    optimizer = torch.optim.Adam(network.parameters(), 0.01)

    for step in range(201):
        x = torch.randn(48 + 16 * rank, 1)  # Batches may be uneven.
        y = x[:, 0] + torch.randn(len(x))
        logits = network(x)
        penalty = chain_penalty(gather_rows(head(logits)), gather_rows(x))
        loss = balance_losses(head.nll(logits, y), penalty, network.parameters())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if rank == 0 and step % 50 == 0:
            print(f"step {step:3}  penalty {penalty.item():.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
