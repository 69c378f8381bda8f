"""The code in the docs, the docstrings and the examples runs."""

import doctest
import importlib
import pkgutil
import re
import runpy
import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from helpers.subprocesses import ROOT

import cmtp2_ext

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def run_script(*arguments):
    options = {"stdout": subprocess.PIPE, "text": True, "check": True, "timeout": 300}
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, **options).stdout


def extract_code(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_code(page)], ids=lambda page: page.stem
)
def test_page_code_runs(page, tmp_path, monkeypatch, capsys):
    code = extract_code(page)
    if "import onnxruntime" in code:
        pytest.importorskip("onnxruntime", reason="onnxruntime has no build for this Python")
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    exec(code, {})
    plt.close("all")
    output = capsys.readouterr().out
    assert output and not re.search(r"\bnan\b", output)


def test_link_targets_exist():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_docstring_examples_pass():
    doctest_globals = {"torch": torch, "np": np}
    modules = pkgutil.walk_packages(cmtp2_ext.__path__, "cmtp2_ext.")
    names = [module.name for module in modules if ".backends." not in module.name]
    results = [
        doctest.testmod(importlib.import_module(name), extraglobs=doctest_globals) for name in names
    ]
    assert sum(result.attempted for result in results) > 50
    assert not any(result.failed for result in results)


def test_demo_reduces_violations_and_saves_figure(tmp_path):
    plt.switch_backend("agg")
    reports = runpy.run_path(ROOT / "examples/demo.py")["main"](tmp_path / "demo.png")
    unpenalised, penalised, monotone = reports.values()
    assert penalised.rows_affected < unpenalised.rows_affected / 5 and monotone.clean
    assert (tmp_path / "demo.png").exists()


def test_torchrun_example_reduces_penalty(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    launch_arguments = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launch_arguments += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    first, *_, last = map(
        float,
        re.findall(r"penalty (\S+)", run_script(*launch_arguments, "examples/distributed.py")),
    )
    assert last < first / 10
