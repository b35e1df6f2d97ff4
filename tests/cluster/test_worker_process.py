"""Which GPUs a worker's process uses."""

import os

import pytest
import torch

from tumorboard import TumorboardError
from tumorboard.cluster.worker_process import configure_worker_process
from tumorboard.planning.worker_spec import WorkerSpec


def test_worker_without_a_gpu_sees_none(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    configure_worker_process(WorkerSpec(1, torch.get_num_threads(), 0, 0))
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""


@pytest.mark.skipif(torch.cuda.is_available(), reason="requires a machine without a usable GPU")
def test_unusable_gpu_is_rejected_with_the_driver_that_torch_needs(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(TumorboardError, match=r"cannot use: .* driver 580 or later.*resources.gpus=false"):
        configure_worker_process(WorkerSpec(1, 1, 1, 0))
