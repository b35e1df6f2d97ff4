"""Leases, which allow only one driver process at a time to write to a run.

A lease is a numbered file under `LEASES_DIRECTORY/RUN`. The file with the highest number is the current
lease, and only one process can create the next number. A background thread renews the lease; it expires
if the renewals stop.
"""

import json
import math
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace

import psutil

from tumorboard.errors import TumorboardError
from tumorboard.storage.path import StoragePath

LEASES_DIRECTORY = "@claims"
RENEWAL_INTERVAL_SECONDS = 5
LEASE_TIMEOUT_SECONDS = 60
MAX_CLOCK_SKEW_SECONDS = 2  # by which a file's modification time may lag this machine's clock


@dataclass(frozen=True)
class LeaseOwner:
    """The content of a lease file. The fields are stored as JSON under these names."""

    machine: str  # the host name and the start time of the first process
    process: int  # the process ID
    since: float  # the Unix time of acquisition
    renewed: float  # the Unix time of the last renewal

    @classmethod
    def from_current_process(cls) -> LeaseOwner:
        """Describe this process as the owner of a lease acquired now."""
        now = time.time()
        return cls(_get_machine_id(), os.getpid(), since=now, renewed=now)

    @property
    def is_alive(self) -> bool:
        """Whether the lease is valid. On the owner's machine, a dead process is detected at once."""
        if self.machine == _get_machine_id() and not _is_process_running(self.process):
            return False
        return time.time() - self.renewed < LEASE_TIMEOUT_SECONDS


@dataclass(frozen=True)
class Lease:
    """A lease that this process has acquired."""

    directory: StoragePath
    run_name: str
    number: int
    acquired_at: float  # distinguishes leases with the same number: numbering restarts after a release

    def check_ownership(self) -> None:
        """Raise `TumorboardError` if this is no longer the run's current lease."""
        number, owner = _read_current_lease(self.directory)
        if not owner or (number, owner.since) != (self.number, self.acquired_at):
            raise TumorboardError(
                f"Another search took over the run {self.run_name}, because this search did not renew its "
                f"lease for {LEASE_TIMEOUT_SECONDS} s."
            )


@contextmanager
def acquire_lease(storage: StoragePath, run_name: str) -> Iterator[Lease]:
    """Hold the lease of `run_name` for the duration of the block, renewing it in a background thread.

    Raises:
        TumorboardError: Another process holds a valid lease on the run, or the storage cannot grant leases.
    """
    storage.check_exclusive_creation()
    directory = storage / LEASES_DIRECTORY / run_name
    owner = LeaseOwner.from_current_process()
    previous_number, previous_owner = _read_current_lease(directory)
    lease = Lease(directory, run_name, previous_number + 1, owner.since)
    if (previous_owner and previous_owner.is_alive) or not directory.create_exclusive(str(lease.number)):
        raise TumorboardError(
            f"Another search is writing to the run {run_name}. Choose another --name. If that search has "
            f"crashed, its lease expires within {LEASE_TIMEOUT_SECONDS} s."
        )
    stop_event = threading.Event()

    def renew_lease() -> None:
        directory.write_json(str(lease.number), asdict(replace(owner, renewed=time.time())))

    def renew_until_stopped() -> None:
        while not stop_event.wait(RENEWAL_INTERVAL_SECONDS):
            with suppress(Exception):  # the search hits the same storage error and reports its cause
                lease.check_ownership()
                renew_lease()

    renewal_thread = threading.Thread(target=renew_until_stopped, daemon=True)
    try:
        renew_lease()
        renewal_thread.start()
        yield lease
    finally:
        stop_event.set()
        with suppress(Exception):  # a lease that cannot be released expires
            if renewal_thread.is_alive():
                renewal_thread.join(RENEWAL_INTERVAL_SECONDS)
            _release_lease(lease, is_owner_recorded=renewal_thread.ident is not None)


def is_leased(storage: StoragePath, run_name: str) -> bool:
    """Return whether a process holds a valid lease on `run_name`."""
    _, owner = _read_current_lease(storage / LEASES_DIRECTORY / run_name)
    return owner is not None and owner.is_alive


def list_leased_names(storage: StoragePath) -> list[str]:
    """Return the names of the runs that have a valid lease."""
    return [name for name in (storage / LEASES_DIRECTORY).list_names() if is_leased(storage, name)]


def get_oldest_lease_time(storage: StoragePath) -> float:
    """Return the Unix time at which the oldest running search started, or infinity if none is running.

    `MAX_CLOCK_SKEW_SECONDS` is subtracted, so that the result can be compared with file modification times.
    """
    leases = storage / LEASES_DIRECTORY
    owners = [_read_current_lease(leases / run_name)[1] for run_name in leases.list_names()]
    start_times = [owner.since for owner in owners if owner and owner.is_alive]
    return min(start_times, default=math.inf) - MAX_CLOCK_SKEW_SECONDS


def _release_lease(lease: Lease, is_owner_recorded: bool) -> None:
    """Delete the files of `lease` and of expired earlier leases. Raise if it has been taken over.

    `is_owner_recorded` is false if the lease file stayed empty, as on a full disk.
    """
    # Without a search key there are no long S3 retries, so an unreachable server does not delay the exit.
    directory = lease.directory.with_search_key("")
    if is_owner_recorded:
        replace(lease, directory=directory).check_ownership()
    for number in range(1, lease.number + 1):
        directory.remove(str(number))


def _read_current_lease(directory: StoragePath) -> tuple[int, LeaseOwner | None]:
    """Return the highest lease number in `directory` and its owner, or (0, None) if there is no lease."""
    # Only names are listed: on NFS, the status of a file that is being renewed can be unavailable.
    number = max((int(name) for name in directory.list_unordered_names() if name.isdecimal()), default=0)
    if not number:
        return 0, None
    try:
        content = directory.read_bytes(str(number))
    except FileNotFoundError:  # released after it was listed
        return number, None
    if not content:  # created, but the owner is not written yet
        times = (file.modified for file in directory.list_files() if file.key == str(number))
        created_at = next(times, time.time())
        return number, LeaseOwner(machine="", process=0, since=created_at, renewed=created_at)
    return number, LeaseOwner(**json.loads(content))


def _get_machine_id() -> str:
    # Containers can share a host name but have separate process IDs. Their first processes' start times
    # tell them apart.
    start_time = round(psutil.Process(min(psutil.pids())).create_time())
    return f"{socket.gethostname()} {start_time}"


def _is_process_running(process_id: int) -> bool:
    try:
        return psutil.Process(process_id).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
