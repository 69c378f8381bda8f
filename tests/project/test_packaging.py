"""Installation from a directory, git, an sdist or a wheel, and with another torch."""

import os
import subprocess
import sys
import tarfile
import zipfile

import pytest
import torch
from helpers.subprocesses import ROOT, SMOKE_TEST_CODE, run_python

pytestmark = pytest.mark.large


@pytest.fixture
def clone(tmp_path):
    subprocess.run(["git", "clone", "-q", ROOT, tmp_path / "clone"], check=True)
    return tmp_path / "clone"


def install_and_check(requirement, target):
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", target, requirement]
    subprocess.run(pip, check=True)
    code = SMOKE_TEST_CODE + "print(cmtp2_ext.backends.cpp.extension.native.__file__)"
    assert run_python(code, cwd=target.parent, PYTHONPATH=str(target)).startswith(str(target))


@pytest.mark.parametrize("source", ["{}", "git+file://{}"], ids=["directory", "git"])
def test_installs_from_outside_the_checkout(clone, tmp_path, source):
    install_and_check(source.format(clone), tmp_path / "site")


@pytest.mark.skipif(sys.platform != "linux", reason="repairs a Linux wheel")
def test_wheel_excludes_openmp_and_sdist_includes_tests(clone, tmp_path):
    # The wheel is built from the sdist. With EVERYTHING empty, make installs nothing first.
    subprocess.run(["make", "wheel", f"VENV={sys.prefix}", "EVERYTHING="], cwd=clone, check=True)
    (wheel,) = (clone / "dist").glob("*manylinux*.whl")
    assert not any("gomp" in name for name in zipfile.ZipFile(wheel).namelist())
    install_and_check(wheel, site := tmp_path / "site")

    (sdist,) = (clone / "build/wheel").glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        archive.extractall(tmp_path / "sdist", filter="data")
    (source,) = (tmp_path / "sdist").iterdir()
    (source / "cmtp2_ext").rename(source / "unbuilt")
    tests = [sys.executable, "-m", "pytest", "-q", "-k", "test_reductions or test_link_targets"]
    subprocess.run(tests, cwd=source, env=os.environ | {"PYTHONPATH": str(site)}, check=True)


@pytest.mark.parametrize("python", os.environ.get("OTHER_PYTHON", "").split())
def test_build_works_with_another_torch_version(python):
    """Runs the tests that depend on torch's private functions or module internals."""
    assert (
        run_python(SMOKE_TEST_CODE + "print(torch.__version__)", python=python) != torch.__version__
    )
    files = "ops/test_torch_integration.py", "losses/test_eval_mode.py", "losses/test_wrappers.py"
    files += (
        "test_compat.py",
        "ops/test_log_cdf.py::test_compiled_op_matches_eager",
    )
    subprocess.run([python, "-m", "pytest", "-q", *files], cwd=ROOT / "tests", check=True)
