"""Trains a model of Llama 3.2 1B's shape, with a long batch at step 41. Usage: train.py [BATCH_SIZE]"""

import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM

shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_key_value_heads": 8}
with torch.device("cuda"):
    model = LlamaForCausalLM(LlamaConfig(**shape, vocab_size=128256, tie_word_embeddings=True, use_cache=False))
optimizer = torch.optim.AdamW(model.parameters())
batch_size = int(sys.argv[1]) if sys.argv[1:] else 4
for step in range(1, 46):
    tokens = torch.zeros(batch_size, 3072 if step == 41 else 1024, dtype=torch.long, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
