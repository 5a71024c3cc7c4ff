"""Pretraining under FSDP2 as torchtitan does it, played by the first of eight ranks."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import checkpoint

from .kit import Reset, play_first_rank, token_ids

RANKS, HEAD, KEY_HEADS, STEPS = 8, 128, 8, 3
aten = torch.ops.aten


class UnfusedNorm(nn.RMSNorm):
    """PyTorch had no fused kernel when the runs of Llama were made."""

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()).type_as(x) * self.weight


def rotate_pairs(x: Tensor, turns: Tensor) -> Tensor:
    return torch.view_as_real(torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) * turns).flatten(3).type_as(x)


def rotate_halves(x: Tensor, turns: Tensor) -> Tensor:
    (cos, sin), (low, high) = turns.type_as(x).chunk(2, -1), x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def save_every_other_product() -> Any:
    """Keeps attention's output, and the first, third and so on of a block's matrix products."""
    products = {False: itertools.count(), True: itertools.count()}

    def policy(context: Any, operator: Any, *args: Any, **kwargs: Any) -> bool:
        if operator is aten.mm.default:
            return next(products[context.is_recompute]) % 2 == 0
        return operator is aten._scaled_dot_product_flash_attention.default

    return checkpoint.create_selective_checkpoint_contexts(policy)


class Block(nn.Module):
    def __init__(self, width: int, heads: int, inner: int, qwen: bool) -> None:
        super().__init__()
        self.query_norm, self.key_norm = (nn.RMSNorm(HEAD) if qwen else nn.Identity() for _ in range(2))
        self.query, self.key, self.value = (nn.Linear(width, n * HEAD, False) for n in (heads, KEY_HEADS, KEY_HEADS))
        self.out, self.gate = nn.Linear(heads * HEAD, width, False), nn.Linear(width, inner, False)
        self.down, self.up = nn.Linear(inner, width, False), nn.Linear(width, inner, False)
        self.first_norm, self.second_norm = (nn.RMSNorm(width) if qwen else UnfusedNorm(width) for _ in range(2))
        self.rotate = rotate_halves if qwen else rotate_pairs
        self.saving = checkpoint.noop_context_fn if qwen else save_every_other_product

    def attend(self, x: Tensor, turns: Tensor) -> Tensor:
        q, k, v = (layer(x).unflatten(-1, (-1, HEAD)) for layer in (self.query, self.key, self.value))
        q, k = self.query_norm(q), self.key_norm(k)
        q, k = self.rotate(q, turns), self.rotate(k, turns)
        k, v = (part[:, :, :, None].expand(-1, -1, -1, q.size(2) // KEY_HEADS, -1).flatten(2, 3) for part in (k, v))
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # It was the default then; later releases prefer cuDNN's.
            mixed = functional.scaled_dot_product_attention(
                *(part.transpose(1, 2) for part in (q, k, v)), is_causal=True
            )
        return self.out(mixed.transpose(1, 2).flatten(2))

    def feed(self, x: Tensor) -> Tensor:
        return self.down(functional.silu(self.gate(x)) * self.up(x))

    def compute(self, x: Tensor, turns: Tensor) -> Tensor:
        x = x + self.attend(self.first_norm(x), turns)
        return x + self.feed(self.second_norm(x))

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        return checkpoint.checkpoint(
            self.compute, x, turns, use_reentrant=False, preserve_rng_state=False, context_fn=self.saving
        )


class Transformer(nn.Module):
    turns: Tensor

    def __init__(self, vocabulary: int, width: int, depth: int, heads: int, inner: int, qwen: bool) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary, width)
        self.blocks = nn.ModuleList(Block(width, heads, inner, qwen) for _ in range(depth))
        self.norm, self.head = nn.RMSNorm(width) if qwen else UnfusedNorm(width), nn.Linear(width, vocabulary, False)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, self.turns)
        x = self.norm(x)
        return self.head(x)


def sharder() -> Callable[[Any, bool], Any]:
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    play_first_rank(RANKS)
    with unset_fake_temporarily():  # A mesh reads its ranks from a tensor.
        mesh = init_device_mesh("cuda", (RANKS,))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    return lambda modules, reshard: fully_shard(modules, mesh=mesh, mp_policy=policy, reshard_after_forward=reshard)


def train(model: Transformer, batch: int, length: int, fused: bool, chunks: int = 1, keep_logits: bool = False) -> None:
    """The source never empties the cache, so its steady figure is the peak of the whole run."""
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused, foreach=not fused)
    for _ in range(STEPS):
        inputs, labels = (token_ids(model.embedding.num_embeddings, batch, length) for _ in range(2))
        optimizer.zero_grad()
        logits = model(inputs).float() if keep_logits else model(inputs)
        parts = zip(logits.chunk(chunks, 1), labels.chunk(chunks, 1), strict=True) if chunks > 1 else [(logits, labels)]
        loss = sum(functional.cross_entropy(x.flatten(0, 1).float(), y.flatten()) for x, y in parts) / chunks
        del parts
        if not keep_logits:
            del logits
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()


def llama3(reset_peak: Reset, batch: int = 1, fused: bool = False, chunks: int = 1, keep_logits: bool = False) -> None:
    shard = sharder()
    with torch.device("meta"):
        model = Transformer(128256, 4096, 32, 32, 14336, qwen=False)
    for block in model.blocks:
        shard(block, block is not model.blocks[-1])
    # PyTorch then kept the root's parameters after the forward pass, whatever it was asked.
    shard(model, False).to_empty(device="cuda")
    model.turns = torch.empty(8192, 1, HEAD // 2, dtype=torch.complex64, device="cuda")
    train(model, batch, 8192, fused, chunks, keep_logits)


def qwen3(reset_peak: Reset) -> None:
    shard = sharder()
    with torch.device("meta"):
        model = Transformer(151936, 5120, 64, 64, 25600, qwen=True)
    for module in (model.embedding, *model.blocks):
        shard(module, True)
    shard([model.norm, model.head], False)
    shard(model, False).to_empty(device="cuda")
    model.turns = torch.empty(4096, 1, 2 * HEAD, device="cuda")
    train(model, 2, 4096, fused=True)
