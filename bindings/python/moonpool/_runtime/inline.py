"""`why` and `report` for the live process: the program reads a snapshot of it, and a notebook shows the answer."""

import html
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from moonpool._runtime import layout
from moonpool._runtime.errors import Error


class Text(str):
    """A prompt or a notebook shows it as it would be printed."""

    def __repr__(self) -> str:
        return str.__str__(self).rstrip()

    def _repr_html_(self) -> str:
        return f'<pre style="white-space: pre-wrap">{html.escape(self)}</pre>'


class Page(str):
    """The HTML of a whole page. A notebook shows it in a frame, where its script and style touch nothing else."""

    def __repr__(self) -> str:
        return f"<moonpool's report: {len(self):,} characters of HTML, which a notebook shows>"

    def _repr_html_(self) -> str:
        frame = 'title="moonpool" sandbox="allow-scripts" style="width: 100%; height: 900px; border: 0"'
        return f'<iframe {frame} srcdoc="{html.escape(self)}"></iframe>'


def _run(*words: str, folder: str) -> str:
    done = subprocess.run([layout.PROGRAM, *words], cwd=folder, capture_output=True, encoding="utf-8", errors="replace")
    if done.returncode:
        raise Error(done.stderr.strip().removeprefix("moonpool: ") or f"{words[0]} ended with {done.returncode}")
    return done.stdout


def why(save: Callable[[str], object], remark: str | None) -> Text:
    with tempfile.TemporaryDirectory() as folder:
        save(f"{folder}/live.pickle")
        return Text(_run("why", "live.pickle", folder=folder) + (f"\nNow\n  {remark}\n" if remark else ""))


def report(save: Callable[[str], object]) -> Page:
    with tempfile.TemporaryDirectory() as folder:
        save(f"{folder}/live.pickle")
        _run("report", "live.pickle", folder=folder)
        return Page(Path(folder, "live_trace_plot.html").read_text(encoding="utf-8"))
