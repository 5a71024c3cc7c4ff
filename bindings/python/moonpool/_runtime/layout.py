"""Where the program, the library and the header are."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent

# A wheel has them inside the package. Otherwise this is ROOT/lib/moonpool/python/moonpool.
ROOT = PACKAGE / "_native" if (PACKAGE / "_native").is_dir() else PACKAGE.parent.parent.parent.parent

PROGRAM = ROOT / "bin" / "moonpool"
LIBRARY = ROOT / "lib" / "libmoonpool.so.0"
INCLUDE = ROOT / "include"
