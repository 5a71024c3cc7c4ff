"""Runs clang-tidy on the binding's C and C++, whose headers are those of this Python and its PyTorch."""

import subprocess
import sys

from moonpool._runtime import compiler

SOURCES = "bindings/python/moonpool/_shim"
COMMON = ["-Icore/include", "-Wall", "-Wextra", "-Wno-unused-parameter", "-Wno-missing-field-initializers"]
FLAGS = {
    "stacks.c": ["-isystem", str(compiler.python_headers())],
    "no_stacks.c": [],
    "allocator.cpp": [
        *compiler.language(),
        *(flag for flag in compiler.torch_flags() if flag[:2] not in ("-l", "-L")),
    ],
}

failed = False
for name, flags in FLAGS.items():
    words = ["clang-tidy-14", "--quiet", f"{SOURCES}/{name}", "--", *COMMON, *flags]
    result = subprocess.run(words, capture_output=True, text=True)
    if result.returncode:
        failed = True
        print(result.stdout + result.stderr)
sys.exit(failed)
