"""A callback for Hugging Face's Trainer."""

import copy
import functools
import inspect
import types
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_callback import CallbackHandler, PrinterCallback, ProgressCallback

import moonpool
from moonpool._integrations import trainers

__all__ = ["MoonpoolCallback"]


def _caller(code: types.CodeType) -> Any:
    """The `self` of a method that is running. A callback is told of neither its trainer nor the other callbacks."""
    frame = inspect.currentframe()
    while frame and frame.f_code is not code:
        frame = frame.f_back
    return frame and frame.f_locals["self"]


def _is_in_train() -> bool:
    return _caller(inspect.unwrap(Trainer.train).__code__) is not None


class MoonpoolCallback(TrainerCallback):
    """Gives moonpool the run's name, folder, progress and phase, and logs the policy's metrics with the trainer's own.

    It does nothing where moonpool is not installed.
    """

    def __init__(self) -> None:
        self._link = trainers.Link()
        self._epoch = self._epoch_began_at = 0
        self._phase: str | None = None
        self._is_training = False
        self._handler: CallbackHandler | None = None

    def on_init_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._name_run(args)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._name_run(args)
        self._link.open(check_trainer=self._end_if_failed if _is_in_train() else None)
        self._is_training, self._phase = True, None
        self._set_phase("train")
        # The loggers come before this callback in the list, so an on_log of its own would be too late for them.
        if handler := _caller(CallbackHandler.call_event.__code__):
            self._handler, handler.on_log = handler, functools.partial(self._log, handler)

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        # A job that resumes begins part of the way through an epoch.
        epochs = state.epoch or 0
        self._epoch = int(epochs)
        steps_done = round(state.global_step * (epochs - self._epoch) / epochs) if epochs else 0
        self._epoch_began_at = state.global_step - steps_done
        self._set_progress(state)

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._set_phase("train")

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        """It comes once for all the batches whose gradients are accumulated."""
        self._set_progress(state)
        moonpool.step()
        self._expect_evaluation(control)

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._expect_evaluation(control)

    def on_prediction_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any
    ) -> None:
        self._set_phase("eval")

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._set_phase("train" if self._is_training else None)

    def on_predict(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, metrics: object, **_: Any
    ) -> None:
        self._set_phase("train" if self._is_training else None)

    def on_train_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._end()

    def _log(
        self,
        handler: CallbackHandler,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        logs: dict[str, float],
        **more: Any,
    ) -> TrainerControl:
        """Tells each callback once. train() and evaluate() return the same logs, so the metrics do not stay in them."""
        metrics = {name: value for name, value in self._link.take_metrics().items() if name not in logs}
        # A model card takes all that an evaluation's entry has for its results.
        if state.log_history and state.log_history[-1].keys() & {"loss", "train_runtime"}:
            state.log_history[-1].update(metrics)
        for callback in handler.callbacks:
            alone = copy.copy(handler)
            alone.callbacks = [callback]
            if not isinstance(callback, PrinterCallback | ProgressCallback):
                logs.update(metrics)
            control = type(handler).on_log(alone, args, state, control, logs, **more)
            for name in metrics:
                logs.pop(name, None)
        return control

    def _end_if_failed(self) -> None:
        """No event tells of an exception."""
        if not _is_in_train():
            self._end()

    def _end(self) -> None:
        self._is_training = False
        self._set_phase(None)
        self._link.close()
        if self._handler:
            vars(self._handler).pop("on_log", None)
        self._handler = None

    def _name_run(self, args: TrainingArguments) -> None:
        # Before version 5, a run that has no name is given its folder's.
        trainers.name_run(args.run_name if args.run_name != args.output_dir else None, args.output_dir)

    def _expect_evaluation(self, control: TrainerControl) -> None:
        """No event comes before its first batch."""
        if control.should_evaluate:
            self._set_phase("eval")

    def _set_phase(self, name: str | None) -> None:
        """Only when it changes, so that one of the job's own lasts."""
        if name != self._phase:
            self._phase = name
            moonpool.phase(name)

    def _set_progress(self, state: TrainerState) -> None:
        trainers.set_progress(
            epoch=self._epoch,
            batch=state.global_step,
            batch_in_epoch=state.global_step - self._epoch_began_at,
            token=int(state.num_input_tokens_seen),
        )
