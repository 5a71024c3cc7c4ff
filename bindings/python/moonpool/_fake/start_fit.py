"""What `fit` starts each Python with. The rules of _runtime/imports.py hold here too."""

import os

from moonpool._runtime.imports import after

_STACK_SIGNAL = 61  # lua/moonpool/fit/standstill.lua sends it.


def _show_stacks_on_request() -> None:
    """For a job that hangs. It needs no GIL."""
    try:
        import faulthandler

        path = os.path.join(os.environ["MOONPOOL_FIT_FOLDER"], "stacks")
        faulthandler.register(_STACK_SIGNAL, os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600))
    except (ImportError, OSError):
        pass


def _after_torch(_: object) -> None:
    from moonpool._fake.fit import probe

    probe.install()


def _after_vllm(_: object) -> None:
    from moonpool._fake.fit import children

    children.install()


_show_stacks_on_request()
after("torch", _after_torch)
after("vllm", _after_vllm)
