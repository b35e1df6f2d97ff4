"""A search's settings, after the space, the parent run and the teacher have been loaded."""

from collections.abc import Sequence
from dataclasses import dataclass

from tumorboard.config.search_space import SearchSpace
from tumorboard.pipeline.teacher import Teacher
from tumorboard.pipeline.warm_start import SourceRun
from tumorboard.planning.worker_spec import WorkerSpec
from tumorboard.runs.run import Run


@dataclass(frozen=True)
class SearchConfig:
    """What the user asked for.

    Attributes:
        run: The run to write.
        sources: The data's paths or S3 addresses. An empty list stands for generated phantoms.
        space: The search space, with `--set` applied.
        test_fold: The `--test-fold` option.
        seed: Seeds the validation folds, the training and the tuning.
        parent: The run of `--from`.
        teacher: The run whose winner is distilled.
        workers: This search's share of the cluster, if it runs beside other outer folds.
        import_seconds: The time spent on importing weights, which does not count toward the budget.
    """

    run: Run
    sources: Sequence[str]
    space: SearchSpace
    test_fold: int | None
    seed: int
    parent: SourceRun | None = None
    teacher: Teacher | None = None
    workers: WorkerSpec | None = None
    import_seconds: float = 0
