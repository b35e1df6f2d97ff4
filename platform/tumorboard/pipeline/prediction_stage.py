"""Runs the saved members on the test images. No label is read, so nothing is scored or chosen here."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from functools import partial

import numpy as np

from tumorboard.cluster import steps
from tumorboard.fusion.limits import Latencies
from tumorboard.inference.outputs import MemberOutputs
from tumorboard.models.member import read_member_metadata
from tumorboard.pipeline.prepared_dataset import PreparedDataset
from tumorboard.pipeline.search_session import SearchSession
from tumorboard.pipeline.stored_outputs import get_test_outputs_file, read_test_outputs, write_test_outputs

MIN_IMAGES_PER_STEP = 128  # for fewer, loading a backbone on another worker takes longer than it saves


def predict_test_images(
    session: SearchSession, dataset: PreparedDataset, members: Sequence[str]
) -> tuple[MemberOutputs, Latencies]:
    """Return the outputs and latencies of `members`."""
    store_test_outputs(session, dataset, members)
    return read_test_outputs(session.run, members)


def store_test_outputs(session: SearchSession, dataset: PreparedDataset, members: Collection[str]) -> None:
    """Run those of `members` whose outputs are not stored yet. Members that share a backbone run together."""
    run, executor, rows = session.run, session.executor, dataset.split.test
    members_by_backbones = defaultdict(list)
    for name in sorted(members):
        if not get_test_outputs_file(run, name).exists():
            members_by_backbones[read_member_metadata(run.directory, name).backbones].append(name)

    if not members_by_backbones:
        return
    session.progress.set_stage("running the saved members on the test images")
    # Workers that share a GPU add no throughput to one backbone, and each would load it.
    worker_count = executor.count_live_workers(executor.workers.count)
    chunks = np.array_split(rows, min(worker_count, math.ceil(len(rows) / MIN_IMAGES_PER_STEP)))
    predict = partial(steps.predict_images, run.cache_directory, dataset.pixels, run.directory)
    futures_by_group = [
        [
            executor.submit_step(partial(predict, names, chunk, measure_latency=index == 0))
            for index, chunk in enumerate(chunks)
        ]
        for names in members_by_backbones.values()
    ]
    for futures in futures_by_group:
        outputs, latencies = zip(*map(executor.wait_for_result, futures), strict=True)
        write_test_outputs(run, MemberOutputs.concatenate(outputs), latencies[0])
