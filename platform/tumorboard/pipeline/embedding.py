"""Spreads the embedding of frozen backbones over the workers."""

from concurrent.futures import Future
from functools import partial

from tumorboard.cluster import steps
from tumorboard.cluster.executor import ClusterExecutor
from tumorboard.cluster.steps import TrainingContext
from tumorboard.config.members import AnyMemberConfig
from tumorboard.training.training_set import get_stored_views


def submit_embedding(
    executor: ClusterExecutor, context: TrainingContext, config: AnyMemberConfig, size: int, deadline: float
) -> list[Future[tuple[int, float]]]:
    """Submit one step for each shard of the member's features that is not cached yet.

    Each step returns its image count and its seconds. It raises DeadlineExceededError after `deadline`, which
    is in elapsed seconds of the budget.
    """
    data = context.data
    views = get_stored_views(
        data.pixels, data.rows, config, size, context.device_config, context.run.cache_directory
    )
    return [
        executor.submit_step(
            partial(steps.embed_shard, context, config, size, view_index, shard_index, deadline)
        )
        for view_index, view in enumerate(views.values())
        for shard_index in view.list_missing_shards()
    ]
