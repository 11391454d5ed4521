"""Builds the C engine. It is optional: without a compiler, kprof runs on its Python engine.

With KPROF_REQUIRE_C_ENGINE=1, as under `make wheel`, a failure to build it is an error.
"""

import os
import runpy
import sys
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

LIBRARY = "kprof._native.libkprof"
LIBRARY_SOURCES = sorted(glob("kprof/_native/lib/**/*.c", recursive=True))
MODULE_SOURCES = sorted(glob("kprof/_native/ext/*.c"))
SCAN_SOURCES = sorted(glob("kprof/_native/scan/*.c"))
VERSION = runpy.run_path("kprof/_version.py")["__version__"]
COMMON_OPTIONS = {
    "optional": os.environ.get("KPROF_REQUIRE_C_ENGINE") != "1",
    "depends": ["kprof/_version.py", *sorted(glob("kprof/_native/**/*.h", recursive=True))],
    "include_dirs": ["kprof/_native/lib"],
    "define_macros": [("KPROF_VERSION", f'"{VERSION}"')],
    "extra_compile_args": ["-std=c11", "-O2", "-fvisibility=hidden", "-pthread"],
}


class BuildEngine(build_ext):
    """Names libkprof like an ordinary shared library, and links the Python module to it."""

    def get_ext_filename(self, fullname):
        if fullname.endswith("libkprof"):
            return os.path.join(*fullname.split(".")) + ".so"
        return super().get_ext_filename(fullname)

    def build_extensions(self):
        self.parallel = None  # the module needs the finished library
        super().build_extensions()

    def build_extension(self, ext):
        ext.library_dirs.append(os.path.dirname(self.get_ext_fullpath(ext.name)))
        super().build_extension(ext)


def extensions():
    """Return the extensions to build. Only on Linux is libkprof a separate library."""
    module = "kprof._native._engine"
    scan = Extension("kprof._native._scan", SCAN_SOURCES, **COMMON_OPTIONS)
    if sys.platform != "linux":
        return [Extension(module, LIBRARY_SOURCES + MODULE_SOURCES, **COMMON_OPTIONS), scan]
    # nodelete keeps the library loaded, since thread-exit and fork handlers point into it.
    library_flags = ["-pthread", "-ldl", "-Wl,-soname,libkprof.so", "-Wl,-z,nodelete"]
    return [
        Extension(LIBRARY, LIBRARY_SOURCES, extra_link_args=library_flags, **COMMON_OPTIONS),
        Extension(
            module,
            MODULE_SOURCES,
            libraries=["kprof"],
            extra_link_args=["-Wl,-rpath,$ORIGIN"],
            **COMMON_OPTIONS,
        ),
        scan,
    ]


setup(ext_modules=extensions(), cmdclass={"build_ext": BuildEngine})
