"""What `run --fake` starts each Python with. The rules of _runtime/imports.py hold here too."""

import sys

from moonpool._runtime.imports import after


def _after_torch(_: object) -> None:
    from moonpool._fake import values

    values.install()


def _take_offline(name: str, function: str) -> None:
    def patch(module: object) -> None:
        from moonpool._fake import offline

        getattr(offline, function)(module)

    after(name, patch)


if sys.version_info >= (3, 10):  # noqa: UP036
    after("torch", _after_torch)
    _take_offline("huggingface_hub.hf_api", "skip_uploads")
    _take_offline("huggingface_hub.utils._http", "refuse_changes")
    _take_offline("wandb", "disable_wandb")
    _take_offline("mlflow.tracking._tracking_service.utils", "keep_mlflow_local")
