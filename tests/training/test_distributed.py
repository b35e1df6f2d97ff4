"""The training loop in a DDP group of CPU processes."""

import json
import sys

import numpy as np
import pytest

from tests.processes import run_command

WORKER_SCRIPT = """
import json
import sys
from pathlib import Path

import numpy as np
import torch
import torch._dynamo  # optimizers import it, so this saves each forked process two seconds

from tumorboard.config.training import TrainingConfig
from tumorboard.runtimes.device import DeviceConfig
from tumorboard.storage.path import StoragePath
from tumorboard.training.checkpoints import CheckpointFile
from tumorboard.training.fold_data import FoldData, TrainingOptions
from tumorboard.training.loop import TrainingTask, train_model


def run_worker(rank, world_size, directory):
    rendezvous_url = f"file://{directory}/group{world_size}"
    torch.distributed.init_process_group("gloo", rendezvous_url, rank=rank, world_size=world_size)
    torch.manual_seed(0)
    model, inputs, indices = torch.nn.Linear(4, 2), torch.randn(64, 4), np.arange(64)
    data = FoldData(indices, indices % 2, indices, "ab")
    saved_epochs, reports = [], []

    class RecordingCheckpointFile(CheckpointFile):
        def save(self, states, metadata):
            saved_epochs.append(metadata["epoch"])
            super().save(states, metadata)

    task = TrainingTask(
        model,
        lambda batch: torch.nn.functional.cross_entropy(model(inputs[batch]), data.get_labels(batch, "cpu")),
        lambda batch: model(inputs[batch]).softmax(1),
    )
    checkpoint_file = RecordingCheckpointFile(StoragePath.from_location(directory), f"{rank}of{world_size}")
    options = TrainingOptions(
        seed=0,
        device_config=DeviceConfig("cpu", "float32", use_openvino=False),
        checkpoint_store=checkpoint_file,
        report_validation=lambda probabilities: reports.append(probabilities.tolist()),
    )
    config = TrainingConfig(epochs=9, rate=0.1, batch=8, optimiser="sgd", patience=2, checkpoint_seconds=0)
    result = train_model(task, config, data, options)
    record = {
        "weights": model.weight.tolist(),
        "epochs": result.epochs,
        "saved_epochs": saved_epochs,
        "reports": reports,
        "wrote_checkpoint": checkpoint_file.exists(),
    }
    Path(directory, f"{rank}of{world_size}.json").write_text(json.dumps(record))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run_worker, (2, sys.argv[1]), nprocs=2, start_method="fork")
    run_worker(0, 1, sys.argv[1])
"""


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """What a single process, and ranks 0 and 1 of a group of two, observed."""
    directory = tmp_path_factory.mktemp("ddp")
    (directory / "worker.py").write_text(WORKER_SCRIPT)
    run_command(sys.executable, directory / "worker.py", directory)
    return [json.loads((directory / f"{name}.json").read_text()) for name in ("0of1", "0of2", "1of2")]


def test_two_ranks_learn_the_same_weights_as_one_process(records):
    single_process, *ranks = records
    for rank in ranks:
        np.testing.assert_allclose(rank["weights"], single_process["weights"], atol=1e-5)


def test_every_rank_saves_and_reports_after_each_epoch_but_the_last(records):
    _, first_rank, second_rank = records
    expected_epochs = list(range(1, round(first_rank["epochs"])))
    assert expected_epochs
    assert first_rank["saved_epochs"] == second_rank["saved_epochs"] == expected_epochs
    assert first_rank["reports"] == second_rank["reports"]
    assert len(first_rank["reports"]) == len(expected_epochs)


def test_only_rank_zero_writes_the_checkpoint_file(records):
    assert [record["wrote_checkpoint"] for record in records] == [True, True, False]
