"""The reader of Python's frames on this Python, and what a job gets where it does not work."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import PACKAGE
from stack_cases import Stacks  # noqa: F401

from moonpool._runtime import compiler, layout

CALL_TWICE = (
    "import ctypes, sys; f = ctypes.CDLL(sys.argv[1]).mp_python_stack\n"
    "for _ in range(2): print(f(None, ctypes.create_string_buffer(999), ctypes.c_size_t(9)))"
)


def depths_and_messages(folder: Path) -> tuple[str, str]:
    common = ["c++", *compiler.FLAGS, f"-I{layout.INCLUDE}"]
    compiler.compile_stacks(common, f"{folder}/stacks.o", folder / "log")
    subprocess.run([*common, "-shared", "stacks.o", "-o", "made.so"], cwd=folder, check=True)
    result = subprocess.run([sys.executable, "-c", CALL_TWICE, folder / "made.so"], capture_output=True, text=True)
    return result.stdout, result.stderr


def test_this_python_has_stacks(tmp_path: Path) -> None:
    assert depths_and_messages(tmp_path) == ("1\n1\n", "")
    assert not (tmp_path / "log").exists()


@pytest.mark.parametrize(
    "old, new, reason",
    [
        ("<stdbool.h>", "<stdbool.h>\n#undef PY_VERSION_HEX\n#define PY_VERSION_HEX 0x03100000", "3.10 to 3.15"),
        ("size_t depth = 0;", "size_t depth = *(volatile size_t *)unused;", "Segmentation fault"),
        ("line += next.line_change;", "", "where Python has"),
    ],
    ids=["a later release", "a crash", "wrong lines"],
)
def test_where_frames_cannot_be_read_there_are_no_stacks_and_one_message(
    old: str, new: str, reason: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    sources = Path(shutil.copytree(PACKAGE / "moonpool/_shim", tmp_path / "sources"))
    (sources / "stacks.c").write_text((sources / "stacks.c").read_text().replace(old, new))
    monkeypatch.setattr(compiler, "SOURCES", sources)
    depths, messages = depths_and_messages(tmp_path)
    assert depths == "0\n0\n" and messages.count("its history has no stacks") == 1
    assert reason in (tmp_path / "log").read_text()
