"""The callbacks for Hugging Face's Trainer and for Lightning, with their metrics read back from TensorBoard's files."""

import importlib
import pickle
import sys
from pathlib import Path

import pytest
import torch
from jobs import MIB, alloc, on_moonpool, printed, run, why

import moonpool

SLOW_IMPORTS = ["transformers.trainer", "lightning", "pytorch_lightning", "torch.utils.tensorboard"]
WHERE = """return {
  on_step = function(run) mp.metrics { where = mp.name "{run_name} {step} {epoch} {batch} {batch_in_epoch}" } end,
  on_phase = function(run) mp.metrics { phase = run.phase or "none", step = run.step } end,
}"""
LAYER_GB = (512 * 512 + 512) * 4 / 1e9


def listen():
    heard = []
    moonpool.on_metrics(heard.append)
    return lambda key: [(f["step"], f[key]) if key == "phase" else f[key] for f in heard if key in f]


def scalars(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    found = {}
    for path in sorted(Path(folder).rglob("events.out.tfevents.*")):
        events = EventAccumulator(str(path)).Reload()
        for tag in events.Tags()["scalars"]:
            found.setdefault(tag, []).extend((event.step, event.value) for event in events.Scalars(tag))
    return found


class Layer(torch.nn.Module):
    def __init__(self, oom_at=None):
        super().__init__()
        self.layer, self.batches, self.oom_at = torch.nn.Linear(512, 512), 0, oom_at

    def forward(self, x, labels=None):
        self.batches += self.training
        if self.batches == self.oom_at:
            alloc(2000)
        return {"loss": self.layer(x).sum()}


def hugging_face(oom_at=None, **settings):
    """Twelve batches to an epoch, and three to a step."""
    from transformers import Trainer, TrainingArguments

    from moonpool.transformers import MoonpoolCallback

    rows = [{"x": torch.ones(512), "labels": 0.0}] * 24
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3, "num_train_epochs": 2}
    rest = {"run_name": "tuesday", "report_to": "tensorboard", "logging_steps": 2, "save_strategy": "no", **settings}
    arguments = TrainingArguments("out", disable_tqdm=True, **sizes, **rest)
    return Trainer(Layer(oom_at), arguments, train_dataset=rows, eval_dataset=rows[:4], callbacks=[MoonpoolCallback()])


@on_moonpool(WHERE)
def test_hugging_faces_trainer_passes_on_its_run_its_steps_and_its_phases():
    heard = listen()
    hugging_face(eval_strategy="epoch").train()
    assert heard("where") == [f"tuesday {n + 1} {n // 4} {n + 1} {n % 4 + 1}" for n in range(8)]
    assert heard("phase") == [(0, "train"), (4, "eval"), (4, "train"), (8, "eval"), (8, "train"), (8, "none")]


@on_moonpool()
def test_hugging_faces_trainer_logs_defaults_metrics_beside_its_loss():
    trainer = hugging_face()
    moonpool.on_metrics(None)  # It is not the trainer's function that this removes.
    trainer.train()
    logged = scalars("out")
    held = logged["train/memory/current_allocated_mem"]
    assert [step for step, _ in held] == [step for step, _ in logged["train/loss"]] == [2, 4, 6, 8]
    assert held[-1][1] == pytest.approx(trainer.state.log_history[-2]["memory/current_allocated_mem"])
    assert held[-1][1] > 3 * LAYER_GB  # with Adam's two
    assert "train/step" not in logged and "train/device" not in logged


@on_moonpool(WHERE)
def test_hugging_faces_trainer_passes_on_its_progress_when_it_resumes():
    hugging_face(save_strategy="steps", save_steps=6).train()
    heard = listen()
    hugging_face().train("out/checkpoint-6")
    assert heard("where") == ["tuesday 9 1 7 3", "tuesday 10 1 8 4"]


@on_moonpool()
def test_hugging_faces_trainer_gets_the_dump_in_its_folder():
    with pytest.raises(torch.OutOfMemoryError, match=f"{Path.cwd()}/out/tuesday/torch_traces/rank0_oom_snapshot"):
        hugging_face(oom_at=8).train()
    assert why()["step"] == 2 and Path("out/tuesday/torch_traces/rank0_oom_snapshot.pickle").exists()


