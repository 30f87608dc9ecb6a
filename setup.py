"""The one native file. All else about the package is in pyproject.toml."""

import sys

from setuptools import Extension, setup

shim = Extension(
    "tensorvfs.runtime.tensorflow._shim",
    ["tensorvfs/runtime/tensorflow/_shim.c"],
    extra_compile_args=["/std:c11", "/experimental:c11atomics"] if sys.platform == "win32" else [],
    py_limited_api=True,
    optional=True,  # Without a compiler the package installs, and only install() is missing.
)

setup(ext_modules=[shim], options={"bdist_wheel": {"py_limited_api": "cp311"}})
