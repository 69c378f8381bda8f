"""The separate gradients of two losses, computed from inside a backward pass."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from cmtp2_ext._compat import (
    ShardedParameter,
    find_sharded_parameters,
    get_tensor_hooks,
    is_flat_parameter,
    is_graph_retained,
    queue_ddp_callbacks,
    run_nested_grad,
    will_execute_node,
)

Gradients = tuple[Any, ...]  # a tensor or None for each target


class LossGraphs:
    """The autograd graphs of a task loss and a penalty.

    Attributes:
        targets: Every tensor whose ``grad`` a backward pass through either loss would set. These
            are the graphs' leaves, or under FSDP2 their shards.
    """

    def __init__(self, task_loss: Tensor, penalty: Tensor) -> None:
        self.task_loss, self.penalty = task_loss, penalty
        leaves: dict[int, Tensor] = {}
        self.task_nodes = _find_nodes(task_loss, leaves)
        self.penalty_nodes = _find_nodes(penalty, leaves)
        self.sharded: list[ShardedParameter] = []
        self.is_distributed = dist.is_available() and dist.is_initialized()
        if self.is_distributed:
            if any(map(is_flat_parameter, leaves.values())):
                raise ValueError(
                    "balance_losses cannot separate two gradients under FullyShardedDataParallel; "
                    "use fully_shard (FSDP2), or a fixed weight"
                )
            self.sharded = find_sharded_parameters(leaves)
            leaves |= {id(parameter.unsharded): parameter.shard for parameter in self.sharded}
        self.leaf_ids, self.targets = tuple(leaves), tuple(leaves.values())

    def select_targets(self, parameter_ids: set[int]) -> list[bool]:
        """Return, for each target, whether it or its unsharded form has one of these ids."""
        pairs = zip(self.targets, self.leaf_ids, strict=True)
        return [id(target) in parameter_ids or key in parameter_ids for target, key in pairs]

    def compute_gradients(self, grad_output: Tensor) -> tuple[Gradients, Gradients]:
        """Return the task's and the penalty's gradient for each target, or None where it is unused.

        A graph is freed unless a later pass needs it, since a compiled graph may refuse to stay.
        """
        if self.is_distributed:
            queue_ddp_callbacks(self.task_nodes | self.penalty_nodes)
        if self.sharded and not all(p.is_reduced_in_backward() for p in self.sharded):
            raise RuntimeError(
                "under FSDP2, balance_losses needs each backward pass to reduce its gradients. "
                "Accumulate them without set_requires_gradient_sync(False) or "
                "set_is_last_backward(False), and call balance_losses after the last forward pass"
            )
        is_retained = is_graph_retained()
        retain_task = is_retained or any(map(will_execute_node, self.task_nodes))
        retain_penalty = (
            is_retained
            or not self.task_nodes.isdisjoint(self.penalty_nodes)
            or any(map(will_execute_node, self.penalty_nodes))
        )
        # The targets' hooks must run only once, when the weighted sum reaches them.
        suspended = [(hooks, hooks.copy()) for hooks in get_tensor_hooks(self.targets)]
        try:
            for hooks, _ in suspended:
                hooks.clear()
            penalty_grads = self._differentiate(self.penalty, grad_output, retain_penalty)
            return self._differentiate(self.task_loss, grad_output, retain_task), penalty_grads
        finally:
            for hooks, original in suspended:
                hooks.update(original)

    def _differentiate(self, loss: Tensor, grad_output: Tensor, retain_graph: bool) -> Gradients:
        no_grads = (None,) * len(self.targets)
        if not loss.requires_grad:
            return no_grads
        if not self.sharded:  # Nothing is accumulated, so DDP reduces only the weighted sum.
            return run_nested_grad(loss, self.targets, grad_output, retain_graph)
        accumulated = self._replace_grads(no_grads)  # FSDP2 writes a gradient only to shard.grad.
        try:
            loss.backward(grad_output, retain_graph)
        finally:
            grads = self._replace_grads(accumulated)
        return grads

    def _replace_grads(self, grads: Gradients) -> Gradients:
        previous = tuple(target.grad for target in self.targets)
        for target, grad in zip(self.targets, grads, strict=True):
            target.grad = grad
        return previous


def _find_nodes(loss: Tensor, leaves: dict[int, Tensor]) -> set[Any]:
    """Return the interior nodes of the loss's graph, and add its leaves to ``leaves``, by id."""
    nodes, pending = set(), [loss.grad_fn]
    if loss.is_leaf and loss.requires_grad:
        leaves[id(loss)] = loss
    node: Any
    for node in pending:
        if node is None or node in nodes:
            continue
        if edges := node.next_functions:
            nodes.add(node)
            for parent, _ in edges:
                pending.append(parent)
        elif (leaf := getattr(node, "variable", None)) is not None:
            leaves[id(leaf)] = leaf
    return nodes
