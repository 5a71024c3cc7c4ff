"""`moonpool fit` runs the played ranks that the job's source singles out."""

import json
import sys

import pytest
from jobs import MIB, MOONPOOL, command

from moonpool._fake.ranks import own_work, roster


@pytest.mark.parametrize(
    ("source", "ranks"),
    [
        ("if rank == 5: pass", [5]),
        ("me = dist.get_rank()\nis_judge = me == args['judge']", [9]),
        ("if int(os.environ['RANK']) in (3, 7) and step % 10 == 0: pass", [3]),
        ("if self.global_rank == self.world_size - 2: pass", [62]),
        ("if 16 <= rank < 24: pass", [16]),
        ("if local_rank == 0 and rank != 0: pass", [8]),
        ("if node_rank == 2: pass\nif rank % 8 == 3: pass", [16, 3]),
        ("if rank == 0 or local_rank in [-1, 0]: pass\nif rank == world_size - 1: pass", []),
        ("assert rank != 5\nif rank == 64 or rank == source or rank // 0 == 1: pass", []),
        ("if adapter['rank'] == 4: pass", []),
    ],
)
def test_a_test_on_the_rank_names_the_first_that_differs_from_those_that_run(tmp_path, monkeypatch, source, ranks):
    (tmp_path / "job.py").write_text(source)
    sent, names = [], {"args": {"judge": 9}, "adapter": {"rank": 16}}
    monkeypatch.setattr(own_work.reports, "send", lambda _, peer, **__: sent.append(peer))
    own_work._look_in(str(tmp_path / "job.py"), names, roster.Plan(8, 8, {0: 0, 63: 0}, False))
    assert sent == ranks


JOB = """import argparse, os, torch
def main(args):
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    model = torch.nn.Linear(8, 8, device="cuda")
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        if rank == args.judge:
            torch.empty(3000 << 18, device="cuda")
        model(torch.ones(8, device="cuda")).sum().backward()
        optimizer.step()
main(argparse.Namespace(judge=5))
"""


def fit(folder, *options):
    (folder / "job.py").write_text(JOB)
    words = "--card=4xh100", "--nnodes=4", "--overhead=0", "--json", *options, "--", sys.executable, "job.py"
    return json.loads(command(MOONPOOL, "fit", *words, cwd=folder).stdout)


@pytest.mark.slow
def test_the_rank_that_has_work_of_its_own_is_run(tmp_path):
    answer = fit(tmp_path)
    assert (answer["ranks_run"], answer["rank"], answer["ranks_unseen"]) == ([0, 5, 15], 5, None)
    assert answer["needed_bytes"] / MIB == pytest.approx(3000, abs=100)


@pytest.mark.slow
def test_the_verdict_names_it_if_the_chosen_ranks_leave_it_out(tmp_path):
    assert fit(tmp_path, "--ranks=15")["ranks_unseen"] == "rank 5, which job.py:8 singles out"
