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


def _weights(module: nn.Module) -> list[nn.Parameter]:
    own = list(vars(module).get("_parameters", {}).values())
    return [each for each in own if type(each) is nn.Parameter and each.is_cuda and each.layout == torch.strided]


def unoptimized() -> list[nn.Parameter]:
    """The weights that need gradients and are in no optimiser. None if one works on shards or copies of weights."""
    stepped = {id(p) for optimizer in kinds.optimizers() for group in optimizer.param_groups for p in group["params"]}
    known = {id(weight): weight for module in kinds.modules() for weight in _weights(module)}
    is_plain = stepped and stepped <= known.keys()
    return [weight for key, weight in known.items() if is_plain and weight.requires_grad and key not in stepped]


def _twins(modules: list[nn.Module]) -> set[int]:
    """The weights of each frozen model that has the shapes of one that trains.

    It may be a moving average, whose small updates 16 bits would round away. A frozen layer beside others is none.
    """
    trained = {id(weight): weight.nbytes for each in modules for weight in _weights(each) if weight.requires_grad}
    if not trained or all(weight.requires_grad for each in modules for weight in _weights(each)):
        return set()
    held = {id(each): list(each.parameters()) for each in modules}
    shares = {key: sum(trained.get(id(weight), 0) for weight in own) for key, own in held.items()}
    least = sum(trained.values()) / 4
    shapes = {tuple(weight.shape for weight in held[key]) for key, share in shares.items() if share >= least}
    inner = {
        id(child)
        for each in modules
        if not shares[id(each)] or isinstance(each, nn.Sequential | nn.ModuleList)
        for child in _children(each)
    }
    frozen = (own for key, own in held.items() if not shares[key] and key not in inner)
    return {id(weight) for own in frozen if tuple(each.shape for each in own) in shapes for weight in own}


def describe() -> dict[str, Any]:
    """`full` and `frozen` count the weights in 32 bits by their size; the second, those that never change."""
    modules, unused = kinds.modules(), set(map(id, unoptimized()))
    roots, twins, counted, vocabularies = _roots(modules), _twins(modules), set(), set()
    full, frozen = collections.Counter[int](), collections.Counter[int]()
    held: dict[int, list[nn.Parameter]] = collections.defaultdict(list)
    for module in modules:
        if isinstance(module, nn.Embedding):
            vocabularies.add(vars(module).get("num_embeddings", 0))
        for weight in _weights(module):
            if id(weight) not in counted:
                counted.add(id(weight))
                held[id(roots[id(module)])].append(weight)
                if weight.dtype == torch.float32:
                    full[weight.nbytes] += 1
                    frozen[weight.nbytes] += not weight.requires_grad and id(weight) not in twins
    names = {id(root): type(root).__name__ for root in roots.values()}
    models: list[dict[str, Any]] = [
        {
            "id": key,
            "name": names[key],
            "bytes": sum(weight.nbytes for weight in own),
            "sizes": sorted(collections.Counter(weight.nbytes for weight in own).items()),
            "optimized_bytes": sum(w.nbytes for w in own if w.requires_grad and id(w) not in unused),
            "unoptimized_bytes": sum(weight.nbytes for weight in own if id(weight) in unused),
        }
        for key, own in held.items()
    ]
    return {
        "full": sorted(full.items()),
        "frozen": sorted((+frozen).items()),
        "vocabulary": max(vocabularies, default=0),
        "models": sorted(models, key=lambda model: -model["bytes"])[:_MOST_MODELS],
    }
