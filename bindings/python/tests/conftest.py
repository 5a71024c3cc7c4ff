"""The tests import the package that `make` built. Their folders are those of the package."""

import argparse
import collections
import re
import sys

import pytest
from jobs import PACKAGE

sys.path.insert(0, str(PACKAGE))


def part(text):
    match = re.fullmatch(r"(\d+)/(\d+)", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise argparse.ArgumentTypeError(f"{text} is not a part such as 2/3")
    return int(match[1]), int(match[2])


def pytest_addoption(parser):
    parser.addoption("--part", type=part, default=(1, 1), help="such as 2/3, for the second of three even parts")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: it does not fit in CI's time, so `make test-slow` runs it")


@pytest.hookimpl(trylast=True)  # after the slow ones have been left out
def pytest_collection_modifyitems(config, items):
    """Deals the tests out, so that each part gets its share of every file. Those that build the wheel go together."""
    number, count = config.getoption("part")
    together = collections.defaultdict(list)
    for item in items:
        together["packages" if item.path.parent.name == "packages" else item.nodeid].append(item)
    parts = [[] for _ in range(count)]
    for tests in sorted(together.values(), key=len, reverse=True):
        min(parts, key=len).extend(tests)
    items[:] = [item for item in items if item in parts[number - 1]]
