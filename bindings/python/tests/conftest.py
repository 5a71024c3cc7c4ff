"""The tests import the package that `make` built."""

import sys

from jobs import PACKAGE

sys.path.insert(0, str(PACKAGE))


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: it does not fit in CI's time, so `make test-slow` runs it")
