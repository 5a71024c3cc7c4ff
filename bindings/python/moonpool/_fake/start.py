"""What `run --fake` starts each Python with. The rules of _runtime/imports.py hold here too."""

import importlib
import os
import sys

from moonpool._runtime.imports import after

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def _after_torch(_: object) -> None:
    from moonpool._fake.values import observing

    observing.install()


def _take_offline(name: str, function: str) -> None:
    def patch(module: object) -> None:
        from moonpool._fake import offline

        getattr(offline, function)(module)

    after(name, patch)


def _keep_job_on_this_machine(torch: "Any") -> None:
    if torch.distributed.is_available():
        from moonpool._fake.ranks import stores

        (stores.keep_private if "MOONPOOL_FIT_FOLDER" in os.environ else stores.refuse_other_hosts)()
        if "MOONPOOL_FIT_RANK" in os.environ:
            from moonpool._fake.ranks import played

            played.install()


def _replace_torchrun(api: object) -> None:
    from moonpool._fake.ranks import launchers

    launchers.replace_torchrun(api)


def _replace_deepspeed(runner: object) -> None:
    from moonpool._fake.ranks import launchers

    launchers.replace_deepspeed(runner)


def _run_deepspeed_as_module(_: object) -> None:
    """With -m, Python would run a second copy of its launcher."""
    name = "deepspeed.launcher.runner"
    if sys.argv[0] == "-m" and sys.orig_argv[-len(sys.argv)] == name:
        sys.exit(importlib.import_module(name).main())


def _choose_tokens(scheduler: object) -> None:
    from moonpool._fake.guesses import engines

    engines.choose_tokens(scheduler)


def _leave_ports_alone(launch: "Any") -> None:
    """Accelerate tries the master's port by connecting to it."""
    launch.is_port_in_use = lambda *_: False


if sys.version_info >= (3, 10):  # noqa: UP036
    after("torch", _after_torch)
    _take_offline("huggingface_hub.hf_api", "skip_uploads")
    _take_offline("huggingface_hub.utils._http", "refuse_changes")
    _take_offline("wandb", "disable_wandb")
    _take_offline("mlflow.tracking._tracking_service.utils", "keep_mlflow_local")
    after("vllm.v1.core.sched.scheduler", _choose_tokens)
    after("torch", _keep_job_on_this_machine)
    if "MOONPOOL_FIT_FOLDER" in os.environ:
        after("torch.distributed.launcher.api", _replace_torchrun)
        after("deepspeed.launcher.runner", _replace_deepspeed)
        after("deepspeed", _run_deepspeed_as_module)
        after("accelerate.utils.launch", _leave_ports_alone)
