"""Module loading and thread use, each tested in a subprocess."""

import shutil
import sys
from pathlib import Path

import pytest
from helpers.subprocesses import SMOKE_TEST_CODE, run_python

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_import_needs_no_optional_package_and_preserves_subnormals():
    optional_packages = ["matplotlib", "pandas", "scipy", "sklearn", "triton"]
    block_imports = f"import sys; sys.modules.update(dict.fromkeys({optional_packages}))"
    assert run_python(block_imports + SMOKE_TEST_CODE + "print(float('1e-310') * 1.0)") == "1e-310"


def test_triton_error_on_cpu_names_the_interpreter():
    pytest.importorskip("triton")
    code = "try: cmtp2_ext.chain_penalty(log_cdf, None, backend='triton')\n"
    assert "TRITON_INTERPRET=1" in run_python(
        SMOKE_TEST_CODE + code + "except ValueError as error: print(error)"
    )


@linux_only
def test_only_the_selected_instruction_set_is_loaded_and_torch_is_not_linked():
    code = "print(*{line.split()[-1] for line in open('/proc/self/maps') if 'backends/_' in line})"
    (library,) = run_python(SMOKE_TEST_CODE + code, ATEN_CPU_CAPABILITY="default").split()
    assert Path(library).name.startswith("_baseline")
    assert b"libtorch" not in Path(library).read_bytes()


@linux_only
def test_thread_count_matches_torch_and_kernel_runs_after_fork():
    code = """
        import os, torch, cmtp2_ext
        log_cdf = -torch.rand(2000, 15)
        def count_new_threads(thread_count):
            torch.set_num_threads(thread_count)
            initial_count = len(os.listdir("/proc/self/task"))
            cmtp2_ext.chain_penalty(log_cdf, None)
            return len(os.listdir("/proc/self/task")) - initial_count
        print(count_new_threads(1), count_new_threads(3) > 0)
        print(len({line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line}))
        loader = torch.utils.data.DataLoader(
            [log_cdf], num_workers=1, multiprocessing_context="fork", timeout=60,
            collate_fn=lambda batch: cmtp2_ext.chain_penalty(batch[0], None),
        )
        print(bool(next(iter(loader)) == cmtp2_ext.chain_penalty(log_cdf, None)))
    """
    assert run_python(code).split() == ["0", "True", "1", "True"]


@pytest.mark.large
@pytest.mark.skipif(not shutil.which("valgrind"), reason="needs valgrind, which hides AVX-512")
def test_runs_on_a_cpu_without_avx512():
    code = SMOKE_TEST_CODE + "cmtp2_ext.chain_penalty(-torch.rand(300, 5), None)\n"
    code += "print(cmtp2_ext.backends.cpp.extension.variant)"
    assert run_python(code, "valgrind", "-q", "--tool=none") in ("avx2", "baseline")
