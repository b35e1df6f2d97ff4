"""File operations that are also correct on NFS, where other machines change the same directories.

An NFS client caches a directory's entries, including the absence of a name, for up to a minute. It also
loses access to an open file as soon as another client replaces or deletes it.
"""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

MAX_READ_ATTEMPTS = 5
OPEN_FILE_PREFIX = ".nfs"  # NFS renames a deleted file to this prefix while a process has it open


def revalidate_entry(path: Path) -> None:
    """Make the next lookup of `path` see what other machines have written.

    Opening a directory makes an NFS client compare its cached entries with the server. A cached absence is
    an entry of the nearest ancestor that exists.
    """
    for directory in path.parents:
        with suppress(OSError):
            os.scandir(directory).close()
            return


def read_file(path: Path) -> bytes:
    """Return the current content of `path`, even if another machine has just created or replaced it."""
    for _ in range(MAX_READ_ATTEMPTS - 1):
        try:
            return path.read_bytes()
        except FileNotFoundError:
            revalidate_entry(path)
            if not path.exists():
                raise
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
            revalidate_entry(path)
    return path.read_bytes()


def remove_path(path: Path) -> None:
    """Delete the file or directory `path`. On NFS, a directory with a file that is still open remains."""

    def handle_error(_function: object, failed_path: str, error: BaseException) -> None:
        code = getattr(error, "errno", None)
        is_open = code in (errno.EBUSY, errno.ENOTEMPTY) and _has_only_open_files(Path(failed_path))
        if not is_open and code not in (errno.ENOENT, errno.ESTALE):
            raise error

    revalidate_entry(path)
    if path.is_dir():
        shutil.rmtree(path, onexc=handle_error)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def replace_atomically(target: Path, keep_existing: bool = False) -> Iterator[Path]:
    """Yield a temporary path beside `target`, and rename it to `target` if the block succeeds.

    With `keep_existing`, a `target` that exists by then stays, because other machines may have it open.
    """
    with _reserve_temporary_path(target) as temporary_path:
        yield temporary_path
        _flush_file(temporary_path)
        if keep_existing:
            revalidate_entry(target)
        if not (keep_existing and target.exists()):
            temporary_path.replace(target)


def create_file(target: Path, content: bytes) -> None:
    """Create `target` with its whole `content`. All concurrent callers but one get `FileExistsError`."""
    if not content:
        target.parent.mkdir(parents=True, exist_ok=True)
        target.touch(exist_ok=False)
        return
    with _reserve_temporary_path(target) as temporary_path:
        temporary_path.write_bytes(content)
        _flush_file(temporary_path)
        try:
            target.hardlink_to(temporary_path)
        except FileExistsError:
            # If the server's reply is lost, NFS repeats the request, which then finds its own link.
            revalidate_entry(target)
            if not target.samefile(temporary_path):
                raise


@contextmanager
def _reserve_temporary_path(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    # Cache pruning recognizes temporary files by this name.
    temporary_path = target.with_name(f".{uuid.uuid4().hex}-{target.name}")
    try:
        yield temporary_path
    finally:
        temporary_path.unlink(missing_ok=True)


def _flush_file(path: Path) -> None:
    """Write `path` to the disk. Otherwise a power failure could leave it empty under its final name."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _has_only_open_files(path: Path) -> bool:
    names = [name for _, _, filenames in path.walk() for name in filenames] if path.is_dir() else [path.name]
    return all(name.startswith(OPEN_FILE_PREFIX) for name in names)
