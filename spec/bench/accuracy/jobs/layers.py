"""Single layers: a language model's head with its loss, and a mixture of experts."""

import torch
from torch import Tensor
from torch.nn import functional

from .kit import Reset, second_step, token_ids


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)


def head(reset_peak: Reset, tokens: int) -> None:
    """The source holds a second head, for the kernel that it compares. Gradients are never cleared."""
    heads = [normal(128256, 4096) for _ in range(2)]
    hidden, labels = normal(tokens, 4096), token_ids(128256, tokens)
    second_step(lambda: functional.cross_entropy(functional.linear(hidden, heads[0]), labels).backward(), reset_peak)


def experts(reset_peak: Reset, tokens: int, backward: bool) -> None:
    """A loop over 128 experts, of which each token takes 8. The weights are scaled, so they are held twice."""
    torch.manual_seed(42)
    count, width, inner = 128, 2048, 768
    # In the source, earlier passes have given the backward thread its workspace for cuBLAS.
    (normal(8, 8) @ normal(8, 8)).sum().backward()
    hidden, first, second = (
        normal(tokens, width),
        normal(count, 2 * inner, width) * 0.02,
        normal(count, width, inner) * 0.02,
    )
    scores, chosen = torch.randn(tokens, count, device="cuda").topk(8)
    shares, chosen = scores.softmax(-1).bfloat16().requires_grad_(), chosen.int()
    del scores

    def mix() -> Tensor:
        total = torch.zeros_like(hidden)
        routes = functional.one_hot(chosen.long(), count).permute(2, 1, 0)
        for expert in routes.sum((1, 2)).nonzero()[:, 0]:
            slots, rows = routes[expert].nonzero(as_tuple=True)
            gate, up = functional.linear(hidden[rows], first[expert]).chunk(2, -1)
            total.index_add_(
                0, rows, functional.linear(functional.silu(gate) * up, second[expert]) * shares[rows, slots, None]
            )
        return total

    def step() -> None:
        output = mix()
        if backward:
            output.backward(torch.randn_like(output), retain_graph=True)

    second_step(step, reset_peak)
