"""Gives vLLM's requests tokens as other generation gets them, since its samplers are kernels that do not run."""

import functools
import os
from typing import Any

_ENGINE = os.sep + os.path.join("vllm", "v1", "")


def reads_tokens(filename: str) -> bool:
    """Whether a kernel's integers that are read there are the samplers', and so a choice by the weights."""
    return _ENGINE in filename


def choose_tokens(module: Any) -> None:
    update = module.Scheduler.update_from_output

    @functools.wraps(update)
    def choose_and_update(scheduler: Any, scheduled: Any, output: Any, *more: Any, **named: Any) -> Any:
        middle = scheduler.vllm_config.model_config.get_vocab_size() // 2
        for tokens in output.sampled_token_ids or ():
            tokens[:] = [middle] * len(tokens)
        return update(scheduler, scheduled, output, *more, **named)

    module.Scheduler.update_from_output = choose_and_update
