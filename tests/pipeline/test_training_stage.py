"""How training reacts to observed speeds and to failures, on an executor with a simulated clock."""

from collections import deque
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

from tumorboard.cluster.failures import WorkerLostError
from tumorboard.config.members import AttentionConfig, FinetuneConfig
from tumorboard.pipeline import training_stage
from tumorboard.pipeline.training_state import TrainingState
from tumorboard.planning.plan import Plan
from tumorboard.planning.planner import Planner
from tumorboard.planning.worker_spec import WorkerSpec
from tumorboard.runs.run import Run
from tumorboard.storage.path import StoragePath
from tumorboard.training.profiler import Profile
from tumorboard.training.training_set import get_stored_views

IMAGE_COUNT, SHARD_SIZE = 2560, 256
FROZEN = AttentionConfig(head="attention", backbone="plain_cnn", sizes=[200, 160, 120])
TUNED = FinetuneConfig(head="finetune", backbone="plain_cnn")
FROZEN_PROFILE = Profile(0, 0.1, 0, 0.001, 0.001, 0, 1)  # 256 s to embed at 200 px
TUNED_PROFILE = Profile(1, 0, 0, 0.002, 0.004, 0, 1)


class SimulatedExecutor:
    """Runs one queued step in each wait. A Ray Train run ends with the next of `train_errors`, if any."""

    pool_size, has_pool = 1, False

    def __init__(self, workers, budget, slowdown, train_errors):
        self.workers, self._budget, self._slowdown = workers, budget, slowdown
        self._train_errors, self._queue = deque(train_errors), deque()
        self.train_runs = []

    def count_live_workers(self, count):
        return count

    def start_workers(self, spec):
        pass

    def submit_step(self, step, progress_directory=None):
        self._queue.append((future := Future(), getattr(self, step.func.__name__), step.args))
        return future

    def submit_train_run(self, function, spec, directory):
        self.train_runs.append((spec.gpus, list(function.args[1])))
        self._queue.append((future := Future(), self.fine_tune_folds, (directory, *function.args[:3])))
        return future

    def cancel_futures(self, futures):
        for future in futures:
            future.cancel()
        self._queue = deque(item for item in self._queue if not item[0].cancelled())

    def wait_for_any(self, futures):
        future, function, arguments = self._queue.popleft()
        try:
            future.set_result(function(*arguments))
        except (WorkerLostError, RuntimeError, FloatingPointError) as error:
            future.set_exception(error)

    def embed_shard(self, context, config, size, view_index, shard_index, deadline):
        (view,) = get_stored_views(
            context.data.pixels, context.data.rows, config, size, None, context.run.cache_directory
        ).values()
        for suffix in ("json", "npy"):
            view.directory.write_bytes(f"{shard_index}.{suffix}", b"")
        seconds = SHARD_SIZE * FROZEN_PROFILE.backbone * (size / 200) ** 2 * self._slowdown
        self._budget.elapsed_seconds += seconds
        return SHARD_SIZE, seconds

    def train_fold(self, context, member, fold_index, *arguments):
        member.directory.write_bytes(f"{fold_index}.safetensors", b"")

    def save_member(self, context, member):
        context.run.directory.write_json(f"members/{member.name}.json", member.size)

    def fine_tune_folds(self, directory, context, members, tasks):
        if self._train_errors:
            error, has_checkpoint = self._train_errors.popleft()
            if has_checkpoint:
                directory.write_bytes("checkpoint/fold.safetensors", b"")
            raise error
        for member, task in ((members[task.member], task) for task in tasks):
            if not member.directory.exists("cancelled.json"):
                self.train_fold(context, member, task.fold_index)
                if not member.list_missing_folds(context.data.fold_count):
                    self.save_member(context, member)


@pytest.fixture
def train(tmp_path, monkeypatch):
    """`train(members, seconds)` returns the outcomes by member, the executor and the elapsed seconds."""

    def record_size(state, cost, *arguments):
        state.record_outcome(cost.member, cost.size)

    monkeypatch.setattr(TrainingState, "complete_member", record_size)

    def train(members, seconds, workers=None, slowdown=1, train_errors=()):
        run, budget = Run(StoragePath.from_location(tmp_path), "run"), SimpleNamespace(elapsed_seconds=0)
        workers = workers or WorkerSpec(1, 2, 0, 0)
        executor = SimulatedExecutor(workers, budget, slowdown, train_errors)
        session = SimpleNamespace(
            run=run,
            budget=budget,
            executor=executor,
            space=SimpleNamespace(fallback_sizes=(), resources=SimpleNamespace(concurrent_trials=None)),
            progress=SimpleNamespace(log_message=print, set_stage_counts=print),
        )
        pixels = SimpleNamespace(images=SimpleNamespace(key="pixels"))
        data = SimpleNamespace(pixels=pixels, rows=np.arange(IMAGE_COUNT), fold_count=4)
        profiles = {
            name: TUNED_PROFILE if config is TUNED else FROZEN_PROFILE for name, config in members.items()
        }
        planner = Planner(members, profiles, IMAGE_COUNT, 0, 4, 100, 100, workers)
        plan = Plan(planner, budget, seconds, None, set(), {})
        state = TrainingState(session, SimpleNamespace(run=run, data=data, device_config=None), plan)
        while state.plan_members():
            training_stage._train_round(state, SimpleNamespace(split=SimpleNamespace(test=None)))
        return state.outcomes, executor, budget.elapsed_seconds

    return train


@pytest.mark.parametrize(
    ("seconds", "slowdown", "expected_size"), [(300, 1, 200), (300, 2, 120), (200, 1, 160), (200, 0.6, 200)]
)
def test_size_follows_the_observed_speed_and_the_deadline_holds(train, seconds, slowdown, expected_size):
    outcomes, _, elapsed_seconds = train({"frozen": FROZEN}, seconds, slowdown=slowdown)
    assert outcomes == {"frozen": expected_size}
    assert elapsed_seconds <= seconds


def test_all_fine_tuned_members_share_one_run(train):
    outcomes, executor, _ = train({"a": TUNED, "frozen": FROZEN, "b": TUNED}, 999)
    assert outcomes == {"frozen": 200, "a": 224, "b": 224}
    assert executor.train_runs == [(0, ["a", "b"])]


def test_failed_member_does_not_end_the_others_of_its_run(train):
    outcomes, executor, _ = train(
        {"a": TUNED, "b": TUNED}, 999, train_errors=[(FloatingPointError("NaN"), True)]
    )
    assert outcomes == {"a": "failed: NaN", "b": 224}
    assert executor.train_runs == [(0, ["a", "b"]), (0, ["b"])]


@pytest.mark.parametrize(
    ("has_checkpoint", "expected"), [(True, "224"), (False, "failed: The worker died 4")]
)
def test_worker_deaths_fail_a_member_only_without_progress(train, has_checkpoint, expected):
    outcomes, _, _ = train({"a": TUNED}, 999, train_errors=[(WorkerLostError(4), has_checkpoint)] * 3)
    assert str(outcomes["a"]).startswith(expected)


def test_member_that_runs_out_of_memory_on_a_shared_gpu_gets_a_whole_one(train):
    errors = [(RuntimeError("CUDA out of memory"), False)]
    outcomes, executor, _ = train({"a": TUNED}, 999, WorkerSpec(1, 4, 1, 0), train_errors=errors)
    assert outcomes == {"a": 224}
    assert [gpus for gpus, _ in executor.train_runs] == [0.5, 0.5, 1]
