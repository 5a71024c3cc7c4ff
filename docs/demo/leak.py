"""Trains a small model, and keeps each step's logits for an accuracy that it never works out."""

import torch

with torch.device("cuda"):
    model = torch.nn.Sequential(torch.nn.Embedding(32000, 1024), torch.nn.Linear(1024, 32000))
optimizer = torch.optim.AdamW(model.parameters())
predictions = []
for _ in range(100):
    tokens = torch.zeros(2048, dtype=torch.long, device="cuda")
    logits = model(tokens)
    torch.nn.functional.cross_entropy(logits, tokens).backward()
    optimizer.step()
    optimizer.zero_grad()
    predictions.append(logits.detach().half())
