"""Which errors fail one member, and which stop the search."""

import pickle
import re

import pytest
import torch

from tests.processes import REPOSITORY_ROOT
from tumorboard import TumorboardError
from tumorboard.cluster.failures import WorkerError, WorkerLostError, is_member_failure, summarize_error


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (MemoryError(), True),
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), True),
        (FloatingPointError("Training diverged"), True),
        (WorkerLostError(4), True),
        (RuntimeError("mat1 and mat2 shapes cannot be multiplied"), False),
        (ValueError("out of memory"), False),
        (TumorboardError("bad input"), False),
        (OSError(28, "No space left on device"), False),
    ],
)
def test_only_memory_divergence_and_worker_loss_fail_a_member(error, expected):
    received = pickle.loads(pickle.dumps(WorkerError(error, "traceback")))
    assert is_member_failure(error) == is_member_failure(received) == expected
    assert summarize_error(received) == (str(error) or "MemoryError")


def test_failed_cpu_allocation_fails_a_member():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(10**15)
    assert is_member_failure(raised.value)


def test_only_the_embedded_ray_imports_private_parts_of_ray():
    private_import = re.compile(r"^\s*(from|import) ray\b.*[. ](_\w+|v2)\b", re.MULTILINE)
    paths = (REPOSITORY_ROOT / "platform").rglob("*.py")
    assert [path.name for path in paths if private_import.search(path.read_text())] == ["embedded_ray.py"]
