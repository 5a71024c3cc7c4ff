"""Finds what DeepSpeed's ZeRO holds: it keeps shards and flat buffers that no module or optimiser has."""

import functools
import gc
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

# The attributes of its optimisers for stages 1 and 2, for stage 3, and for bfloat16 without ZeRO. The 32-bit copies
# come last, since they are the parameters themselves in a job that trains in 32 bits.
_ATTRIBUTES = {
    "PARAMETERS": ("bit16_groups_flat", "fp16_partitioned_groups_flat", "bf16_groups_flat"),
    "GRADIENTS": (
        "averaged_gradients",
        "all_grad_tensors",
        "grads_in_partition",
        "grad_partitions_flat_buffer",
        "grad_partitions_flat_buffers",
        "fp32_groups_gradients_flat",
    ),
    "COMMUNICATION": ("ipg_buffer", "_DeepSpeedZeroOptimizer_Stage3__ipg_bucket_flat_buffer"),
    "OPTIMIZER": ("single_partition_of_fp32_groups", "fp32_partitioned_groups_flat", "fp32_groups_flat_partition"),
}


def _of_parameter(parameter: nn.Parameter) -> Iterator[tuple[str, object]]:
    """At stage 3 a parameter's own data is empty, or has been gathered while its module runs."""
    extras = vars(parameter)
    if extras.get("ds_tensor") is not None:
        yield "PARAMETERS", [extras["ds_tensor"], extras.get("ds_secondary_tensor")]
        yield "PARAMETERS" if extras.get("ds_persist") else "COMMUNICATION", parameter
    yield "GRADIENTS", extras.get("grad_accum")


def _of_optimizer(attributes: dict[str, Any]) -> Iterator[tuple[str, object]]:
    for kind, names in _ATTRIBUTES.items():
        yield kind, [attributes.get(name) for name in names]
    yield "COMMUNICATION", [bucket.buffer for bucket in attributes.get("ipg_buckets", {}).values()]
    yield "GRADIENTS", [part.grad for name in _ATTRIBUTES["OPTIMIZER"] for part in attributes.get(name, ())]
    # Stage 3 leaves its inner optimiser's groups empty between steps.
    yield "OPTIMIZER", list(getattr(attributes.get("optimizer"), "state", {}).values())


@functools.lru_cache(maxsize=1)
def _engines(engine_class: type, _module_count: int) -> list[weakref.ref[Any]]:
    """An engine registers no member, so it has to be searched for. That is slow, and is done as modules come and go."""
    return [weakref.ref(thing) for thing in gc.get_objects() if issubclass(type(thing), engine_class)]


def held(modules: list[nn.Module]) -> Iterator[tuple[str, object, str | None]]:
    """The name of a kind, tensors or collections of them, and their owner. A storage's first kind is the right one."""
    engine_class = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)
    if not engine_class:
        return
    alive: list[Any] = [found() for found in _engines(engine_class, len(modules))]
    engines = [engine for engine in alive if engine is not None and "module" in engine._modules]
    owners = {id(inner): type(engine.module).__name__ for engine in engines for inner in engine.modules()}
    for module in modules:
        for parameter in list(module._parameters.values()):
            for kind, value in _of_parameter(parameter) if parameter is not None else ():
                yield kind, value, owners.get(id(module))
    for engine in engines:
        optimizer = vars(engine).get("optimizer")
        for kind, value in _of_optimizer(vars(optimizer)) if optimizer is not None else ():
            yield kind, value, owners[id(engine)]
