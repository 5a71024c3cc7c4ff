"""`vllm serve` answers requests on the loopback, sleeps, wakes, and answers again."""

import json
import os
import socket
import subprocess
import time
import urllib.request
from typing import Any

from figures import MODEL, report

with socket.create_server(("127.0.0.1", 0)) as free:
    PORT = free.getsockname()[1]


def post(path: str, **body: object) -> Any:
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"http://127.0.0.1:{PORT}/{path}", json.dumps(body).encode(), headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        return json.loads(answer.read() or "null")


def chat() -> None:
    answer = post("v1/chat/completions", messages=[{"role": "user", "content": "Tell me a story."}], max_tokens=16)
    assert answer["usage"]["completion_tokens"] == 16


def figures() -> dict[str, int]:
    return post("collective_rpc", method="figures")["results"][0]


def wait_for(server: subprocess.Popen[bytes]) -> None:
    while server.poll() is None:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", PORT)) == 0:
                return
        time.sleep(0.5)
    raise RuntimeError("the server did not start")


options = f"--host 127.0.0.1 --port {PORT} --enable-sleep-mode --worker-extension-cls figures.EngineFigures"
variables = {"VLLM_SERVER_DEV_MODE": "1", "PYTHONPATH": f"{os.environ['PYTHONPATH']}:{os.path.dirname(__file__)}"}
with subprocess.Popen(["vllm", "serve", MODEL, *options.split()], env=os.environ | variables) as server:
    try:
        wait_for(server)
        chat()
        awake = figures()
        post("sleep?level=1")
        freed = awake["used"] - figures()["used"]
        post("wake_up")
        chat()
        report(**figures(), freed_by_sleep_1=freed)
    finally:
        server.terminate()
