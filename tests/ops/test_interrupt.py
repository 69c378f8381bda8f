"""SIGINT interrupts a long call, on any number of threads."""

import signal
import sys
import threading
import time

import pytest
import torch

from cmtp2_ext import chain_penalty, lattice_penalty

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")


# Each of these would take ten seconds or much more.
def run_long_chain():
    return chain_penalty((-torch.rand(8192, 2048)).requires_grad_(), None)


def run_unbalanced_chains():
    log_cdf = -torch.rand(2, 4096, 2048)  # The calling thread finishes the first chain early.
    log_cdf[0] = torch.nan
    return chain_penalty(log_cdf.requires_grad_(), None)


def run_multi_axis_chain():
    return chain_penalty(-torch.rand(2000, 32, 32), None, grid_dims=2)


def run_lattice():
    log_cdf = -torch.rand(1000, 4096)
    pair_log_cdf = log_cdf[:1].expand(1000 * 999 // 2, -1)
    return lattice_penalty(log_cdf, pair_log_cdf, pair_log_cdf)


@pytest.fixture(autouse=True)
def default_sigint_handler():
    """A process that was started in the background ignores SIGINT."""
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, original_handler)


@pytest.mark.parametrize("thread_count", [1, 3])
@pytest.mark.parametrize(
    "call", [run_long_chain, run_unbalanced_chains, run_multi_axis_chain, run_lattice]
)
def test_sigint_interrupts_kernel(call, thread_count, monkeypatch):
    signal_times = []

    def send_sigint():
        signal_times.append(time.monotonic())
        signal.raise_signal(signal.SIGINT)

    def start_timer_and_get_thread_count():  # called just before the kernel
        threading.Timer(0.2, send_sigint).start()
        return thread_count

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch, "get_num_threads", start_timer_and_get_thread_count)
        call()
    assert time.monotonic() - signal_times[0] < 3  # The documented 1 s, plus margin for load.
    assert chain_penalty(torch.tensor([[-2.0, 0.0], [-1.0, 0.0]]), None) == 0.25
