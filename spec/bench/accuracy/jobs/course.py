"""The transformer of Stanford's course CS336, in which every layer, the loss and AdamW are plain operators."""

import torch
from torch import Tensor, distributed, nn

from .kit import Reset, token_ids

VOCABULARY = 10000


def weight(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device="cuda"))


def project(x: Tensor, matrix: Tensor) -> Tensor:
    return torch.einsum("...i,oi->...o", x, matrix)


def normalize(x: Tensor, gain: Tensor) -> Tensor:
    return gain * (x * (x.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt())


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    (even, odd), (cos, sin) = x.unflatten(-1, (-1, 2)).unbind(-1), angles
    return torch.cat([cos * even - sin * odd, sin * even + cos * odd], -1)


def softmax(scores: Tensor) -> Tensor:
    shifted = scores - scores.max(-1, keepdim=True).values
    powers = shifted.exp()
    return powers / powers.sum(-1, keepdim=True)


def log_softmax(logits: Tensor) -> Tensor:
    shifted = logits - logits.max(-1, keepdim=True).values
    return shifted - shifted.exp().sum(-1, keepdim=True).log()


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return (-log_softmax(logits)).gather(-1, labels[..., None]).mean()


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key, self.value, self.out = (weight(width, width) for _ in range(4))
        self.gate, self.down, self.up = weight(4 * width, width), weight(width, 4 * width), weight(4 * width, width)
        self.first_gain, self.second_gain = weight(width), weight(width)

    def attend(self, x: Tensor, angles: Tensor) -> Tensor:
        q, k, v = (
            project(x, w).unflatten(-1, (self.heads, -1)).transpose(1, 2) for w in (self.query, self.key, self.value)
        )
        q = rotate(q, angles)
        k = rotate(k, angles)
        places = torch.arange(x.size(1), device="cuda")
        visible = places[:, None] >= places
        scores = torch.einsum("...qd,...kd->...qk", q, k) / q.size(-1) ** 0.5
        scores = torch.where(visible, scores, -torch.inf)
        mixed = torch.einsum("...qk,...kd->...qd", softmax(scores), v)
        del scores
        return project(mixed.transpose(1, 2).flatten(2), self.out)

    def feed(self, x: Tensor) -> Tensor:
        gate = project(x, self.gate)
        return project(gate * gate.sigmoid() * project(x, self.up), self.down)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        attended = self.attend(normalize(x, self.first_gain), angles)
        x = x + attended
        return x + self.feed(normalize(x, self.second_gain))


class Transformer(nn.Module):
    def __init__(self, length: int, width: int = 1024, depth: int = 24, heads: int = 16) -> None:
        super().__init__()
        self.embedding, self.angles = (
            weight(VOCABULARY, width),
            torch.empty(2, length, width // heads // 2, device="cuda"),
        )
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.gain, self.head = weight(width), weight(VOCABULARY, width)

    def forward(self, ids: Tensor) -> Tensor:
        x = embedded = self.embedding[ids]  # noqa: F841
        for block in self.blocks:
            x = block(x, self.angles)
        x = normalize(x, self.gain)
        return project(x, self.head)


@torch.no_grad()
def update(model: nn.Module, moments: dict[int, tuple[Tensor, Tensor]]) -> None:
    """AdamW, one parameter at a time and out of place."""
    for index, parameter in enumerate(model.parameters()):
        grad = parameter.grad
        parameter -= 1e-5 * parameter
        old = moments.get(index, (torch.zeros_like(grad), torch.zeros_like(grad)))
        mean = 0.9 * old[0] + 0.1 * grad
        square = 0.999 * old[1] + 0.001 * grad.square()
        parameter -= 1e-3 * mean / (square.sqrt() + 1e-8)
        moments[index] = mean, square


def training(reset_peak: Reset, length: int, autocast: bool) -> None:
    """The source makes six batches at once, and measures the last."""
    model, moments = Transformer(length), {}
    inputs, labels = token_ids(VOCABULARY, 6, 4, length), token_ids(VOCABULARY, 6, 4, length)
    for step in range(2):
        reset_peak()
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            logits = model(inputs[step])
            loss = cross_entropy(logits, labels[step])
        loss.backward()
        update(model, moments)
        model.zero_grad()
        del logits, loss


def inference(reset_peak: Reset, length: int, autocast: bool) -> None:
    model, inputs = Transformer(length), token_ids(VOCABULARY, 6, 4, length)
    for step in range(2):
        reset_peak()
        with torch.inference_mode(), torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            model(inputs[step])


def data_parallel(reset_peak: Reset, sharded: bool) -> None:
    """The first step on two ranks. With `sharded`, the weights share one buffer, and each rank updates a half."""
    model, pending = Transformer(512, 2560, 32, 32), []
    weights = [model.embedding, *model.blocks.parameters(), model.gain, model.head]
    for parameter in weights:
        distributed.broadcast(parameter.detach(), 0)
        parameter.register_post_accumulate_grad_hook(
            lambda p: pending.append(distributed.all_reduce(p.grad, async_op=True))
        )
    pieces = []
    if sharded:
        flat, start = torch.empty(sum(parameter.numel() for parameter in weights), device="cuda"), 0
        mine = flat.chunk(2)[distributed.get_rank()]
        low, high = mine.storage_offset(), mine.storage_offset() + len(mine)
        for parameter in weights:
            end = start + parameter.numel()
            parameter.data = flat[start:end].view_as(parameter)
            if (first := max(start, low)) < (last := min(end, high)):
                pieces.append((flat[first:last], parameter, slice(first - start, last - start)))
            start = end
    optimizer = torch.optim.AdamW([piece for piece, _, _ in pieces] or weights, foreach=False)
    inputs, labels = token_ids(VOCABULARY, 2, 512), token_ids(VOCABULARY, 2, 512)
    with torch.autocast("cuda", torch.bfloat16):
        loss = cross_entropy(model(inputs), labels)
    loss.backward()
    while pending:
        pending.pop().wait()
    reset_peak()
    for piece, parameter, span in pieces:
        piece.grad = parameter.grad.view(-1)[span]
    optimizer.step()
    if sharded:
        distributed.all_gather_into_tensor(flat, mine)
