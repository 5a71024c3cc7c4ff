"""A guess ends no loop early. Where that cannot be helped it is reported, and `fit` gives no verdict."""

import itertools
import json
import math
import sys
import weakref

import pytest
import torch
from jobs import MIB, MOONPOOL, command, on_moonpool
from torch import nn

from moonpool._fake.guesses import reads

TURNS = 12
is_exact = pytest.mark.skipif(sys.version_info < (3, 11), reason="Python 3.10 does not say where in a line it is")


def score(*sizes):
    """What a layer gives. Its sigmoid is over a half."""
    *rows, width = sizes or (1,)
    return nn.Linear(8, width, device="cuda")(torch.ones(*rows, 8, device="cuda"))


def gate():
    return score().sigmoid()


# Each of these calls `turn` TURNS times, unless a guess ends it.


def breaks(turn):
    for _ in range(TURNS):
        turn()
        if gate() > 0.5:
            break


def returns(turn):
    for at in range(TURNS):
        turn()
        if at > 1 and (gate() > 0.5).item():
            return at
    return None


def goes_on_only_if(turn):
    for _ in range(TURNS):
        turn()
        if not gate() > 0.5:
            continue
        break


def has_a_flag(turn):
    done, at = False, 0
    while not done and at < TURNS:
        turn()
        done = bool(gate() > 0.5)
        at += 1


def sets_a_flag(turn):
    done, at = False, 0
    while not done:
        turn()
        at += 1
        if gate().item() > 0.5:
            done = True
        if at == TURNS:
            done = True


def counts_for_itself(turn):
    kept = []
    while True:
        kept.append(turn())
        if gate().data > 0.5:
            break
        elif len(kept) == TURNS:
            break


def has_both_in_one_test(turn):
    for at in itertools.count(1):
        turn()
        if at > 2 and (gate() > 0.5 or at >= TURNS):
            break


def waits_for_all(turn):
    finished = torch.zeros(4, dtype=torch.bool, device="cuda")
    for _ in range(TURNS):
        turn()
        finished |= score(4, 1).sigmoid().squeeze(1) > 0.5
        if finished.all():
            break


def has_its_limit_in_a_tensor(turn):
    finished, length = torch.zeros(4, dtype=torch.bool, device="cuda"), torch.zeros(4, device="cuda").long()
    while not finished.all():
        turn()
        length += 1
        finished = (score(4, 1).sigmoid().squeeze(1) > 0.5) | (length >= TURNS)


def converges(turn, tolerance=1e-4):
    last = score(8)
    for _ in range(TURNS):
        turn()
        error = (score(8) - last).abs().max().item()
        with torch.no_grad():
            if error / 2 < tolerance * 10:
                break


def has_converged_at_once(turn):
    error, at = (score() - score()).abs().item(), 0
    while error > 1e-6 and at < TURNS:
        turn()
        error, at = float((score() - score()).abs()), at + 1


def is_close(turn):
    for _ in range(TURNS):
        turn()
        if torch.allclose(score(8), score(8)) or torch.equal(score(8), score(8)):
            break


def chooses_to_halt(turn):
    halt = score(2).argmax().item()
    for _ in range(TURNS):
        turn()
        if score(2).argmax().item() == halt:
            break


class Halting(nn.Module):
    threshold = 0.5

    def forward(self):
        self.has_halted = gate().item() > self.threshold
        return None, self.has_halted

    def is_done(self):
        if gate() > self.threshold:
            return True
        return False


def asks_a_method(turn):
    cell = Halting()
    for _ in range(TURNS):
        turn()
        if cell.is_done():
            break


def looks_at_an_attribute(turn):
    cell = Halting()
    for _ in range(TURNS):
        turn()
        cell()
        if cell.has_halted:
            break


def unpacks(turn):
    for _ in range(TURNS):
        turn()
        _, done = Halting()()
        if done:
            break


def accuracy():
    return (score(64, 8).argmax(-1) == 3).float().mean().item()


def loses_patience(turn):
    best, waited = 0.0, 0
    for _ in range(TURNS):
        turn()
        if (now := accuracy()) > best:
            best, waited = now, 0
        else:
            waited += 1
        if waited >= 2:
            break


def counts_strikes(turn):
    strikes = 0
    for _ in range(TURNS):
        turn()
        if gate() > 0.5:
            strikes += 1
        if strikes == 3:
            break


