"""`moonpool fit` names the lines at which a shape or a branch rested on a guess, and no others."""

import json
import sys

import pytest
from jobs import MIB, MOONPOOL, command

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
    scores[(scores[:, 0] > scores[:, 1]).cpu()]  # shape threshold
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


PSEUDO_LABELS = """import torch
model = torch.nn.Linear(64, 8, device="cuda")
x = torch.ones(1000, 64, device="cuda")
confidence, labels = model(x).softmax(-1).max(-1)
def block(rows):
    return torch.empty(rows, 1 << 18, device="cuda")  # a MiB for each
"""


def test_every_item_passes_a_threshold_on_the_weights_but_not_one_on_chance_or_a_table_of_routes(tmp_path):
    script = """mask = confidence > 0.95
block(len(x[mask]))
assert len(labels[mask]) == mask.sum() == 1000
assert len((torch.rand(1000, 1000, device="cuda") < 0.15).nonzero()) < 200_000
assert len((torch.zeros(1000, 8, device="cuda").scatter(1, labels[:, None], confidence[:, None]) > 0).nonzero()) == 1000
# What a classifier does with its hits makes no shape.
hits, correct, kept = confidence > 0.5, 0, []
correct += (hits == (x[:, 0] > 0)).sum().item()
total = torch.tensor([correct, len(x)], device="cuda")
print(torch.tensor(correct / len(x)).cuda(), hits.long().unique(), torch.bincount(hits.long(), minlength=2))
kept.append(hits.cpu())
print(torch.cat(kept).numpy().mean(), torch.tensor(hits.tolist()), torch.from_numpy(hits.cpu().numpy()).cuda())
"""
    answer = json.loads(fit(PSEUDO_LABELS + script, tmp_path, "--json", "--overhead=0").stdout)
    assert answer["needed_bytes"] / MIB == pytest.approx(1000, abs=40)
    assert answer["notes"][0].startswith("Every item was taken to pass the threshold for the selection at train.py:8")


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("block((confidence > 0.95).sum().item())", "train.py:7 rested on how many guessed values pass"),
        pytest.param("x[(confidence > 0.95).cpu()]", "train.py:7 rested on how many", marks=pytest.mark.slow),
        pytest.param(
            "while x.numel():\n    x = x[model(x)[:, 0] > 0.9]", "number of turns of a loop", marks=pytest.mark.slow
        ),
        pytest.param(
            "mask = confidence > 0.95\nassert mask.sum().item() == len(x[mask])",
            "let every item pass the threshold at train.py:8",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_selection_that_the_host_has_counted_leaves_no_verdict(tmp_path, script, words):
    assert words in " ".join(fit(PSEUDO_LABELS + script, tmp_path, status=2).stderr.split())


def test_weights_that_were_too_large_to_keep_are_not_taken_for_data(tmp_path):
    script = """import torch
moved, loaded = torch.nn.Linear(1024, 1024).cuda(), torch.nn.Linear(1024, 1024, device="cuda")
loaded.load_state_dict({"weight": torch.ones(1024, 1024), "bias": torch.ones(1024)})
for weight in moved.weight.data, loaded.weight:
    (weight > 0.5).nonzero()
"""
    answer = json.loads(fit(script, tmp_path, "--json", MOONPOOL_FAKE_VALUE_BYTES=str(3 << 20)).stdout)
    assert [(each["own"]["line"], each["basis"]) for each in answer["guesses"]] == [(5, "threshold")]
