"""A batch job that makes way between its batches, if another job asks."""

import sys

import torch

import moonpool

with moonpool.region("model"):
    model = torch.nn.Sequential(*[torch.nn.Linear(8192, 8192, bias=False, device="cuda") for _ in range(56)])

for batch in range(int(sys.argv[1])):
    moonpool.wake("model")  # This waits if the model has slept and the card is still full.
    with torch.no_grad():
        model(torch.zeros(256, 8192, device="cuda"))
    moonpool.offer("model")
    print(f"batch {batch} is done", flush=True)
