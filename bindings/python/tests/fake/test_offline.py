"""A job on the fake saves and uploads as it likes, and nothing of that lasts."""

import http.server
import threading

import pytest
from jobs import launch

TRAINER = """
import os, huggingface_hub, torch, transformers
model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=64))
data = [dict.fromkeys(["input_ids", "labels"], torch.ones(8, dtype=torch.long))] * 8
options = dict(max_steps=3, save_steps=1, save_total_limit=1, push_to_hub=True, hub_model_id="me/model")
trainer = transformers.Trainer(model, transformers.TrainingArguments("out", **options), train_dataset=data)
trainer.train()
trainer.push_to_hub()
transformers.GPT2LMHeadModel.from_pretrained("out/checkpoint-3")
assert [name for name in os.listdir("out") if name.startswith("checkpoint")] == ["checkpoint-3"]
huggingface_hub.upload_file(path_or_fileobj=b"weights", path_in_repo="file", repo_id="me/model")
try:
    huggingface_hub.delete_repo("me/model")
except PermissionError as error:
    print(error)
"""
WANDB = "def init(mode):\n    print(mode)"


@pytest.fixture
def hub():
    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            server.changes += [self.path] if self.command not in ("GET", "HEAD") and "yaml" not in self.path else []
            self.send_response(200 if "yaml" in self.path else 404)
            self.send_header("Content-Length", "0")
            self.end_headers()

        do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = answer

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.changes = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_a_trainer_saves_rotates_and_pushes_its_checkpoints_to_no_effect(tmp_path, hub):
    (good := tmp_path / "out/checkpoint-1/model.safetensors").parent.mkdir(parents=True)
    good.write_text("good")
    variables = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0", "HF_TOKEN": "hf_none"}
    result = launch(TRAINER, cwd=tmp_path, **variables)
    assert [path for path in (tmp_path / "out").rglob("*") if path.is_file()] == [good] and good.read_text() == "good"
    assert not hub.changes and "DELETE" in result.stdout and "an upload to me/model was refused" in result.stderr
    assert "deleted out/checkpoint-1/" in result.stderr


def test_a_tracker_is_off_whatever_the_job_or_its_user_says(tmp_path):
    (tmp_path / "wandb.py").write_text(WANDB)
    script = "import os, wandb\nwandb.init(mode='online')\nprint(os.environ['WANDB_MODE'])"
    assert launch(script, cwd=tmp_path, WANDB_MODE="online").stdout.split() == ["disabled", "disabled"]


def test_vllm_reports_no_fake_card_and_keeps_its_tuned_kernels_apart(tmp_path):
    script = """import os
print(os.environ["VLLM_NO_USAGE_STATS"])
for name in "VLLM_CACHE_ROOT", "FLASHINFER_WORKSPACE_BASE":
    os.makedirs(os.environ[name] + "/kernel")
"""
    variables = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "VLLM_CACHE_ROOT": str(tmp_path / "real")}
    assert launch(script, cwd=tmp_path, VLLM_NO_USAGE_STATS="0", **variables).stdout == "1\n"
    assert [path.parents[1].name for path in tmp_path.rglob("kernel")] == ["moonpool-fake"] * 2


def test_a_job_joins_no_store_on_another_machine(tmp_path):
    script = """import datetime, socket, torch
class Foreign(socket.socket):
    def bind(self, address):
        raise OSError("Cannot assign requested address")
own = torch.distributed.TCPStore("localhost", 0, is_master=True)
socket.socket = Foreign
try:
    torch.distributed.TCPStore(host_name="localhost", port=own.port)
except RuntimeError as error:
    print(error)
"""
    assert "must not join localhost" in launch(script, cwd=tmp_path).stdout
