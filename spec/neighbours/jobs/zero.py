"""zero.py STAGE [offload]: DeepSpeed trains a language model, under its own launcher."""

import sys

import deepspeed
import torch
from figures import MODEL, peaks, report
from transformers import AutoModelForCausalLM

stage, *offload = [word for word in sys.argv[1:] if not word.startswith("--local_rank")]
zero: dict[str, object] = {"stage": int(stage)}
if offload:
    zero |= {"offload_optimizer": {"device": "cpu", "pin_memory": True}, "offload_param": {"device": "cpu"}}
settings = {
    "train_micro_batch_size_per_gpu": 4,
    "bf16": {"enabled": True},
    "gradient_clipping": 1.0,
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
    "zero_optimization": zero,
}
model = AutoModelForCausalLM.from_pretrained(MODEL)
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=settings)
for _ in range(4):
    tokens = torch.randint(model.config.vocab_size, (4, 512)).to(engine.device)
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()
engine.save_checkpoint("out")
if engine.global_rank == 0:
    report(**peaks())
