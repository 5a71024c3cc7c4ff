"""A server has no steps: transformers' generate() in a threaded one, watched by seconds."""

import http.server
import json
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from jobs import MIB, alloc, on_moonpool, printed
from prometheus_client.parser import text_string_to_metric_families

import moonpool

SLOW_IMPORTS = ["transformers.models.gpt2.modeling_gpt2"]
RUN_NAME = 'chat "v2"\\é\n} 1'
WATCHERS = """return { use = {
  mp.use("leak_watch:seconds=0.2"),
  mp.use("prometheus:file=metrics/gpu.prom,seconds=0.02"),
  mp.use("memory_monitor:seconds=0.1,file=memory.jsonl"),
  mp.use("interval_monitor:seconds=0.5"),
} }"""


def start_server(remembered):
    from transformers import GPT2Config, GPT2LMHeadModel

    with torch.device("cuda"):
        model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=128, n_head=2, eos_token_id=None)).eval()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            prompt = torch.zeros(1, int(self.path[1:]), dtype=torch.long, device="cuda")
            reply = model.generate(prompt, max_new_tokens=5, do_sample=False, pad_token_id=0)[0, prompt.shape[1] :]
            remember(remembered)
            self.send_response(200)
            self.end_headers()
            self.wfile.write(str(len(reply)).encode())

        def log_message(self, *_):
            pass

    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    return lambda length: int(opener.open(f"http://127.0.0.1:{server.server_port}/{length}").read())


def remember(remembered):
    remembered.append(torch.empty(MIB, dtype=torch.uint8, device="cuda"))


def scrape():
    families = text_string_to_metric_families(Path("metrics/gpu.prom").read_text(encoding="utf-8"))
    return [sample for family in families for sample in family.samples]


def await_truth(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, printed()
        time.sleep(0.01)


@on_moonpool(WATCHERS, MOONPOOL_RUN_NAME=RUN_NAME)
def test_a_threaded_server_is_watched_by_seconds():
    remembered, threads, counts = [], set(), set()
    moonpool.on_metrics(lambda _: threads.add(threading.get_native_id()))
    ask = start_server(remembered)
    await_truth(Path("metrics/gpu.prom").exists)

    def serve_until_the_leak_is_named():
        assert list(clients.map(ask, [8, 50, 20, 100])) == [5] * 4
        counts.add(len(scrape()))  # A file that was half written would have fewer.
        return "remember has grown" in printed() and " s: GPU memory" in printed()

    await_truth(lambda: len(scrape()) > 1)
    with ThreadPoolExecutor(4) as clients:
        await_truth(serve_until_the_leak_is_named)
    assert len(counts) == 1 and len(threads) == 1 and threading.get_native_id() not in threads
    assert "may be leaking: test_serving.py" in printed()

    def allocated():
        return {s.labels["pool"]: s.value for s in scrape() if s.name == "moonpool_allocated_bytes"}

    def pytorchs():
        return {pool: torch.cuda.memory_stats()[f"allocated_bytes.{pool}_pool.current"] for pool in ("small", "large")}

    await_truth(lambda: allocated() == pytorchs())
    assert allocated()["small"] >= len(remembered) * MIB
    assert scrape()[0].labels == {"run": RUN_NAME, "rank": "0", "device": "0", "pool": "small"}
    lines = [json.loads(line) for line in Path("memory.jsonl").read_text().splitlines()[:-1]]
    assert lines[-1]["seconds"] > lines[0]["seconds"] and lines[-1]["step"] == 0


@on_moonpool("memory_monitor:seconds=0.01,file=")
def test_a_job_ends_cleanly_while_a_tick_is_in_its_function():
    entered = threading.Event()
    moonpool.on_metrics(lambda _: (entered.set(), time.sleep(0.3)))
    alloc(1)
    assert entered.wait(60)
