"""What compiling the allocator needs, as far as that can be told without PyTorch."""

import os
import shlex
import shutil

from moonpool._runtime.errors import Error

SUPPORTED = "2.10, 2.11 and 2.16"
ADVICE = "Install g++ 10 or newer, or set CXX."


def compiler() -> list[str]:
    named = os.environ.get("CXX")
    for command in [shlex.split(named)] if named else [["c++"], ["g++"], ["clang++"]]:
        if command and shutil.which(command[0]):
            return command
    missing = f"CXX names {named}, which was not found" if named else "none was found"
    raise Error(f"its first use with a PyTorch needs a C++ compiler, and {missing}. {ADVICE}")
