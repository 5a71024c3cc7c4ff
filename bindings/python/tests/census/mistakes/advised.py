"""What the tests of mistakes share: two small models, and the changes that an answer lists."""

import sys

from jobs import CHECKOUT
from torch import nn

sys.path.append(str(CHECKOUT / "spec/bench"))
import cure_jobs


def layers(width=1024, count=8):
    return nn.Sequential(*(cure_jobs.Block(width, True) for _ in range(count))).cuda()


def nested():
    return nn.Sequential(*(nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Tanh()) for _ in range(8))).cuda()


def changes(answer):
    return [change["change"] for change in answer["changes"]]
