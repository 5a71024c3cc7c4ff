"""grpo.py awake|sleep: TRL's GRPO, with a vLLM engine in the trainer's process."""

import sys

from datasets import Dataset
from figures import MODEL, peaks, report, used_bytes
from trl import GRPOConfig, GRPOTrainer


def length(completions: list[str], **_: object) -> list[float]:
    return [float(len(completion)) for completion in completions]


settings = GRPOConfig(
    "out",
    max_steps=3,
    max_completion_length=32,
    use_vllm=True,
    vllm_mode="colocate",
    vllm_enable_sleep_mode=sys.argv[1] == "sleep",
)
prompts = Dataset.from_list([{"prompt": "Tell me a story. " * 5}] * 64)
trainer = GRPOTrainer(model=MODEL, reward_funcs=length, train_dataset=prompts, args=settings)
trainer.train()
report(**peaks(), used=used_bytes())
