"""Builds moonpool with its Makefile, and puts the result in the wheel with the third-party notices."""

import glob
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

CHECKOUT = Path(__file__).resolve().parents[2]
CUDA_HEADERS = ["nvidia-cuda-runtime==13.0.*", "nvidia-cuda-crt==13.0.*"]
BUILT = ["bin/moonpool", "lib/moonpool/doctor_probe", "include/moonpool.h"]
ABI = "moonpool/_runtime/abi.py"
FAKE = "lib/moonpool/fake_cuda"

# Each library that auditwheel adds to the wheel, and the folders in which systems keep its licence.
CARRIED = {"libluajit": ["libluajit*", "luajit*"], "liblua5.1-cjson": ["lua*-cjson"]}
LICENCES = ["/usr/share/doc/{}/copyright", "/usr/share/licenses/{}/*"]


def make(*arguments: str) -> str:
    if not (CHECKOUT / "core/include/moonpool.h").exists():
        raise RuntimeError("moonpool's wheel is built from a checkout of its whole repository.")
    # A make that started this build must not pass on its own options.
    environment = {name: value for name, value in os.environ.items() if name not in ("MAKEFLAGS", "MAKELEVEL")}
    try:
        return subprocess.check_output(["make", "-s", *arguments], cwd=CHECKOUT, env=environment, text=True).strip()
    except FileNotFoundError:
        raise RuntimeError("Building moonpool needs make. On Debian, install build-essential.") from None


def cuda_home() -> str:
    """The toolkit that the Makefile finds, or else NVIDIA's packages in the build's environment."""
    if toolkit := make("print-cuda-home"):
        return toolkit
    for folder in sys.path:
        if Path(folder, "nvidia/cu13/include/cuda.h").exists():
            return str(Path(folder, "nvidia/cu13"))
    raise RuntimeError(f"cuda.h was not found. Set CUDA_HOME, or install {' and '.join(CUDA_HEADERS)}.")


def licence_of(library: str) -> Path:
    patterns = [place.format(folder) for place in LICENCES for folder in CARRIED[library]]
    found = [path for pattern in patterns for path in sorted(glob.glob(pattern))]
    if not found:
        raise RuntimeError(f"The wheel carries {library}, whose licence is in none of {', '.join(patterns)}.")
    return Path(found[0])


class NativeFiles(BuildHookInterface):
    def dependencies(self) -> list[str]:
        return [] if make("print-cuda-home") else CUDA_HEADERS

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name != "wheel" or version == "editable":
            raise RuntimeError("moonpool builds only plain wheels. To work on it, use `make` and build/bin/moonpool.")
        self._scratch = tempfile.TemporaryDirectory(prefix="moonpool-wheel-")
        build = Path(os.environ.get("MOONPOOL_WHEEL_BUILD") or self._scratch.name)
        flags = f"{os.environ.get('LDFLAGS', '')} -s"
        make(f"-j{len(os.sched_getaffinity(0))}", f"BUILD={build}", f"CUDA_HOME={cuda_home()}", f"LDFLAGS={flags}")

        files = {name: build / name for name in BUILT}
        library = (build / "lib/libmoonpool.so").resolve()
        files[f"lib/{library.name}"] = library
        files |= {f"{FAKE}/{path.name}": path for path in (build / FAKE).iterdir()}
        files |= {f"licenses/{library}.txt": licence_of(library) for library in CARRIED}
        build_data["force_include"] |= {str(path): f"moonpool/_native/{name}" for name, path in files.items()}
        build_data["force_include"][str(build / "lib/moonpool/python" / ABI)] = ABI
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-linux_{platform.machine()}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