@on_moonpool()
def test_hugging_faces_trainer_keeps_the_metrics_from_its_model_card_and_spares_other_callbacks():
    from transformers import TrainerCallback

    class Printing(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            print(logs["epoch"], [logs[key] for key in ("loss", "eval_loss") if key in logs] or logs["train_loss"])

    trainer = hugging_face(eval_strategy="epoch", logging_steps=500)
    trainer.add_callback(Printing())
    trainer.train()
    assert not any("memory" in str(entry) for entry in trainer.state.log_history if "eval_loss" in entry)
    assert [step for step, _ in scalars("out")["train/memory/current_allocated_mem"]] == [4, 8]


@on_moonpool()
def test_hugging_faces_trainer_calls_each_on_log_once_with_the_metrics_and_prints_and_returns_none():
    from transformers import TrainerCallback
    from transformers.integrations import TensorBoardCallback

    heard = {"own": [], "derived": []}

    class Own(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            heard["own"].append((state.global_step, "loss" in logs, "memory/peak_allocated_mem" in logs))
            logs["mine"] = 1

    class Derived(TensorBoardCallback):
        def on_log(self, args, state, control, logs, **more):
            heard["derived"].append((state.global_step, "loss" in logs, "memory/peak_allocated_mem" in logs))

    trainer = hugging_face(logging_steps=3)
    trainer.add_callback(Own())
    trainer.add_callback(Derived())
    returned = trainer.train().metrics
    sys.stdout.flush()
    assert heard["own"] == heard["derived"] == [(3, True, True), (6, True, True), (8, False, True)]
    assert returned["mine"] == 1 and "memory/" not in str(returned) + printed() and "train_loss" in printed()


@on_moonpool()
def test_hugging_faces_trainer_raises_the_error_of_an_on_log():
    from transformers import TrainerCallback

    class Failing(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "memory/peak_allocated_mem" in logs:
                raise KeyError("misspelt")

    trainer = hugging_face()
    trainer.add_callback(Failing())
    with pytest.raises(KeyError, match="misspelt"):
        trainer.train()


@on_moonpool()
def test_after_hugging_faces_trainer_has_failed_optimisers_end_steps_again_and_its_name_is_not_the_next_ones():
    with pytest.raises(torch.OutOfMemoryError):
        hugging_face(oom_at=4).train()
    optimizer = torch.optim.SGD([alloc(1).float().requires_grad_()])
    optimizer.step()
    assert moonpool.snapshot()["moonpool"]["run"]["step"] == 2
    hugging_face(run_name=None).train()
    optimizer.step()
    now = moonpool.snapshot()["moonpool"]["run"]
    assert now["step"] == 2 + 8 + 1 and now["run_name"] != "tuesday"


@on_moonpool(MOONPOOL_OUT="mine", MOONPOOL_RUN_NAME="monday")
def test_the_users_folder_and_name_outrank_a_trainers():
    with pytest.raises(torch.OutOfMemoryError, match=f"{Path.cwd()}/mine/monday/torch_traces/"):
        hugging_face(oom_at=1).train()


def lightning(package="lightning.pytorch", oom_at=None, **settings):
    """Ten batches to an epoch, and three to a step, so that the last step has only one."""
    from moonpool.lightning import MoonpoolCallback

    pl = importlib.import_module(package)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Layer(oom_at)

        def training_step(self, batch):
            self.log("loss", 1.0)
            return self.model(batch)["loss"]

        def validation_step(self, batch):
            self.model(batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    batches = torch.utils.data.DataLoader(torch.ones(20, 512), batch_size=2)
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    pl.Trainer(
        accelerator="cuda",
        max_epochs=2,
        accumulate_grad_batches=3,
        log_every_n_steps=2,
        callbacks=[pickle.loads(pickle.dumps(MoonpoolCallback()))],  # ddp_spawn sends it so.
        **{"logger": pl.loggers.TensorBoardLogger("out", name="tuesday"), **quiet, **settings},
    ).fit(Module(), batches, batches)


@on_moonpool(WHERE)
def test_lightning_passes_on_its_run_its_steps_and_its_phases():
    heard = listen()
    lightning()
    assert heard("where") == [f"tuesday {n + 1} {n // 4} {n + 1} {n % 4 + 1}" for n in range(8)]
    checks = [(0, "eval"), (0, "none"), (0, "train"), (4, "eval"), (4, "train"), (8, "eval"), (8, "train"), (8, "none")]
    assert heard("phase") == checks


def logs_beside_the_loss(package):
    lightning(package)
    logged = scalars("out/tuesday/version_0")
    held = logged["memory/current_allocated_mem"]
    assert [step for step, _ in held] == [step for step, _ in logged["loss"]] == [1, 3, 5, 7]
    assert held[-1][1] > 4 * LAYER_GB  # with the gradients and Adam's two


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_logs_defaults_metrics_beside_its_loss(package):
    run(logs_beside_the_loss, "default", options={"package": package})


@on_moonpool()
def test_lightning_gets_the_dump_in_its_folder_and_gives_the_steps_back():
    with pytest.raises(torch.OutOfMemoryError, match="/out/tuesday/version_0/tuesday/torch_traces/rank0_oom_snapshot"):
        lightning(oom_at=8)
    assert why()["step"] == 2
    torch.optim.SGD([alloc(1).float().requires_grad_()]).step()
    assert moonpool.snapshot()["moonpool"]["run"]["step"] == 3


@on_moonpool()
def test_lightning_needs_no_logger():
    lightning(logger=False)
    assert moonpool.snapshot()["moonpool"]["run"]["step"] == 8


def both_trainers():
    hugging_face().train()
    lightning()
    return torch.cuda.get_allocator_backend(), torch.cuda.max_memory_allocated() > MIB


def test_the_callbacks_do_nothing_without_moonpool():
    assert run(both_trainers, None) == ("native", True)
