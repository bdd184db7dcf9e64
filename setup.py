"""Builds the native kernels with the package. Without a working compiler the install still succeeds."""

import os
import runpy
import shlex
import subprocess
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError


class BuildKernels(build_ext):  # type: ignore[misc]
    def build_extension(self, ext: Extension) -> None:
        build = runpy.run_path("kernels/native/build.py")["build"]
        try:
            build(Path(self.get_ext_fullpath(ext.name)), shlex.split(os.environ.get("CXX", "c++")))
        except (OSError, subprocess.CalledProcessError) as error:
            raise CompileError(str(error)) from error


setup(
    # Loaded with ctypes, so one build serves every version of Python and needs no headers.
    ext_modules=[Extension("midspan.kernels.native._library", sources=[], optional=True, py_limited_api=True)],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
