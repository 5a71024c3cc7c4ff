"""Stands for a notebook: it has finished with 15 GiB, and stays open while the given command runs."""

import subprocess
import sys

import torch

scratch = torch.empty(15 << 30, dtype=torch.uint8, device="cuda")
del scratch
sys.exit(subprocess.call(sys.argv[1:]))
