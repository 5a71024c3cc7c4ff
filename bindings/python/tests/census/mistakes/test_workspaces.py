"""A convolution's workspace is optional, so it is neither an OOM nor a part of the need."""

import pytest
import torch
from jobs import MIB, run, why
from torch import nn


def convolve(mibs, trains=False):
    """Each convolution would like a workspace as large as its input and output together."""
    model = nn.Sequential(*(nn.Conv2d(128, 128, 3, padding=1) for _ in range(2))).cuda().half()
    optimizer, message = torch.optim.SGD(model.parameters()), None
    try:
        for mib in mibs:
            x = torch.empty(mib, 128, 64, 64, dtype=torch.half, device="cuda")
            with torch.set_grad_enabled(trains):
                y = model(x)
            if trains:
                y.backward(x)
                optimizer.step()
            del x, y
    except torch.OutOfMemoryError as error:
        message = str(error)
    ooms = torch.cuda.memory_stats()["num_ooms"]
    return why() | {"message": message, "ooms": ooms}


def convolved(card_mib, **options):
    return run(convolve, "default", card_mib, options, has_values=False, MOONPOOL_OUT="none")


@pytest.mark.parametrize(("card_mib", "trains"), [(700, False), (900, True)])
def test_a_workspace_that_pytorch_does_without_is_no_oom(card_mib, trains):
    answer = convolved(card_mib, mibs=[200], trains=trains)
    assert answer["ooms"] and not answer["message"]
    assert (answer["cause"], answer["changes"], answer["advice"]) == ("none", [], [])


def test_the_output_of_a_convolution_is_not_optional():
    answer = convolved(500, mibs=[200])
    assert answer["cause"] == "live" and "workspace" not in answer["message"]
    assert answer["shortfall_bytes"] / MIB == pytest.approx(3 * 200 - 500, abs=10)


def test_the_workspaces_of_an_earlier_step_are_no_part_of_the_need():
    """The backward pass has the input, two outputs and a gradient."""
    answer = convolved(700, mibs=[20, 20, 300], trains=True)
    assert answer["need_is_known"] and answer["needed_bytes"] / MIB == pytest.approx(4 * 300, rel=0.05)
