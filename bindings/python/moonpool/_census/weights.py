"""Finds the job's models, and how their weights are stored."""

import collections
from typing import Any

import torch
from torch import nn

from moonpool._census import kinds

_MOST_MODELS = 8


def _children(module: nn.Module) -> list[nn.Module]:
    return [child for child in list(vars(module).get("_modules", {}).values()) if child is not None]


def _roots(modules: list[nn.Module]) -> dict[int, nn.Module]:
    """For each module, the outermost that has it."""
    parents = {id(child): module for module in modules for child in _children(module)}
    roots = {}
    for module in modules:
        root = module
        for _ in range(32):  # Modules may refer to each other in a ring.
            if id(root) not in parents:
                break
            root = parents[id(root)]
        roots[id(module)] = root
    return roots


def root_of(module: nn.Module) -> nn.Module:
    return _roots(kinds.modules()).get(id(module), module)


def describe() -> dict[str, Any]:
    """`full` and `frozen` count the weights in 32 bits by their size; the second, those that need no gradient."""
    modules = kinds.modules()
    roots, counted, vocabularies = _roots(modules), set(), set()
    full, frozen, held = collections.Counter[int](), collections.Counter[int](), collections.Counter[int]()
    for module in modules:
        if isinstance(module, nn.Embedding):
            vocabularies.add(vars(module).get("num_embeddings", 0))
        for weight in list(vars(module).get("_parameters", {}).values()):
            if type(weight) is nn.Parameter and weight.is_cuda and weight.layout == torch.strided:
                if id(weight) not in counted:
                    counted.add(id(weight))
                    held[id(roots[id(module)])] += weight.nbytes
                    if weight.dtype == torch.float32:
                        full[weight.nbytes] += 1
                        frozen[weight.nbytes] += not weight.requires_grad
    names = {id(root): type(root).__name__ for root in roots.values()}
    return {
        "full": sorted(full.items()),
        "frozen": sorted((+frozen).items()),
        "vocabulary": max(vocabularies, default=0),
        "models": [{"id": key, "name": names[key], "bytes": size} for key, size in held.most_common(_MOST_MODELS)],
    }
