"""`moonpool fit` on jobs of several machines. spec/lua/fit/ranks_spec.lua has the choice of ranks."""

import json
import select
import socket
import sys
from pathlib import Path

import pytest
from jobs import MIB, MOONPOOL, command

JOB = str(Path(__file__).with_name("parallel.py"))
TORCHRUN = sys.executable, "-m", "torch.distributed.run"
PARAMETERS = 8 * 6 * 2048 * 2048  # of the network in that file


def fit(*words, cwd, status=0, **variables):
    return json.loads(command(MOONPOOL, "fit", "--json", *words, cwd=cwd, status=status, **variables).stdout)


@pytest.fixture
def port():
    """That of a real job, which nothing may contact."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]
        assert not select.select([listener], [], [], 0)[0], "the job connected to the address that it names"


def test_played_ranks_answer_and_the_named_master_is_left_alone(tmp_path, port):
    """The job asserts each collective's result. Only the script says how large it is."""
    layout = f"--nproc_per_node 4 --node-rank 2 --master-addr 127.0.0.1 --master-port {port}"
    (tmp_path / "job.sh").write_text(f"PET_NNODES=4 {' '.join(TORCHRUN)} {layout} {JOB} played --bound --tcp")
    answer = fit("--card=h100", "--", "sh", "job.sh", cwd=tmp_path, NAMED_PORT=str(port))
    assert answer["fits"] and answer["ranks_unseen"] is None
    assert (answer["world_size"], answer["machines"], answer["ranks_run"]) == (16, 4, [0, 15])


def beside_all_ranks(job, machines, per_machine, cwd):
    words = f"--card={per_machine}xh100", f"--nnodes={machines}"
    played = fit(*words, *["--ranks=3"] * (machines * per_machine == 4), "--", sys.executable, JOB, *job, cwd=cwd)
    whole = fit(*words, "--ranks=all", "--", sys.executable, JOB, *job, cwd=cwd)
    assert len(played["ranks_run"]) < len(whole["ranks_run"]) == played["world_size"] == machines * per_machine
    assert played["overhead"] == whole["overhead"] and played["ranks_unseen"] is None
    assert played["needed_bytes"] == pytest.approx(whole["needed_bytes"], rel=0.01)
    assert played["pytorch"]["needed_bytes"] == pytest.approx(whole["pytorch"]["needed_bytes"], rel=0.02)
    return played


@pytest.mark.slow
def test_ddp_needs_what_all_ranks_do(tmp_path):
    assert beside_all_ranks(["ddp"], 2, 2, tmp_path)["kinds"]["parameters"] == 4 * PARAMETERS


@pytest.mark.slow
def test_fsdp2_and_its_checkpoints_need_what_all_ranks_do(tmp_path):
    assert beside_all_ranks(["fsdp2"], 2, 2, tmp_path)["kinds_after_step"]["parameters"] == 4 * PARAMETERS / 4


@pytest.mark.slow
def test_tensor_parallelism_needs_what_all_ranks_do(tmp_path):
    answer = beside_all_ranks(["tensor_parallel", "--bound"], 2, 2, tmp_path)
    assert answer["kinds_after_step"]["parameters"] == 4 * PARAMETERS / 4


