"""The monitor's wait for a node, on a real Ray that has no node with the requested resources."""

import time

import pytest

from tumorboard import TumorboardError
from tumorboard.cluster.run_monitor import RunMonitor
from tumorboard.planning.time_budget import TimeBudget
from tumorboard.reports.progress import ProgressDisplay
from tumorboard.runs.run import Run
from tumorboard.storage.path import StoragePath


@pytest.mark.shared_ray
def test_wait_for_a_node_is_outside_the_budget_and_times_out(tmp_path):
    budget, run = TimeBudget(0, None), Run(StoragePath.from_location(tmp_path), "run")
    monitor = RunMonitor(run, None, budget, ProgressDisplay(None, lambda: 0, quiet=True), 2, bytes)
    monitor.check_health({"CPU": 1})
    with pytest.raises(TumorboardError, match="no nodes for 1,000 workers with 1 CPU for 2 s"):
        for _ in range(600):
            monitor.check_health({"CPU": 1}, worker_count=1000)
            time.sleep(0.1)
    assert budget.start_time >= 2
