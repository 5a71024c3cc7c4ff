"""moonpool changes nothing of PyTorch but what _runtime/patches.py declares, and checks those first."""

import sys

import pytest
import torch
from jobs import is_moonpool, run

import moonpool
from moonpool._runtime import patches, sharing


def functions_of_pytorch():
    """By the module or class that has each, and its name."""
    owners = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "torch" and module]
    owners += [value for module in owners for value in vars(module).values() if issubclass(type(value), type)]
    return {(id(owner), name): value for owner in owners for name, value in vars(owner).items() if callable(value)}


def names_changed_by_installing():
    before = functions_of_pytorch()
    moonpool.install()
    owners = {owner for owner, _ in before}
    changed = [key for key, function in functions_of_pytorch().items() if before.get(key) is not function]
    return sorted(name for owner, name in changed if owner in owners), "composer" in sys.modules


def test_installing_replaces_only_what_is_declared():
    declared = {patch for patch in vars(patches).values() if isinstance(patch, patches.Patch)}
    changed, has_composer = run(names_changed_by_installing, None)  # The server may have it from another test.
    expected = declared if has_composer else declared - {patches.ATTACH_OOM_OBSERVER}
    assert changed == sorted([*(patch.path.rpartition(".")[2] for patch in expected), sharing._ADVICE])


def install_on_another_release(change):
    exec(change)
    before = functions_of_pytorch()
    message = str(pytest.raises(moonpool.Error, moonpool.install).value)
    after = functions_of_pytorch()
    assert not is_moonpool() and all(after[key] is function for key, function in before.items())
    return message


@pytest.mark.parametrize(
    "change",
    ["del torch.optim.Optimizer.add_param_group", "torch.optim.Optimizer.add_param_group = lambda self, a, b: None"],
    ids=["gone", "other arguments"],
)
def test_a_release_that_has_moved_a_function_is_refused_and_left_as_it_was(change):
    message = run(install_on_another_release, None, options={"change": change})
    assert f"PyTorch {torch.__version__} has no torch.optim.Optimizer.add_param_group(self, group)" in message
    assert "to know of an optimiser before it steps" in message
