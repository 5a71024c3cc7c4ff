"""Several PyTorch processes on one fake card."""

import gc
import json
import os
import re
import runpy
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from jobs import CHECKOUT, MIB, MOONPOOL, alloc, command, run

import moonpool

DEMO = CHECKOUT / "docs/demo"


def on_one_card(policy="default", card_mib=1000, **variables):
    """The function has not started CUDA, so it can fork its neighbours."""

    def decorate(function):
        def test(tmp_path_factory):
            sockets = str(tmp_path_factory.mktemp("s"))
            run(
                function, policy, card_mib, MOONPOOL_FAKE_JOB=str(time.time_ns()), MOONPOOL_SOCKETS=sockets, **variables
            )

        test.__name__, test.job = function.__name__, function
        return test

    return decorate


class Neighbour:
    """It runs a generator, up to its next yield at each call."""

    def __init__(self, steps, policy=None, **variables):
        context = torch.multiprocessing.get_context("fork")
        self.pipe, theirs = context.Pipe()

        def serve():
            os.environ.update(variables)
            if policy:
                moonpool.install(policy)
            work = steps()
            while theirs.recv():
                theirs.send(next(work))

        self.process = context.Process(target=serve, daemon=True)
        self.process.start()
        theirs.close()

    def __call__(self):
        self.pipe.send(True)
        return self.pipe.recv()


def caches(live_mib=0, idle_mib=600):
    kept = alloc(live_mib)
    alloc(idle_mib)
    while kept is not None:
        yield torch.cuda.memory_reserved()


def holds():
    yield from caches(600, 0)


def moonpool_says(*words):
    return command(MOONPOOL, *words, cwd=".", MOONPOOL_SOCKETS=os.environ["MOONPOOL_SOCKETS"]).stdout


def oom(mib):
    with pytest.raises(torch.OutOfMemoryError) as error:
        alloc(mib)
    return str(error.value)


@on_one_card(MOONPOOL_FAKE_CONTEXT_BYTES=str(50 * MIB))
def test_the_message_why_and_top_say_who_has_the_card():
    job = Neighbour(lambda: caches(100, 400))
    stranger = Neighbour(lambda: caches(60, 0), MOONPOOL_SOCKETS="none")
    job(), stranger()
    message = oom(500)
    name = Path("/proc/self/comm").read_text().strip()
    assert (
        f"Process {job.process.pid} ({name}, a moonpool job) held 550.00 MiB, of which 400.00 MiB was idle" in message
    )
    assert f"Process {stranger.process.pid} ({name}) held 110.00 MiB." in message
    assert "This process held 50.00 MiB outside" in message and "--policy share" in message

    dump = message.partition("`moonpool why` on ")[2]
    why = json.loads(moonpool_says("why", "--json", dump))
    [row] = [row for row in json.loads(moonpool_says("top", "--json")) if row["pid"] == os.getpid()]
    for said in why, row:
        others = [(other["pid"], other["bytes"], other["idle_bytes"]) for other in said["processes"]]
        assert others == [(job.process.pid, 550 * MIB, 400 * MIB), (stranger.process.pid, 110 * MIB, None)]
        assert said["outside_bytes"] == 50 * MIB
    assert why["share_would_help"] and f"Process {stranger.process.pid} " in moonpool_says("why", dump)
    assert re.search(rf"is shared\n(.*\n)+ +{stranger.process.pid} \({name}\) +110", moonpool_says("top"))
    assert f"Process {stranger.process.pid} " in moonpool.report()
    assert "--policy share" not in oom(700)

    for pid in job.process.pid, os.getpid():
        moonpool_says("reload", pid, "share")
    alloc(500)


@on_one_card()
def test_a_job_that_holds_nothing_yet_knows_that_it_is_in_no_container():
    stranger = Neighbour(holds, MOONPOOL_SOCKETS="none")
    stranger()
    message = oom(600)
    assert f"Process {stranger.process.pid} " in message and "container" not in message


@on_one_card("share", MOONPOOL_FAKE_DEVICES="2")
def test_a_card_is_known_by_its_uuid_whatever_its_number():
    same, other = Neighbour(caches, CUDA_VISIBLE_DEVICES="1"), Neighbour(caches, CUDA_VISIBLE_DEVICES="0")
    another_fake = Neighbour(caches, MOONPOOL_FAKE_JOB="1", CUDA_VISIBLE_DEVICES="1")
    same(), other(), another_fake()
    alloc(1000, "cuda:1")
    assert (same(), other(), another_fake()) == (0, 600 * MIB, 600 * MIB)