def has_a_least_length(turn):
    for at in range(TURNS):
        turn()
        if gate() > 0.5:
            print("It would stop.")
            if at > 3:
                break


def skips_the_other_turns(turn):
    halted = False
    for _ in range(TURNS):
        if halted:
            continue
        turn()
        halted = gate().item() > 0.5


def works_until_it_halts(turn):
    halted = False
    for _ in range(TURNS):
        if not halted:
            turn()
            if gate() > 0.5:
                halted = True


class Stopper:
    def __init__(self):
        self.best, self.waited, self.stops = -1.0, 0, False

    def __call__(self, metric):
        if metric < self.best + 0.001:
            self.waited += 1
            if self.waited >= 2:
                self.stops = True
        else:
            self.best = metric
            self.waited = 0


def has_a_stopper(turn):
    stopper = Stopper()
    for _ in range(TURNS):
        turn()
        stopper(accuracy())
        if stopper.stops:
            break


def runs_out_of_rows(turn):
    rows = score(4, 8)
    for _ in range(TURNS):
        turn()
        rows = rows[rows[:, 0].sigmoid() < 0.5]
        if len(rows) == 0:
            break


KEPT_GOING = [
    *(breaks, returns, goes_on_only_if, has_a_flag, sets_a_flag, counts_for_itself, has_both_in_one_test),
    *(waits_for_all, has_its_limit_in_a_tensor, converges, has_converged_at_once, is_close, chooses_to_halt),
    *(asks_a_method, looks_at_an_attribute, unpacks, loses_patience, has_a_stopper, counts_strikes, runs_out_of_rows),
    *(has_a_least_length, skips_the_other_turns, works_until_it_halts),
]


def has_no_limit(turn):
    while True:
        turn()
        if gate() > 0.5:
            break


def never_converges(turn):
    while score().item() > 1e-6:
        turn()


def goes_through_numpy(turn):
    for _ in range(TURNS):
        turn()
        if gate().detach().cpu().numpy()[0] > 0.5:
            break


def goes_through_a_list(turn):
    done = [False]
    while not all(done):
        turn()
        done = [each > 0.5 for each in gate().tolist()]


def goes_through_a_function(turn):
    for _ in range(TURNS):
        turn()
        if math.tanh(gate().item()) > 0.1:
            return


def adds_up_its_metric(turn):
    best, best_at = -1, 0
    for at in range(TURNS):
        turn()
        right = 0
        for _ in range(2):
            right += (score(64, 8).argmax(-1) == 3).sum().item()
        if right > best:
            best = right
            best_at = at
        if at - best_at > 2:
            break


def searches_along_a_line(_):
    layer = nn.Linear(8, 8, device="cuda")

    def loss():
        (made := layer(torch.ones(8, device="cuda")).mean()).backward()
        return made

    torch.optim.LBFGS(layer.parameters(), line_search_fn="strong_wolfe").step(loss)


ENDED = [
    *(has_no_limit, never_converges, goes_through_numpy, goes_through_a_list, goes_through_a_function),
    *(adds_up_its_metric, searches_along_a_line),
]


def guards(turn):
    for _ in range(TURNS):
        loss = score(8).mean()
        if not loss.isfinite() or math.isnan(loss.item()) or loss.item() > 100:
            break
        for _ in range(3):  # It tries again until the result is finite.
            turn()
            if score(8).isfinite().all():
                break


def skips_bad_steps(train):
    taken = 0
    while True:
        if (loss := score(8).mean().item()) > 100:
            continue
        if loss < 50:
            train()
            taken += 1
            if taken == TURNS or loss < 1e-3:
                break


def only_logs(turn):
    losses, best = [], math.inf
    for _ in itertools.count():
        turn()
        losses.append(loss := score(8).mean().item())
        if loss < best:
            best = loss
        if len(losses) == TURNS:
            break


def reaches_its_limit(turn):
    for _ in range(TURNS):
        turn()
        if gate().tolist()[0] > 0.99:
            break


def generates(turn):
    tokens = []
    while True:
        turn()
        tokens += score(1, 4096).argmax(-1).tolist()
        if tokens[-1] == 0 or len(tokens) == TURNS:
            break


LEFT_ALONE = [guards, skips_bad_steps, only_logs, reaches_its_limit, generates]


