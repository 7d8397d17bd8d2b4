"""Marks for tests that run on the CPU, and on a GPU if there is one."""

import pytest
import torch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]

needs_real_gpu = pytest.mark.skipif(hasattr(torch, "sim"), reason="needs CUDA's own libraries, or a child process")
