"""Calls an autograd Function as one node of a Dynamo graph.

Dynamo's own tracing of a Function loses its gradient under ``torch.func``. AOTAutograd runs it as
eager mode does. This is a separate module because the decorator imports Dynamo, which is slow.
"""

import hashlib
from pathlib import Path
from typing import Any

import torch

from cmtp2_ext._compat import mark_cacheable
from cmtp2_ext.ops._operators import GRAPH_FUNCTIONS


@torch.compiler.allow_in_graph
def call_opaque(name: str, *args: Any) -> Any:
    return GRAPH_FUNCTIONS[name](*args)


def _hash_package_source() -> str:
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


mark_cacheable(call_opaque, _hash_package_source())
