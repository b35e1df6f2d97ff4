"""Extracts zip archives, with size limits and without writing outside the output directory."""

import shutil
import zipfile
from pathlib import Path, PureWindowsPath

from tumorboard.errors import TumorboardError

MAX_FILE_COUNT = 500_000
MAX_EXTRACTED_BYTES = 64 * 2**30
MAX_COMPRESSION_RATIO = 100  # applies to the extracted bytes beyond RATIO_EXEMPT_BYTES
RATIO_EXEMPT_BYTES = 2**28


def is_zip(path: Path) -> bool:
    """Return whether `path` is a file with the suffix `.zip`."""
    return path.suffix.casefold() == ".zip" and path.is_file()


def extract_zip(archive_path: Path, output_directory: Path, name: str) -> None:
    """Extract all files of the archive into `output_directory`. Error messages call the archive `name`.

    Limits and member paths are checked before any file is written. Checking the declared sizes suffices,
    because `zipfile` never reads beyond them. Symbolic links are written as regular files.
    """
    try:
        with zipfile.ZipFile(archive_path, metadata_encoding="utf-8") as archive:
            members = [member for member in archive.infolist() if not member.filename.endswith(("/", "\\"))]
            output_directory.mkdir(parents=True, exist_ok=True)
            _check_limits(members, archive_path.stat().st_size, shutil.disk_usage(output_directory).free)
            output_paths = [join_untrusted_path(output_directory, member.filename) for member in members]
            for member, output_path in zip(members, output_paths, strict=True):
                output_path.parent.mkdir(parents=True, exist_ok=True)
                if output_path.exists():
                    raise ValueError(f"it contains {member.filename} twice")
                with archive.open(member) as input_file, output_path.open("xb") as output_file:
                    shutil.copyfileobj(input_file, output_file)
    except UnicodeDecodeError:
        raise TumorboardError(
            f"{name} has file names that are not UTF-8. Extract it, and pass the directory."
        ) from None
    except Exception as error:  # zipfile and its codecs raise many exception types for corrupt files
        raise TumorboardError(f"{name} can't be extracted: {str(error).rstrip('.')}.") from None


def join_untrusted_path(directory: Path, name: str) -> Path:
    """Join an archive member's name or an S3 key to `directory`. Raise `ValueError` if it would escape."""
    path = PureWindowsPath(name)  # recognizes both kinds of slash, and drive letters
    if path.anchor or ".." in path.parts or not path.parts:
        raise ValueError(f"the entry {name} points outside the output directory")
    return directory.joinpath(*path.parts)


def _check_limits(members: list[zipfile.ZipInfo], archive_bytes: int, free_bytes: int) -> None:
    if len(members) > MAX_FILE_COUNT:
        raise ValueError(f"it has {len(members):,} files, and the limit is {MAX_FILE_COUNT:,}")
    extracted_bytes = sum(member.file_size for member in members)
    limits = {
        "the limit": MAX_EXTRACTED_BYTES,
        "the limit for an archive of its size": RATIO_EXEMPT_BYTES + MAX_COMPRESSION_RATIO * archive_bytes,
        "the free space for temporary files": free_bytes,
    }
    for description, limit in limits.items():
        if extracted_bytes > limit:
            raise ValueError(
                f"it expands to {extracted_bytes // 2**20:,} MiB, and {description} is {limit // 2**20:,} MiB"
            )