def outcomes(loops):
    """The turns of each, and what was said of its end."""
    torch.cuda.init()
    found = {}
    for loop in loops:
        said, turns = [], itertools.count()
        reads.watch(said.append)
        loop(turns.__next__)
        found[loop.__name__] = next(turns), {each["decides"] for each in said} & {"loop", "exit"}
        assert sys.gettrace() is None, loop
    return found


@is_exact
@on_moonpool()
def test_a_loop_with_a_limit_runs_to_it():
    found = outcomes(KEPT_GOING)
    assert not {name: each for name, each in found.items() if each != (TURNS, {"loop"})}, found


@on_moonpool()
def test_a_loop_that_a_guess_ends_after_all_is_reported():
    found = outcomes(ENDED if sys.version_info >= (3, 11) else ENDED[2:])
    assert all("exit" in said and turns <= 256 + 1 for turns, said in found.values()), found


@is_exact
@on_moonpool()
def test_guards_and_loops_that_end_for_reasons_of_their_own_are_left_alone():
    found = outcomes(LEFT_ALONE)
    assert all(each == (TURNS, set()) for each in found.values()), found


@is_exact
@on_moonpool()
def test_a_loop_that_trains_needs_no_limit_and_its_variables_are_not_kept_alive():
    layer, said = nn.Linear(8, 8, device="cuda"), []
    optimizer = torch.optim.SGD(layer.parameters())
    reads.watch(said.append)
    with pytest.raises(StopIteration):
        steps, goal = iter(range(300)), 1e-3
        while True:
            next(steps)
            loss = layer(torch.ones(8, device="cuda")).mean()
            if loss.item() < goal:
                break
            loss.backward()
            optimizer.step()
            held = weakref.ref(loss)
            del loss
            assert not held()
    assert [each["decides"] for each in said] == ["branch"]


@on_moonpool()
def test_the_early_stoppers_of_trainer_and_lightning_never_lose_patience():
    from lightning.pytorch.callbacks import EarlyStopping
    from transformers import EarlyStoppingCallback, TrainerControl, TrainerState

    flat, control = accuracy(), TrainerControl()
    of_trainer, of_lightning = EarlyStoppingCallback(1), EarlyStopping("accuracy", mode="max", patience=1)
    settings = type("Settings", (), {"metric_for_best_model": "accuracy", "greater_is_better": True})
    for _ in range(3):
        of_trainer.on_evaluate(settings, TrainerState(best_metric=flat), control, {"eval_accuracy": flat})
        assert not control.should_training_stop
        assert not of_lightning._evaluate_stopping_criteria(torch.tensor(flat))[0]


@is_exact
@pytest.mark.slow
@on_moonpool()
def test_generation_runs_to_its_limit_even_if_a_small_vocabulary_gives_the_last_token():
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(vocab_size=99, n_layer=1, n_embd=8, n_head=1)).cuda().eval()
    prompt, said = torch.ones(1, 4, dtype=torch.long, device="cuda"), []
    last = model(prompt).logits[0, -1:].argmax().item(), score(1, 99).argmax().item()
    reads.watch(said.append)
    for more in {}, {"prompt_lookup_num_tokens": 3}:
        assert model.generate(prompt, max_new_tokens=TURNS, eos_token_id=list(last), **more).shape[1] == 4 + TURNS
    assert {each["decides"] for each in said} & {"loop", "exit"} == {"loop"}


STOP_GATE = """import torch
layer, kept = torch.nn.Linear(8, 1, device="cuda"), []
{}:
    kept.append(torch.empty(256 << 20, dtype=torch.uint8, device="cuda"))
    if layer(torch.ones(8, device="cuda")).sigmoid() > 0.5:
        break
"""


def fit(loop, cwd, status):
    words = "fit", "--json", "--card=8GiB", "--overhead=0", "--", sys.executable, "-c", STOP_GATE.format(loop)
    return json.loads(command(MOONPOOL, *words, cwd=cwd, status=status).stdout)


@is_exact
def test_fit_gives_the_need_of_all_the_turns(tmp_path):
    answer = fit("for _ in range(100)", tmp_path, status=1)
    assert 0 <= answer["needed_bytes"] / MIB - 100 * 256 < 64
    assert any("<string>:5 could have ended was taken to run to its limit" in note for note in answer["notes"])


@pytest.mark.slow
def test_fit_gives_no_verdict_on_a_loop_without_a_limit(tmp_path):
    assert "the number of turns of a loop rested on a guess at <string>:5" in fit("while True", tmp_path, 2)["reason"]
