# `make` writes abi.py with bindings/python/write_abi.lua. It has moonpool.h in ctypes' terms, under the C names.

from typing import Any

def __getattr__(name: str) -> Any: ...
