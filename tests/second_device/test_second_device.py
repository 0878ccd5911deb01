"""`backend.py` changes torch for good, so the tests in `uses.py` get a process of their own."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="it is built on torch 2.13")
def test_the_main_uses():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("uses.py")]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
