"""Records the calls of the C++ bindings."""

import contextlib
from unittest import mock

from cmtp2_ext.backends.cpp import extension


def spy_on_bindings():
    return mock.patch.object(extension, "native", mock.Mock(wraps=extension.native))


@contextlib.contextmanager
def expect_kernels(*names):
    """Assert that the block runs each of these kernels, or none at all if none is named."""
    with spy_on_bindings() as spy:
        yield
    called_names = {name for name, _, _ in spy.method_calls}
    assert called_names >= set(names) if names else not called_names, called_names


def disable_kernels(monkeypatch):
    """Make every op run its reference, as on a device that has no kernels."""
    monkeypatch.setattr("cmtp2_ext.ops._dispatch.find_kernel", lambda *_: None)
