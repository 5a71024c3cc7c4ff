"""`python -m moonpool`, and the wheel's `moonpool` command."""

import importlib.util
import os
import signal
import sys

from moonpool._runtime import layout


def _with_own_python(words: list[str]) -> list[str]:
    """If this environment has PyTorch, it is the one for `doctor` to check, though it may not be on PATH."""
    is_open = words[:1] == ["doctor"] and not any(word.partition("=")[0] == "--python" for word in words)
    return (
        ["doctor", "--python", sys.executable, *words[1:]] if is_open and importlib.util.find_spec("torch") else words
    )


def main() -> None:
    # Python ignores these, and the program and its job would inherit that.
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    os.execv(layout.PROGRAM, ["moonpool", *_with_own_python(sys.argv[1:])])


if __name__ == "__main__":
    main()
