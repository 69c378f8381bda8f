"""Builds the C++ kernels with Ninja: one extension module for each instruction set.

Separate modules keep the linker from sharing an inline function compiled for AVX-512 with code
that must run without it. Nothing here imports or links torch.

scikit-build-core would replace the Ninja file, but in version 1.2 both of its editable modes
install an import hook that overrides PYTHONPATH and the working directory. `make sanitize` and the
packaging tests would then import the checkout's modules in place of the build that they test.
"""

import os
import platform
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pybind11
from ninja import ninja_syntax
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

VARIANTS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    VARIANTS["avx2"] = ["-mavx2", "-mfma"]
    VARIANTS["avx512"] = ["-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq", "-mfma"]

# Without contraction, one expression rounds the same way everywhere, which the sort relies on.
COMPILE_FLAGS = ["-std=c++20", "-O3", "-fPIC", "-fvisibility=hidden", "-ffp-contract=off"]
COMPILE_FLAGS += ["-fno-strict-aliasing", "-fno-math-errno", "-Wno-psabi", "-Icsrc"]
if sys.platform == "darwin":  # A second OpenMP runtime beside torch's crashes there.
    LINK_FLAGS = ["-bundle", "-undefined", "dynamic_lookup"]
else:
    COMPILE_FLAGS += ["-fopenmp"]
    LINK_FLAGS = ["-shared", "-fopenmp"]


class NinjaBuild(build_ext):
    """Compiles all modules in parallel. Honours CXX, CXXFLAGS and LDFLAGS."""

    def build_extensions(self) -> None:
        build_directory = Path(self.build_temp)
        build_directory.mkdir(parents=True, exist_ok=True)
        cxx = os.environ.get("CXX", "c++")
        includes = [
            f"-isystem{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))
        ]
        compile_flags = f"{shlex.join(COMPILE_FLAGS + includes)} {os.environ.get('CXXFLAGS', '')}"
        link_flags = f"{shlex.join(LINK_FLAGS)} {os.environ.get('LDFLAGS', '')}"
        ninja_file = build_directory / "build.ninja"
        with open(ninja_file, "w") as file:
            writer = ninja_syntax.Writer(file)
            writer.variable("builddir", str(build_directory))
            command = f"{cxx} -MMD -MF $out.d {compile_flags} $flags -c $in -o $out"
            writer.rule("compile", command, depfile="$out.d", deps="gcc")
            writer.rule("link", f"{cxx} $in {link_flags} -o $out")
            for extension in self.extensions:
                flags = {"flags": shlex.join(extension.extra_compile_args)}
                objects = [
                    str(build_directory / extension.name / f"{Path(source).stem}.o")
                    for source in extension.sources
                ]
                for target, source in zip(objects, extension.sources, strict=True):
                    writer.build(target, "compile", source, variables=flags)
                writer.build(self.get_ext_fullpath(extension.name), "link", objects)
        subprocess.run([sys.executable, "-m", "ninja", "-f", ninja_file], check=True)


setup(
    ext_modules=[
        Extension(
            f"cmtp2_ext.backends._{variant}",
            sources=sorted(str(path) for path in Path("csrc").rglob("*.cpp")),
            extra_compile_args=[*flags, f"-DCMTP2_MODULE=_{variant}"],
        )
        for variant, flags in VARIANTS.items()
    ],
    cmdclass={"build_ext": NinjaBuild},
)
