"""This process's session. Importing this does not import torch."""

import os
import re
import threading
from typing import TYPE_CHECKING

from moonpool._runtime.errors import Error
from moonpool._runtime.imports import run_startup

if TYPE_CHECKING:
    from moonpool._runtime.session import Session

_session: "Session | None" = None
_installing = threading.RLock()


def install(policy: str | os.PathLike[str] | None = None) -> "Session":
    global _session
    import torch  # noqa: F401  (Under `moonpool run`, this import installs.)

    from moonpool._runtime.session import Session

    with _installing:
        if not _session:
            _session = Session()
            _session.integrations.watch()
            run_startup()
        if policy is not None:
            policy = _with_whole_path(os.fsdecode(policy))
            if _session.running:
                _session.core.call("load_policy", os.fsencode(policy))
            os.environ["MOONPOOL_POLICY"] = policy
        return _session


def _with_whole_path(policy: str) -> str:
    """The job may change its folder before CUDA starts. A folder whose name looks like options cannot be put in."""
    is_relative_file = not os.path.isabs(policy) and re.search("[./]", policy.partition(":")[0])
    if not is_relative_file or re.search(r":\s*\w+\s*=", os.getcwd()):
        return policy
    return os.path.join(os.getcwd(), policy.removeprefix("./"))


def started() -> "Session":
    import torch

    if not _session:
        raise Error("moonpool is not installed in this process. Use `moonpool run`, or call moonpool.install() first.")
    torch.cuda.init()
    return _session


def installed() -> "Session | None":
    if not _session and "MOONPOOL_LAUNCH" in os.environ:
        install()  # The job has not imported torch yet.
    return _session
