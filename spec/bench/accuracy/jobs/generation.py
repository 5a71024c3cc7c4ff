"""Inference with language models from transformers."""

from typing import Any

import torch

from .kit import Reset, decoder, load, token_ids

PROMPT_TOKENS, NEW_TOKENS = 256, 512


def llama() -> Any:
    model = decoder("llama2-7b", {"max_position_embeddings": 4096}, torch_dtype=torch.float16)
    return load(model).eval()


@torch.no_grad()
def forward(reset_peak: Reset, batch: int) -> None:
    model, ids = llama(), token_ids(32000, batch, PROMPT_TOKENS)
    mask = torch.ones_like(ids)
    reset_peak()
    model(input_ids=ids, attention_mask=mask)


@torch.no_grad()
def greedy(reset_peak: Reset, batch: int) -> None:
    model, ids = llama(), token_ids(32000, batch, PROMPT_TOKENS)
    reset_peak()
    text = model.generate(input_ids=ids, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, pad_token_id=0)
    assert text.shape == (batch, PROMPT_TOKENS + NEW_TOKENS), text.shape


def two_tokens(reset_peak: Reset) -> None:
    model = load(decoder("qwen3-8b", {}, dtype=torch.bfloat16, attn_implementation="sdpa")).eval()
    reset_peak()
    ids, cache = token_ids(model.config.vocab_size, 1, 9), None
    with torch.inference_mode():
        for seen in (9, 10):
            mask = torch.ones(1, seen, dtype=torch.long, device="cuda")
            output = model(input_ids=ids, attention_mask=mask, past_key_values=cache, use_cache=True)
            ids, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
