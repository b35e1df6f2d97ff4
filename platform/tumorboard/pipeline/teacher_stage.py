"""Runs the teacher of a distillation on the workers. Both functions return None in an ordinary search."""

from functools import partial

import numpy as np

from tumorboard.cluster import steps
from tumorboard.fusion.limits import Latencies
from tumorboard.inference.outputs import MemberOutputs
from tumorboard.pipeline.prepared_dataset import PreparedDataset
from tumorboard.pipeline.search_session import SearchSession
from tumorboard.storage.checksums import VerifiedDirectory


def measure_teacher_latency(session: SearchSession, dataset: PreparedDataset) -> float | None:
    """Time the teacher on one image, in milliseconds, on the hardware that will time the student."""
    if not (teacher := session.config.teacher):
        return None
    _, latencies = _run_teacher(session, dataset, dataset.split.train[:1], measure_latency=True)
    return Latencies(latencies).get_total_ms(teacher.fusion.members)


def compute_teacher_probabilities(session: SearchSession, dataset: PreparedDataset) -> np.ndarray | None:
    """Return the teacher's probabilities for the training rows, as [row, class]."""
    if not (teacher := session.config.teacher):
        return None
    return teacher.compute_soft_targets(
        dataset.split.train, lambda rows: _run_teacher(session, dataset, rows, measure_latency=False)[0]
    )


def _run_teacher(
    session: SearchSession, dataset: PreparedDataset, rows: np.ndarray, measure_latency: bool
) -> tuple[MemberOutputs, dict[str, dict[str, float]]]:
    teacher = session.config.teacher
    assert teacher
    session.progress.set_stage("running the teacher")
    step = partial(
        steps.predict_images,
        session.run.cache_directory,
        dataset.pixels,
        VerifiedDirectory.from_directory(teacher.run.model_directory),
        teacher.fusion.members,
        rows,
        measure_latency,
    )
    return session.executor.run_step(step)
