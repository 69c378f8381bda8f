"""Runs Python code in a subprocess."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
SMOKE_TEST_CODE = """
import torch, cmtp2_ext
log_cdf = torch.tensor([[-2.0, 0.0], [-1.0, 0.0]])
assert cmtp2_ext.chain_penalty(log_cdf, None) == 0.25
"""


def run_python(code, *command_prefix, python=sys.executable, cwd=ROOT, **env_overrides):
    env = {k: v for k, v in os.environ.items() if k not in ("TRITON_INTERPRET", "PYTHONPATH")}
    command = [*command_prefix, python, "-c", textwrap.dedent(code)]
    options = {"stdout": subprocess.PIPE, "text": True, "check": True, "timeout": 900}
    return subprocess.run(command, env=env | env_overrides, cwd=cwd, **options).stdout.strip()
