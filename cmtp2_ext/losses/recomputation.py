"""Wraps the functions that activation checkpointing will run again during backward.

torch has no public hook for that, so this module finds them in the autograd graph.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from cmtp2_ext._compat import (
    find_checkpoint_frame,
    get_active_unpack_hook,
    get_next_sequence_number,
    get_sequence_number,
    get_tree_leaves,
    iter_unpack_hooks,
)


def call_with_recomputation(
    wrapper: Callable[..., Any], function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Return ``wrapper(function, *args, **kwargs)``.

    Every checkpointed function that the call runs is also recomputed through ``wrapper``.
    """
    first_sequence_number = get_next_sequence_number()
    outer_hook = get_active_unpack_hook()
    output = wrapper(function, *args, **kwargs)

    # A checkpoint around this call recomputes more than `function`, so it is left unwrapped.
    visited_hooks = {id(None), id(outer_hook)}
    for node in _iterate_nodes(output, first_sequence_number):
        if hasattr(node, "run_function"):  # use_reentrant=True, which can nest in backward
            node.run_function = functools.partial(
                call_with_recomputation, wrapper, node.run_function
            )
        for hook in iter_unpack_hooks(node):
            if id(hook) not in visited_hooks:
                visited_hooks.add(id(hook))
                if frame := find_checkpoint_frame(hook):  # use_reentrant=False
                    frame.recompute_fn = functools.partial(wrapper, frame.recompute_fn)
    return output


def _iterate_nodes(output: Any, first_sequence_number: int) -> Iterator[Any]:
    """Yield the autograd nodes behind ``output`` that were created from that number on."""
    tensors = [output] if isinstance(output, Tensor) else get_tree_leaves(output)
    pending: list[Any] = [x.grad_fn for x in tensors if isinstance(x, Tensor)]
    visited = {None}
    while pending:
        node = pending.pop()
        if node not in visited and get_sequence_number(node) >= first_sequence_number:
            visited.add(node)
            pending += [parent for parent, _ in node.next_functions]
            yield node
