"""why() and report() in a real IPython kernel, and the report in a real browser."""

import re
import sys

import pytest
from jobs import CHECKOUT, FAKE, PACKAGE, command, environment
from jupyter_client.manager import KernelManager

MODEL = """
import torch
class Wide(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(5 << 20, device="cuda"))
    def forward(self, x):
        return torch.tanh(x + self.weight[0])
model = Wide()
"""
# Each tanh keeps its 100 MiB for the backward pass.
TRAIN = """
def train(layers):
    x = torch.empty(25 << 20, device="cuda")
    for _ in range(layers):
        x = model(x)
    return x
"""
LOOK = """
import sys
sys.path.insert(0, sys.argv[1])
from browser import chromium
from selenium.webdriver.support.wait import WebDriverWait
driver = chromium()
try:
    driver.get(sys.argv[2])
    print(driver.execute_script("return document.body.children.length + ' ' + getComputedStyle(document.body).margin"))
    driver.switch_to.frame(0)
    print(WebDriverWait(driver, 60).until(lambda _: driver.find_element("tag name", "canvas").rect["width"] > 300))
    print(driver.find_element("tag name", "body").text)
    print([entry for entry in driver.get_log("browser") if entry["level"] == "SEVERE"])
finally:
    driver.quit()
"""


class Notebook:
    def __init__(self, client):
        self.client = client

    def run(self, source):
        """Gives the cell's result by its types, its streams' text by their names, and the name of its error."""
        shown = {"stdout": "", "stderr": "", "error": None}

        def note(message):
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                shown[content["name"]] += content["text"]
            elif kind == "error":
                shown["error"] = content["ename"]
            elif kind == "execute_result":
                shown.update(content["data"])

        self.client.execute_interactive(source, output_hook=note, stop_on_error=False, timeout=300)
        return shown

    def allocated_mib(self):
        return int(self.run("torch.cuda.memory_allocated() >> 20")["text/plain"])


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nb")
    fake = {"LD_PRELOAD": str(FAKE / "libcuda.so.1"), "LD_LIBRARY_PATH": str(FAKE), "MOONPOOL_FAKE_BYTES": str(1 << 30)}
    manager = KernelManager(transport="ipc", ip=str(folder / "k"), connection_file=str(folder / "kernel.json"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=folder, env=environment(**fake, PYTHONPATH=str(PACKAGE), IPYTHONDIR=str(folder)))
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(120)
    opened = Notebook(client)
    for source in TRAIN, "import moonpool; moonpool.install()", MODEL:  # The first is older than moonpool.
        assert opened.run(source)["error"] is None
    yield opened
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def test_why_describes_the_peak_while_there_has_been_no_oom(notebook):
    shown = notebook.run("train(2); moonpool.why()")
    assert shown["text/plain"].startswith("No OOM") and "traceback" not in shown["text/plain"]


def test_after_an_oom_why_names_the_cells_and_the_cure_frees_the_tracebacks_tensors(notebook):
    failed = notebook.run("train(20)")
    held = notebook.allocated_mib() - 20
    assert failed["error"] == "OutOfMemoryError" and held >= 800
    note = re.search(r"The traceback of the last error keeps about (\d+) MiB .* run: (.*)", failed["stderr"])
    assert int(note[1]) == held

    shown = notebook.run("moonpool.why()")
    text = shown["text/plain"]
    assert re.match("Device 0 ran out of memory.*, asking for 100 MiB", text) and note[0] in text
    assert "<Cell In[3]>:7 forward" in text and "<Cell In[1]>:4 train" in text and re.search(r"MiB +Wide +mostly", text)
    assert "&lt;Cell In[3]&gt;:7" in shown["text/html"] and "<Cell" not in shown["text/html"]

    assert notebook.run(note[2])["error"] is None and notebook.allocated_mib() == 20
    assert "traceback" not in notebook.run("moonpool.why()")["text/plain"]


def test_a_cell_from_before_the_install_is_named_too(notebook):
    assert "<Cell In[1]>" in notebook.run("kept = train(0); moonpool.snapshot()['segments']")["text/plain"]
    notebook.run("del kept")


def test_nothing_is_said_of_tensors_that_the_notebook_holds_itself(notebook):
    failed = notebook.run("def grow(x):\n    return x.repeat(20)\nkept = train(1)\ngrow(kept)")
    assert failed["error"] == "OutOfMemoryError" and "traceback" not in failed["stderr"]
    notebook.run("del kept; moonpool.clear_traceback()")


def test_an_oom_behind_another_error_and_beside_a_large_dataset_is_counted_whole(notebook):
    source = (
        "def fit(rows):\n    try:\n        train(20)\n    except RuntimeError as e:\n        raise ValueError from e"
    )
    failed = notebook.run(f"{source}\nfit([{{'row': [n]}} for n in range(600_000)])")
    assert f"keeps about {notebook.allocated_mib() - 20} MiB" in failed["stderr"]
    notebook.run("moonpool.clear_traceback()")


def test_the_report_is_drawn_inline_and_leaves_the_notebook_alone(notebook, tmp_path):
    notebook.run("train(20)")
    shown = notebook.run("moonpool.clear_traceback(); moonpool.report()")
    assert len(shown["text/plain"]) < 200
    page = tmp_path / "notebook.html"
    page.write_text(f'<!doctype html><meta charset="utf-8"><body>{shown["text/html"]}</body>', encoding="utf-8")
    browser = CHECKOUT / "spec/lua/report"
    seen = command("/usr/bin/python3", "-B", "-c", LOOK, browser, page.as_uri(), cwd=tmp_path).stdout
    assert seen.startswith("1 8px\nTrue\n") and seen.endswith("\n[]\n")
    assert "ran out of memory" in seen and "<Cell In[3]>:7 forward" in seen
