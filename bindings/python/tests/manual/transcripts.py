"""Runs each `$ COMMAND` of a page's text blocks on the demo's scripts, and compares the output that the page shows."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import BUILD, TESTS, environment

CHECKOUT = TESTS.parents[2]
SIZE = r"(\d[\d,.]*) (?:B|KiB|MiB|GiB)\b"
MOVING = r"(?<=llama.py:)\d+|\d+(?= requests)|[\d.]+(?= MiB of a request)"


def sections(page):
    """By heading, each command with its output."""
    found = {}
    for heading, body in re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", (CHECKOUT / page).read_text(), re.M | re.S):
        blocks = "".join(re.findall(r"```text\n(.*?)```", body, re.S))
        if commands := re.findall(r"^\$ ([^\n]*)\n(.*?)(?=^\$ |\Z)", blocks, re.M | re.S):
            found[heading] = commands
    return found


def check_passage(passage, output):
    """Words must be the same and sizes near. What moves with a library's release, or with time, may differ."""
    is_timed = re.search(r"\d s,", passage)
    loose = r"\d[\d,.]*(?<![,.])" if is_timed else f"{MOVING}|{SIZE}"
    pattern, sizes, at = "", [], 0
    for number in re.finditer(loose, passage):
        is_size = not is_timed and number[1]
        pattern += re.escape(passage[at : number.start()]) + (r"([\d,.]+)" if is_size else r"[\d,.]+")
        at = number.end(1) if is_size else number.end()
        sizes += [is_size] if is_size else []
    match = re.search(pattern + re.escape(passage[at:]), output)
    assert match, f"{passage}\n\nis not in\n\n{output}"
    shown, real = ([float(size.replace(",", "")) for size in group] for group in (sizes, match.groups()))
    assert real == pytest.approx(shown, rel=0.05), match[0]
    return output[match.end() :]


def check(commands, folder):
    shutil.copytree(CHECKOUT / "docs/demo", folder, dirs_exist_ok=True)
    variables = environment(PATH=f"{BUILD}/bin:{Path(sys.executable).parent}:{os.environ['PATH']}")
    for line, shown in commands:
        done = subprocess.run(
            line, shell=True, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        )
        assert done.returncode == ("OutOfMemoryError" in shown), done.stdout
        output = " ".join(done.stdout.split())
        for passage in re.split(r"^\.\.\.$", shown, flags=re.M):
            output = check_passage(" ".join(passage.split()), output)
