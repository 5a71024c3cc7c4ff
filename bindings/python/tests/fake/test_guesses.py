"""`moonpool fit` names the lines at which a shape or a branch rested on a guess, and no others."""

import json
import sys

import pytest
from jobs import MOONPOOL, command

JOB = """import math, torch
layer = torch.nn.Linear(64, 8, device="cuda")
optimizer = torch.optim.SGD(layer.parameters())
for step in range(4):
    labels = torch.arange(4096, device="cuda") % 8
    scores = layer(torch.ones(4096, 64, device="cuda"))
    loss = torch.nn.functional.cross_entropy(scores, labels)
    print(loss, loss.item(), (scores.argmax(-1) == labels).sum().item(), scores[:2].tolist())
    if labels.max() > 6 and len(labels[labels > 3]) == 2048:
        scores[scores.argmax(-1) == 3].sum()  # shape choice
    counts = scores.argmax(-1).sum().item()  # shape choice
    torch.empty(counts, device="cuda")
    kept = scores.cpu()
    assert kept.dtype == torch.float32 and kept.dim() == 2
    total = loss.item()
    assert isinstance(total, float)
    print(total / step if step else 0, (torch.arange(9, 99, device="cuda") + (loss < 0)).tolist())
    torch.save(layer(torch.ones(8, 64, device="cuda")).detach().mul(0).byte().add(64), "saved.pt")
    torch.empty(64, device="cuda")
    for _ in range(scores.argmax().item() // 500):  # branch choice
        pass
    scores[(scores[:, 0] > 0.5).cpu()]  # shape threshold
    assert loss.isfinite()  # branch weights
    rows = int(scores.argmax(-1).sum()) + 1  # shape choice
    torch.empty(rows * 64, device="cuda")
    chosen = scores.argmax(-1).cpu().numpy()  # shape choice
    scores[chosen == 3].sum().backward(retain_graph=True)
    likely = [each for each in scores[0].tolist() if each > 0.5]  # shape weights
    torch.tensor(likely, device="cuda")
    if scores.detach().cpu().numpy().mean() > 2:  # branch weights
        pass
    order = scores[:, 0].detach().cpu().numpy().argsort()
    scores[order]
    scores[scores.argmax(-1) == 2].sum().backward(retain_graph=True)  # shape choice
    torch.zeros(len(torch.tensor([], dtype=int, device="cuda").tolist()), device="cuda")
    value = loss.item()  # branch weights
    if not math.isnan(value):
        loss.backward()
        optimizer.step()
"""


def fit(script, cwd, *options, status=0, **variables):
    (cwd / "train.py").write_text(script)
    return command(
        MOONPOOL, "fit", "--card=8GiB", *options, "--", sys.executable, "train.py", cwd=cwd, status=status, **variables
    )


def test_only_the_lines_that_decide_something_by_a_guess_are_named(tmp_path):
    answer = json.loads(fit(JOB, tmp_path, "--json").stdout)
    marked = [(at + 1, *line.partition("# ")[2].split()) for at, line in enumerate(JOB.splitlines()) if "#" in line]
    assert [(each["own"]["line"], each["decides"], each["basis"]) for each in answer["guesses"]] == marked
    assert answer["notes"][0].startswith(
        "A shape at train.py:10, train.py:11, train.py:24, train.py:26, train.py:34 rested"
    )
    assert "taken to be even" in answer["notes"][0]


@pytest.mark.parametrize("use", ["counts.nonzero()", "torch.empty(counts[0].item() * 64, device='cuda')"])
def test_a_shape_that_rests_on_integers_that_nothing_is_known_of_leaves_no_verdict(tmp_path, use):
    script = "import torch\ncounts = torch.empty(8, dtype=torch.long, device='cuda')\n" + use
    assert "a shape at train.py:3 rested on the result of a kernel" in fit(script, tmp_path, status=2).stderr


def test_weights_that_were_too_large_to_keep_are_not_taken_for_data(tmp_path):
    script = """import torch
moved, loaded = torch.nn.Linear(1024, 1024).cuda(), torch.nn.Linear(1024, 1024, device="cuda")
loaded.load_state_dict({"weight": torch.ones(1024, 1024), "bias": torch.ones(1024)})
for weight in moved.weight.data, loaded.weight:
    (weight > 0.5).nonzero()
"""
    answer = json.loads(fit(script, tmp_path, "--json", MOONPOOL_FAKE_VALUE_BYTES=str(3 << 20)).stdout)
    assert [(each["own"]["line"], each["basis"]) for each in answer["guesses"]] == [(5, "threshold")]
