"""Stores each member's outputs on the test images, so that a resumed or later search need not repeat them."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from tumorboard.cluster.steps import predict_images
from tumorboard.data.dataset import PixelArrays
from tumorboard.fusion.limits import Latencies
from tumorboard.inference.outputs import MemberOutputs
from tumorboard.runs.run import Run
from tumorboard.training.checkpoints import CheckpointFile

STORED_NAME = "votes"  # of the directory, and of the state in each file


def get_test_outputs_file(run: Run, member: str) -> CheckpointFile:
    return CheckpointFile(run.directory / STORED_NAME, member)


def write_test_outputs(
    run: Run, outputs: MemberOutputs, latencies: Mapping[str, Mapping[str, float]]
) -> None:
    """Write one file for each member of `outputs`, with its `latencies` in milliseconds by part."""
    for name in outputs.members:
        member_outputs = outputs.select_members([name])
        state = {
            "probabilities": torch.from_numpy(member_outputs.probabilities),
            "unfamiliarity": torch.from_numpy(member_outputs.ood_scores),
        }
        if member_outputs.attention_scores is not None:
            state["attention_scores"] = torch.from_numpy(member_outputs.attention_scores)
        get_test_outputs_file(run, name).save({STORED_NAME: state}, latencies[name])


def predict_and_write_outputs(run: Run, pixels: PixelArrays, test_rows: np.ndarray, member: str) -> None:
    """Run the saved `member` on `test_rows` in this process, and write its outputs."""
    write_test_outputs(
        run, *predict_images(run.cache_directory, pixels, run.directory, [member], test_rows, True)
    )


def read_test_outputs(run: Run, members: Sequence[str]) -> tuple[MemberOutputs, Latencies]:
    """Read the stored outputs and latencies of `members`."""
    states, latencies = [], {}
    for name in members:
        content = get_test_outputs_file(run, name).load()
        assert content is not None
        states.append(content[0][STORED_NAME])
        latencies[name] = content[1]
    probabilities = torch.cat([state["probabilities"] for state in states], 2).numpy()
    ood_scores = torch.cat([state["unfamiliarity"] for state in states], 1).numpy()
    no_scores = torch.full((*probabilities.shape[:2], 1), torch.nan)
    scores = torch.cat([state.get("attention_scores", no_scores) for state in states], 2).numpy()
    attention_scores = None if np.isnan(scores).all() else scores
    outputs = MemberOutputs(tuple(members), probabilities, ood_scores, attention_scores=attention_scores)
    return outputs, Latencies(latencies)