@on_one_card("share")
def test_a_neighbour_refuses_in_a_capture_and_keeps_its_graphs_pool():
    def captures():
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            alloc(600)
            graph.capture_begin()
            alloc(100).zero_()
            yield None
            graph.capture_end()
        yield None
        graph.replay()
        yield torch.cuda.memory_reserved()

    neighbour = Neighbour(captures)
    neighbour()
    assert "--policy share" not in oom(600)
    neighbour()
    kept = alloc(800)
    assert 100 * MIB <= neighbour() <= 1000 * MIB - kept.nbytes


@on_one_card("share:wait=100")
def test_ctrl_c_ends_a_wait_in_a_backward_pass():
    class Hungry(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.clone())

        @staticmethod
        def backward(context, gradient):
            threading.Timer(1, os.kill, [os.getpid(), signal.SIGINT]).start()
            alloc(600)

    Neighbour(holds)()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        try:
            Hungry.apply(torch.ones(1, device="cuda", requires_grad=True)).backward()
        except torch.OutOfMemoryError:
            time.sleep(1)
    assert moonpool.stats()["num_ooms"] == 0  # It did not wait to the end.


@on_one_card("share:wait=100")
def test_ctrl_c_is_not_lost_in_the_garbage_collection_before_a_wait():
    def collect():
        os.kill(os.getpid(), signal.SIGINT)
        time.sleep(10)

    Neighbour(holds)()
    alloc(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    gc.collect = collect
    with pytest.raises(KeyboardInterrupt):
        try:
            alloc(600)
        except torch.OutOfMemoryError:  # as a search for the batch size would
            for _ in range(500):
                time.sleep(0.01)


@on_one_card("share:wait=1000")
def test_a_convolutions_workspace_is_not_waited_for():
    Neighbour(holds)()
    image = torch.empty(150, 128, 64, 64, dtype=torch.half, device="cuda")  # 150 MiB. The workspace would take 300.
    torch.nn.Conv2d(128, 128, 3, padding=1).cuda().half()(image)
    assert moonpool.stats()["num_ooms"] > 0


@on_one_card("share:wait=100")
def test_two_trainers_that_do_not_fit_together_take_turns():
    steps = torch.multiprocessing.RawArray("l", 2)

    def trains(number):
        model = torch.nn.Sequential(*[torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()) for _ in range(8)])
        optimizer = torch.optim.AdamW(model.cuda().parameters())
        while steps[number] >= 0:
            model(torch.zeros(1 << 17, 64, device="cuda")).sum().backward()  # 17 activations of 32 MiB
            optimizer.step()
            steps[number] += 1
        yield None

    trainers = [Neighbour(lambda number=number: trains(number)) for number in range(2)]
    for turn in range(4):
        trainers[turn % 2].pipe.send(True)
        before = steps[turn % 2]
        while steps[turn % 2] < before + 3:
            assert all(trainer.process.is_alive() for trainer in trainers)
            time.sleep(0.01)


@on_one_card("share:wait=100")
def test_a_rank_stays_out_of_the_way_while_its_neighbour_waits_in_a_collective():
    steps = torch.multiprocessing.RawValue("l")

    def trains():
        while steps.value >= 0:
            alloc(600)
            time.sleep(0.01)
            steps.value += 1
            moonpool.step()
        yield None

    Neighbour(trains, WORLD_SIZE="2").pipe.send(True)
    while steps.value < 2:
        time.sleep(0.01)
    alloc(600)
    before = steps.value
    time.sleep(1.5)  # Its other ranks get their cards a second later.
    assert steps.value == before
    while steps.value == before:
        time.sleep(0.01)


@on_one_card(f"{DEMO}/priority.lua:quiet=0.5", card_mib=24 << 10)
def test_the_manuals_server_has_priority_over_its_batch_job():
    def works():
        sys.argv[1:] = [str(10**9)]
        with open("batches", "w") as sys.stdout:
            yield runpy.run_path(str(DEMO / "batch.py"))

    def await_batches(count):
        while done() < count:
            time.sleep(0.01)

    def done():
        return Path("batches").read_text().count("\n")

    assert (DEMO / "priority.lua").read_text() in (CHECKOUT / "docs/one-card.md").read_text()
    Path("batches").touch()
    batch = Neighbour(works, "share:wait=100")
    batch.pipe.send(True)
    for _ in range(2):
        await_batches(done() + 2)  # The second time, the server has been quiet and has given its cache.
        alloc(16 << 10)
        before = done()
        for _ in range(100):
            alloc(16 << 10)
            time.sleep(0.01)
        assert done() <= before + 1  # It prints after its offer.
    assert moonpool.stats()["num_ooms"] == 0 and batch.process.is_alive()
