import math
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tumorboard import TumorboardError
from tumorboard.storage import leases
from tumorboard.storage.leases import LEASE_TIMEOUT_SECONDS, acquire_lease, get_oldest_lease_time


def read_owner(lease):
    return lease.directory.read_json(str(lease.number))


def test_only_one_of_concurrent_drivers_acquires_the_lease(storage):
    with ExitStack() as stack, ThreadPoolExecutor(6) as executor:
        attempts = [executor.submit(stack.enter_context, acquire_lease(storage, "first")) for _ in range(6)]
        errors = [str(attempt.exception()) for attempt in attempts if attempt.exception()]
    assert len(errors) == 5
    for error in errors:
        assert "Another search is writing to the run first" in error


def test_leases_of_different_runs_are_independent(storage):
    with acquire_lease(storage, "first") as first, acquire_lease(storage, "second") as second:
        first.check_ownership()
        second.check_ownership()


def test_released_lease_can_be_acquired_again(storage):
    with acquire_lease(storage, "first"):
        assert get_oldest_lease_time(storage) < math.inf
    assert get_oldest_lease_time(storage) == math.inf
    with acquire_lease(storage, "first") as lease:
        lease.check_ownership()


def test_expired_lease_is_taken_over_and_cannot_release_its_successor(storage, monkeypatch):
    monkeypatch.setattr(leases, "RENEWAL_INTERVAL_SECONDS", 3600)
    with ExitStack() as expired_driver:
        expired = expired_driver.enter_context(acquire_lease(storage, "first"))
        owner = read_owner(expired)
        owner["renewed"] -= 2 * LEASE_TIMEOUT_SECONDS
        expired.directory.write_json(str(expired.number), owner)
        with acquire_lease(storage, "first") as successor:
            with pytest.raises(TumorboardError, match="took over"):
                expired.check_ownership()
            expired_driver.close()
            successor.check_ownership()


def test_lease_is_renewed_in_the_background(storage, monkeypatch):
    monkeypatch.setattr(leases, "RENEWAL_INTERVAL_SECONDS", 0.05)
    with acquire_lease(storage, "first") as lease:
        initial_renewal = read_owner(lease)["renewed"]
        deadline = time.monotonic() + 120
        while read_owner(lease)["renewed"] == initial_renewal:
            assert time.monotonic() < deadline, "The lease was not renewed."
            time.sleep(0.01)
