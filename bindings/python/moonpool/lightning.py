"""A callback for PyTorch Lightning, under either of its names."""

from __future__ import annotations

import importlib
import importlib.util
from typing import TYPE_CHECKING, Any

import moonpool
from moonpool._integrations import trainers

__all__ = ["MoonpoolCallback"]

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    # Each of the two packages accepts only its own class.
    _names = [n for n in ("lightning.pytorch", "pytorch_lightning") if importlib.util.find_spec(n.partition(".")[0])]
    Callback = type("Callback", tuple(importlib.import_module(n).Callback for n in _names or ["lightning"]), {})


def _run_name(logger: Any) -> str | None:
    """The `name` of W&B's logger is its project's, and that of MLflow's is a number."""
    if hasattr(logger, "_wandb_init"):
        name = logger._wandb_init.get("name")
    else:
        name = logger._run_name if hasattr(logger, "_run_name") else logger and logger.name
    return str(name) if name and name != "lightning_logs" else None


class MoonpoolCallback(Callback):
    """Gives moonpool the run's name, folder, progress and phase, and logs the policy's metrics with the trainer's own.

    It does nothing where moonpool is not installed.
    """

    def __init__(self) -> None:
        self._link = trainers.Link()
        self._step = 0

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        logger = trainer.logger
        folder = getattr(logger, "log_dir", None) or trainer.default_root_dir  # A tracker's own store is no place.
        trainers.name_run(*trainer.strategy.broadcast((_run_name(logger), folder)))  # The first rank's count.

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._link.open()
        self._step = trainer.global_step
        moonpool.phase("train")

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._set_progress(trainer, 0)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if trainer.global_step == self._step:  # It is accumulating gradients.
            return
        self._step = trainer.global_step
        self._set_progress(trainer, batch_idx // trainer.accumulate_grad_batches + 1)
        moonpool.step()
        logged_step = trainer.fit_loop.epoch_loop._batches_that_stepped  # That is the axis of Lightning's own logs.
        every: int = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and (logged_step + 1) % every == 0 and (metrics := self._link.take_metrics()):
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=logged_step)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._link.close()
        moonpool.phase(None)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self.on_train_end(trainer, pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        moonpool.phase("eval")

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        moonpool.phase("train" if trainer.state.fn == "fit" and not trainer.sanity_checking else None)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        moonpool.phase("test")

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        moonpool.phase(None)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        moonpool.phase("predict")

    def on_predict_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        moonpool.phase(None)

    def _set_progress(self, trainer: Trainer, steps_in_epoch: int) -> None:
        trainers.set_progress(epoch=trainer.current_epoch, batch=trainer.global_step, batch_in_epoch=steps_in_epoch)
