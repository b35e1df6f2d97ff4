"""Deletes the log files, queued cases and kept images that are older than the server's retention settings."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta

from tumorboard.serving.prediction_log import PredictionLog
from tumorboard.serving.server_config import ServerSettings

MAINTENANCE_INTERVAL_SECONDS = 3600
FIRST_PASS_TIMEOUT_SECONDS = 10

logger = logging.getLogger("ray.serve")


def delete_expired_files(prediction_log: PredictionLog, settings: ServerSettings, now: datetime) -> None:
    """Apply each `*_retention_days` of `settings` that is not None, as of the time `now`."""
    queue = prediction_log.review_queue
    for retention_days, delete_before in (
        (settings.queue_retention_days, queue.delete_cases_before),
        (settings.image_retention_days, queue.delete_images_before),
        (settings.log_retention_days, prediction_log.delete_days_before),
    ):
        if retention_days is not None:
            delete_before(now - timedelta(days=retention_days))


@asynccontextmanager
async def maintain_storage(prediction_log: PredictionLog, settings: ServerSettings) -> AsyncIterator[None]:
    """Delete expired files and index the queue, on entry and then periodically.

    Entry waits for the first pass, up to `FIRST_PASS_TIMEOUT_SECONDS`, so that no page waits for the index.
    """
    first_pass = asyncio.create_task(asyncio.to_thread(_run_maintenance_pass, prediction_log, settings))
    await asyncio.wait([first_pass], timeout=FIRST_PASS_TIMEOUT_SECONDS)

    async def repeat_passes() -> None:
        await first_pass
        while True:
            await asyncio.sleep(MAINTENANCE_INTERVAL_SECONDS)
            await asyncio.to_thread(_run_maintenance_pass, prediction_log, settings)

    task = asyncio.create_task(repeat_passes())
    yield
    task.cancel()


def _run_maintenance_pass(prediction_log: PredictionLog, settings: ServerSettings) -> None:
    try:
        delete_expired_files(prediction_log, settings, datetime.now(UTC))
        prediction_log.review_queue.count_cases()
    except Exception:  # A storage outage must not end the later passes.
        logger.exception("Cannot apply the retention settings to %s", prediction_log.storage)