@pytest.mark.slow
def test_a_pipeline_is_judged_by_its_largest_stage(tmp_path):
    answer = beside_all_ranks(["pipeline"], 3, 3, tmp_path)
    assert answer["ranks_run"] == [0, 2, 3, 5, 6, 8] and answer["rank"] in (3, 5)
    assert answer["kinds_after_step"]["parameters"] == pytest.approx(4 * PARAMETERS * 6 / 8 / 3, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_needs_what_all_ranks_do(tmp_path, stage):
    """Bytes for each parameter, as in the ZeRO paper: 2 for it and 2 for its gradient, and 12 of the optimiser's."""
    pytest.importorskip("deepspeed")
    kinds = beside_all_ranks(["zero", stage], 2, 2, tmp_path)["kinds_after_step"]
    assert kinds["parameters"] == 2 * PARAMETERS / (4 if stage == 3 else 1)
    assert kinds["optimizer"] == pytest.approx(12 * PARAMETERS / 4, rel=0.01)
    assert kinds["gradients"] >= 2 * PARAMETERS / 4 and kinds.get("other", 0) < 100 * MIB


@pytest.mark.slow
def test_ranks_of_another_group_are_run(tmp_path):
    answer = fit("--card=4xh100", "--nnodes=4", "--", sys.executable, JOB, "roles", cwd=tmp_path)
    assert answer["rank"] == 4 and answer["needed_bytes"] - answer["overhead_bytes"] >= 1024 * MIB


@pytest.mark.slow
def test_the_verdict_says_that_chosen_ranks_leave_a_kind_out(tmp_path):
    words = "--card=4xh100", "--nnodes=4", "--ranks=15", "--", sys.executable, JOB, "roles"
    verdict = " ".join(command(MOONPOOL, "fit", *words, cwd=tmp_path).stdout.split()).partition(". ")[0]
    assert "16 x h100" in verdict and "ranks 0 and 15 stood for the rest, and fit did not see rank 4" in verdict


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "--nnodes=3:5 --nproc-per-node=gpu --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:{} --rdzv-id=1",
        "--nnodes 3 --nproc-per-node 2 --rdzv-backend etcd-v2 --rdzv-endpoint 127.0.0.1:{}",
        "--nnode 3 --nproc_per_node 2 --node_rank 1 --master_addr localhost --master_port {} --run-path",
    ],
)
def test_torchrun_makes_no_rendezvous(tmp_path, port, options):
    answer = fit("--card=2xh100", "--", *TORCHRUN, *options.format(port).split(), JOB, "hello", cwd=tmp_path)
    assert (answer["world_size"], answer["ranks_run"]) == (6, [0, 5])


@pytest.mark.slow
def test_a_job_of_one_machine_joins_no_other(tmp_path, port):
    options = "--nproc-per-node=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}"
    assert fit("--card=h100", "--", *TORCHRUN, *options, JOB, "hello", cwd=tmp_path)["ranks_run"] == [0, 1]


@pytest.mark.slow
def test_accelerate_is_followed(tmp_path, port):
    pytest.importorskip("accelerate")
    options = f"--multi_gpu --num_machines 4 --num_processes 16 --main_process_ip 127.0.0.1 --main_process_port {port}"
    launcher = sys.executable, "-m", "accelerate.commands.launch", "--machine_rank=0", *options.split()
    assert fit("--card=h100", "--", *launcher, JOB, "hello", cwd=tmp_path)["ranks_run"] == [0, 15]


@pytest.mark.slow
def test_deepspeed_reads_its_host_file_and_reaches_no_host(tmp_path, port):
    pytest.importorskip("deepspeed")
    (tmp_path / "hosts").write_text("127.0.0.1 slots=4\nlocalhost slots=4\n")
    options = "--hostfile=hosts", f"--ssh_port={port}", "--master_addr=127.0.0.1", f"--master_port={port}"
    launcher = sys.executable, "-m", "deepspeed.launcher.runner", *options
    assert fit("--card=h100", "--", *launcher, JOB, "hello", cwd=tmp_path)["ranks_run"] == [0, 7]


@pytest.mark.slow
def test_a_batch_script_for_slurm_may_start_torchrun(tmp_path, port):
    (tmp_path / "job.sbatch").write_text(
        'head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)\n'
        f"srun -N $SLURM_NNODES --ntasks-per-node 1 {' '.join(TORCHRUN)} --nnodes $SLURM_NNODES --nproc-per-node 8 "
        f"--rdzv-backend c10d --rdzv-endpoint $head:{port} {JOB} hello"
    )
    assert fit("--card=h100", "--nnodes=16", "--", "sh", "job.sbatch", cwd=tmp_path)["ranks_run"] == [0, 127]
