"""A trainer and a vLLM engine in two processes take turns. Each needs over half of the card, and keeps its cache."""

import torch
from engine import generate
from figures import MODEL, peaks, report
from transformers import AutoModelForCausalLM
from vllm import LLM


def main() -> None:
    llm = LLM(MODEL, enable_sleep_mode=True, gpu_memory_utilization=0.6)
    model = AutoModelForCausalLM.from_pretrained(MODEL).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        generate(llm)
        llm.sleep()
        tokens = torch.randint(model.config.vocab_size, (20, 512)).cuda()
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        llm.wake_up()
    report(**peaks())


if __name__ == "__main__":
    main()
