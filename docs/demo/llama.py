"""Trains a Llama 3.1 under FSDP2, on one sequence of 4,096 tokens for each rank. Usage: llama.py 70B|405B"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

SIZES = {
    "70B": dict(hidden_size=8192, intermediate_size=28672, num_hidden_layers=80, num_attention_heads=64),
    "405B": dict(hidden_size=16384, intermediate_size=53248, num_hidden_layers=126, num_attention_heads=128),
}
VOCABULARY, LENGTH = 128256, 4096

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
with torch.device("meta"):
    config = LlamaConfig(**SIZES[sys.argv[1]], num_key_value_heads=8, vocab_size=VOCABULARY, use_cache=False)
    model = LlamaForCausalLM(config)
model.gradient_checkpointing_enable()
for part in [*model.model.layers, model]:
    fully_shard(part, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
model.to_empty(device="cuda")
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(100_000):
    tokens = torch.randint(VOCABULARY, (1, LENGTH)).cuda()
    model(input_ids=tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
