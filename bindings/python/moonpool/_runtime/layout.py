"""Where the program, the library and the header are."""

from pathlib import Path

from moonpool._runtime import abi

PACKAGE = Path(__file__).resolve().parents[1]

# A wheel has them inside the package. Otherwise this is ROOT/lib/moonpool/python/moonpool.
ROOT = PACKAGE / "_native" if (PACKAGE / "_native").is_dir() else PACKAGE.parent.parent.parent.parent

PROGRAM = ROOT / "bin" / "moonpool"
LIBRARY = ROOT / "lib" / abi.SONAME
INCLUDE = ROOT / "include"
