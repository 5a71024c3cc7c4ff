"""Swaps a trainer and an inference engine on a card that cannot hold both."""

import torch

import moonpool


def network() -> torch.nn.Module:
    return torch.nn.Sequential(*[torch.nn.Linear(8192, 8192, bias=False, device="cuda") for _ in range(12)])


def show(what: str) -> None:
    stats = moonpool.stats()
    asleep = stats["asleep_bytes"] / 2**30
    print(
        f"{what}: {stats['reserved_bytes.all.current'] / 2**30 - asleep:.1f} GiB on the card, {asleep:.1f} GiB asleep"
    )


with moonpool.region("engine"):
    engine = network()
with moonpool.region("cache"):
    cache = torch.empty(16 << 30, dtype=torch.uint8, device="cuda")

for turn in range(2):
    with torch.no_grad():
        rollouts = engine(torch.zeros(256, 8192, device="cuda"))
    show("generating")
    moonpool.sleep("engine")
    moonpool.sleep("cache", keep=False)

    with moonpool.region("trainer"):
        if turn == 0:
            policy = network()
            optimizer = torch.optim.AdamW(policy.parameters())
        else:
            moonpool.wake("trainer")
        policy(rollouts).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    show("training")

    moonpool.wake("engine")
    engine.load_state_dict(policy.state_dict())
    moonpool.sleep("trainer")
    moonpool.wake("cache")
