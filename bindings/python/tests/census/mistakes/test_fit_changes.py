"""The need that `fit` foretells for a change is that of a job which has made it."""

import json
import sys

import pytest
import torch
from advised import changes
from jobs import CHECKOUT, MIB, MOONPOOL, command, run

sys.path.append(str(CHECKOUT / "spec/bench"))
import cure_jobs
import cures


def fit(folder, card_mib, *job, flags=()):
    words = [
        MOONPOOL,
        "fit",
        "--json",
        "--card",
        f"{card_mib}MiB",
        "--overhead",
        "0",
        *flags,
        "--",
        sys.executable,
        *job,
    ]
    return json.loads(command(*words, cwd=folder, status=1).stdout)


def peak_of(**settings):
    cure_jobs.job("gpt", **settings)
    return torch.cuda.max_memory_allocated()


def test_fit_foretells_each_change_and_the_cheapest_that_are_enough(tmp_path):
    """The table is freed before the job ends, and is no activation."""
    settings = {"batch": 4, "length": 512, "steps": 3, "table_mib": 500}
    answer = fit(tmp_path, 1900, cure_jobs.__file__, "gpt", json.dumps(settings))
    listed = {change["change"]: change for change in answer["changes"]}
    batch = listed["smaller_batch"]
    for change, mend in (listed["checkpointing"], {"checkpointing": True}), (batch, {"batch": batch["batch"]}):
        peak = run(peak_of, "default", 4096, settings | mend, has_values=False)
        assert change["needed_bytes"] == pytest.approx(peak, rel=0.05)
    cheapest = {key: value for change in answer["combination"]["changes"] for key, value in cures.made(change).items()}
    assert run(peak_of, "default", 1900, settings | cheapest, has_values=False)


def finishes(name, settings):
    try:
        cure_jobs.job(name, **settings)
    except torch.OutOfMemoryError:
        return False
    return True


@pytest.mark.parametrize(
    ("change", "card_mib", "name", "settings"),
    [
        ("no_grad", 1024, "infer", {}),
        pytest.param("traceback", 1100, "retry", {}, marks=pytest.mark.slow),
        pytest.param("retained_graph", 1100, "train", {"retained_graph": False}, marks=pytest.mark.slow),
        pytest.param(
            "unused_gradients", 1400, "train", {"teaches": True, "unused_gradients": False}, marks=pytest.mark.slow
        ),
    ],
)
def test_fit_measures_a_change_that_no_trace_can_show(tmp_path, change, card_mib, name, settings):
    cheapest = fit(tmp_path, card_mib, cure_jobs.__file__, name, json.dumps(settings))["combination"]
    assert changes(cheapest) == [change]
    mended, need_mib = {"name": name, "settings": settings | {change: True}}, cheapest["needed_bytes"] / MIB
    for share in (1.05, 0.95) if change != "traceback" else (1.05,):  # On a smaller card, its first attempt is shorter.
        assert run(finishes, "default", int(share * need_mib), mended, has_values=False, MOONPOOL_OUT="none") == (
            share > 1
        )


@pytest.mark.slow
def test_fit_cuts_a_batch_no_further_than_it_must(tmp_path):
    """A sample takes 400 MiB."""
    job = (
        "import torch; torch.nn.Linear(1024, 1024).cuda()(torch.empty(3, 51200, 1024, device='cuda')).sum().backward()"
    )
    assert [c["batch"] for c in fit(tmp_path, 1000, "-c", job)["changes"] if c["change"] == "smaller_batch"] == [2]


@pytest.mark.slow
def test_fit_measures_the_tiling_of_a_vae_that_is_used_as_soon_as_it_is_made(tmp_path):
    """The stand-in has Diffusers' path and flag."""
    package = tmp_path / "diffusers/models/autoencoders"
    package.mkdir(parents=True)
    (package / "vae.py").write_text(
        "from torch import nn\n"
        "class Vae(nn.Sequential):\n"
        "    def __init__(self):\n"
        "        super().__init__(*(nn.Conv2d(*ends, 1, device='cuda') for ends in [(4, 128), (128, 128), (128, 3)]))\n"
        "        self.use_tiling = False\n"
        "    def decode(self, x):\n"
        "        return [self(tile) for tile in x.chunk(8, 2)] if self.use_tiling else self(x)\n"
    )
    (tmp_path / "job.py").write_text(
        "import torch\n"
        "from diffusers.models.autoencoders.vae import Vae\n"
        "x = torch.empty(1, 4, 1024, 1024, device='cuda')\n"
        "with torch.no_grad(): Vae().decode(x)\n"
    )
    (tmp_path / "diffusers/__init__.py").touch()
    assert changes(fit(tmp_path, 600, "job.py")["combination"]) == ["tiling"]


def test_fit_knows_a_policys_own_mistakes(tmp_path):
    entry = "{ change = 'replay_buffer', tag = 'replay', advice = 'Set buffer=cpu.', keeps = 0.25 }"
    (tmp_path / "team.lua").write_text(f"return {{ mistakes = {{ {entry} }} }}")
    job = "import torch, moonpool\nwith moonpool.tag('replay'): kept = torch.empty(100 << 20, device='cuda')"
    cheapest = fit(tmp_path, 200, "-c", job, flags=["--mistakes", "./team.lua"])["combination"]
    assert changes(cheapest) == ["replay_buffer"] and cheapest["needed_bytes"] == pytest.approx(100 * MIB, rel=0.05)
    refusal = command(MOONPOOL, "fit", "--card", "l4", "--mistakes", "default", "--", "true", cwd=tmp_path, status=2)
    assert "has no mistakes" in refusal.stderr


@pytest.mark.slow
def test_a_generators_graph_shrinks_with_the_batch(tmp_path):
    (tmp_path / "job.py").write_text(
        "import sys, torch\n"
        "from torch import nn\n"
        "make, judge = (nn.Sequential(*(nn.Linear(256, 256) for _ in range(n))).cuda() for n in (40, 4))\n"
        "optimizers = [torch.optim.SGD(model.parameters()) for model in (judge, make)]\n"
        "for _ in range(4):\n"
        "    made = make(torch.empty(int(sys.argv[1]), 256, device='cuda'))\n"
        "    (judge(made.detach()).sum() - judge(torch.ones_like(made)).sum()).backward(); optimizers[0].step()\n"
        "    judge(made).sum().backward(); optimizers[1].step()\n"
    )
    [change] = [each for each in fit(tmp_path, 1000, "job.py", "32768")["changes"] if "batch" in each]
    rerun = fit(tmp_path, 200, "job.py", str(change["batch"]))
    assert change["needed_bytes"] == pytest.approx(rerun["needed_bytes"], rel=0.05)


@pytest.mark.slow
def test_growth_that_was_projected_is_a_leak_however_little_was_seen(tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch\n"
        "model, kept = torch.nn.Linear(4096, 4096).cuda(), []\n"
        "optimizer = torch.optim.Adam(model.parameters())\n"
        "for x in torch.utils.data.DataLoader(range(100_000)):\n"
        "    y = model(torch.empty(4, 4096, device='cuda'))\n"
        "    y.sum().backward(); optimizer.step(); optimizer.zero_grad(); kept.append(y.detach())\n"
    )
    answer = fit(tmp_path, 1024, "job.py")
    assert changes(answer) == changes(answer["combination"]) == ["leak"]
