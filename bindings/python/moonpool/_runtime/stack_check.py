"""stack_check.py LIBRARY: fails, or crashes, unless that build of stacks.c sees the frames that this Python does."""

import ctypes
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType

Stack = list[tuple[str, str, int]]
ROOM = 128


class Frame(ctypes.Structure):
    _fields_ = [("filename", ctypes.c_char_p), ("name", ctypes.c_char_p), ("line", ctypes.c_int64)]


def reader(library: str) -> Callable[[], tuple[Stack, Stack]]:
    """The function gives its caller's stack twice: as the library reads it without the GIL, and as Python does."""
    read = ctypes.CDLL(library).mp_python_stack
    read.argtypes, read.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t), ctypes.c_size_t

    def both() -> tuple[Stack, Stack]:
        frames = (Frame * ROOM)()
        ours = [(f.filename.decode(), f.name.decode(), f.line) for f in frames[1 : read(None, frames, ROOM)]]
        theirs = []
        frame: FrameType | None = sys._getframe(1)
        while frame:
            filename = frame.f_code.co_filename.encode(errors="replace").decode()
            theirs.append((filename, frame.f_code.co_name, frame.f_lineno or 0))
            frame = frame.f_back
        return ours, theirs[: ROOM - 1]

    return both


def check(library: str) -> None:
    both, seen = reader(library), []

    def generator() -> Iterator[None]:
        seen.append(both())
        yield

    class Layer:
        def __init__(self) -> None:
            sorted([0], key=lambda _: len(list(generator())))  # through C and back

    def work() -> None:
        for _ in range(50):  # Python specialises a call that is repeated, and then adds frames of its own.
            Layer()

    work()
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    for ours, theirs in seen:
        if ours != theirs:
            sys.exit(f"it read {ours} where Python has {theirs}")
    if len(seen) != 100:
        sys.exit("a thread could not read its stack")


if __name__ == "__main__":
    check(sys.argv[1])
