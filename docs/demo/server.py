"""Stands for a server: four threads answer requests, and a cache of their prompts is never cut down."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch

model = torch.nn.TransformerEncoderLayer(1024, 16, batch_first=True, device="cuda").eval()
prompts = {}


def answer(request: int) -> None:
    with torch.inference_mode():
        prompts[request] = torch.zeros(1, 512, 1024, device="cuda")
        model(prompts[request])
    time.sleep(0.1)


with ThreadPoolExecutor(4) as workers:
    list(workers.map(answer, range(160)))
