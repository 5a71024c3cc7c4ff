"""Runs each `$ COMMAND` of a page's text blocks on the demo's scripts, and compares the output that the page shows."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from jobs import BUILD, CHECKOUT, environment

NUMBER = r"(?<![\w.,])\d(?:[\d,.]*\d)?"
SIZE = r"([\d,.]+) (?:B|KiB|MiB|GiB)\b"
# The groups of these may have any value. The first three move with a library's release, and the last two with time.
MOVING = (
    r"llama\.py:(\d+)",
    r"([\d,]+) requests",
    r"([\d.]+) MiB of a request",
    r"([\d.]+) s\b",
    r"grown by ([\d,.]+) \w+ in [\d.]+ s, to ([\d,.]+) \w+ in ([\d,]+) blocks",
)


def sections(page):
    """By heading, each command with its output."""
    found = {}
    for heading, body in re.findall(r"^## (.*?)\n(.*?)(?=^## |\Z)", (CHECKOUT / page).read_text(), re.M | re.S):
        blocks = "".join(re.findall(r"```text\n(.*?)```", body, re.S))
        if commands := re.findall(r"^\$ ([^\n]*)\n(.*?)(?=^\$ |\Z)", blocks, re.M | re.S):
            found[heading] = commands
    return found


def spans(passage, *patterns):
    return {span for pattern in patterns for match in re.finditer(pattern, passage) for span in match.regs[1:]}


def check_passage(passage, output):
    """Words and counts must be the same, and sizes near, but for what is MOVING. It returns the rest of the output."""
    moving, near = spans(passage, *MOVING), spans(passage, SIZE)
    pattern, sizes, at = "", [], 0
    for number in re.finditer(NUMBER, passage):
        pattern += re.escape(passage[at : number.start()])
        at = number.end()
        if number.span() in moving:
            pattern += NUMBER
        elif number.span() in near:
            pattern += f"({NUMBER})"
            sizes.append(number[0])
        else:
            pattern += rf"(?<!\d){re.escape(number[0])}(?![,.]?\d)"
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
