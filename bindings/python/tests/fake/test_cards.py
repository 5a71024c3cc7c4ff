"""PyTorch picks the kernels and workspaces of the card that is named. spec/bindings/fake_cuda has what a name sets."""

import pytest
import torch
from jobs import MIB, run
from torch.nn.attention import SDPBackend


def choices():
    query = torch.empty(2, 8, 128, 64, device="cuda", dtype=torch.half)
    before = torch.cuda.memory_allocated()
    query[0, 0] @ query[0, 0].t()
    workspace_bytes = torch.cuda.memory_allocated() - before
    flash = torch.backends.cuda.SDPAParams(query, query, query, None, 0.0, False, False)
    is_fused = torch._fused_sdp_choice(query, query, query) != int(SDPBackend.MATH)
    return torch.backends.cuda.can_use_flash_attention(flash), is_fused, workspace_bytes


@pytest.mark.parametrize(
    ("card", "has_flash", "workspace_bytes"),
    [("t4", False, 8_519_680), ("l4", True, 8_519_680), ("h100", True, 32 * MIB)],
)
def test_attention_and_the_workspace_of_cublas_follow_the_card(card, has_flash, workspace_bytes):
    assert run(choices, "default", 2048, MOONPOOL_FAKE_CARD=card) == (has_flash, True, workspace_bytes)


def scans_and_sorts():
    ids = torch.arange(100_000, device="cuda")
    return ids.cumsum(0)[-1].item(), ids.flip(0).sort().values[0].item(), len(ids.nonzero()), ids.topk(9)[0][8].item()


@pytest.mark.parametrize("card", ["v100-16", "l4", "b200"])
def test_cub_runs_on_a_card_whatever_pytorch_was_built_for(card):
    """PyTorch has no build for the L4's capability of 8.9, so that card runs the one for 8.6."""
    assert run(scans_and_sorts, "default", 2048, MOONPOOL_FAKE_CARD=card) == (99_999 * 50_000, 0, 99_999, 99_991)
