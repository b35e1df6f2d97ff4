"""The files of the review queue, under `STORAGE/@served/`:

    cases/ID.json         a `ReviewCase` as it was queued
    decisions/ID-N.json   the case's `Decision` number N, counted from 1
    images/ID.zip         its `StudyImages`, if `keep_images` is on

Decisions are only appended, and only one process can create each number, so no decision overwrites another.
They alternate between `settle` and `reopen`, so a listing of names tells which cases are settled.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from pydantic import ValidationError

from tumorboard import migrations
from tumorboard.data.case_reader import read_file_case
from tumorboard.serving.review_case import CaseNotFoundError, DamagedCaseError, Decision, ReviewCase
from tumorboard.serving.study_images import StudyImages
from tumorboard.storage.path import StoragePath

ID_LENGTH = 24
_ID_PATTERN = re.compile(rf"[0-9a-f]{{{ID_LENGTH}}}")
_FILENAME_PATTERN = re.compile(rf"({_ID_PATTERN.pattern})(?:-([0-9]+))?\.json")
LISTED_DIRECTORIES = ("cases", "decisions", *migrations.FORMAT2_QUEUE_DECISION_COUNTS)


@dataclass(frozen=True)
class ReviewFiles:
    """Reads and writes the files of single cases in `directory`."""

    directory: StoragePath

    def read_case(self, record_id: str) -> ReviewCase | None:
        """Return the case with its whole history, or None if it does not exist."""
        case = self.read_queued_case(record_id)
        if case is None:
            return None
        history = [*case.history, *self._iter_decisions(record_id, first_number=len(case.history) + 1)]
        return case.with_history(history) if history else case

    def read_queued_case(self, record_id: str) -> ReviewCase | None:
        """Return the case without the decisions in `decisions/`, or None if it does not exist."""
        if not _ID_PATTERN.fullmatch(record_id):
            raise CaseNotFoundError(f"The id of a case must have {ID_LENGTH} hexadecimal digits.")
        for key in _list_record_keys(record_id):
            if (content := self.directory.read_optional_bytes(key)) is None:
                continue
            try:
                case = ReviewCase.model_validate(migrations.upgrade_review_case(json.loads(content)))
            except ValueError:  # Invalid UTF-8, JSON or fields.
                raise DamagedCaseError((self.directory / key).url) from None
            if case.id != record_id or case.prediction.label not in case.prediction.probabilities:
                raise DamagedCaseError((self.directory / key).url)
            return case
        return None

    def write_queued_case(self, case: ReviewCase) -> None:
        """Create or replace the file that `read_queued_case` reads."""
        self.directory.write_bytes(_list_record_keys(case.id)[0], case.model_dump_json().encode())

    def append_decision(self, case: ReviewCase, decision: Decision) -> bool:
        """Store `decision` after `case.history`. Return False if another decision already follows it."""
        _check_exclusive_creation(self.directory)
        key = _get_decision_key(case.id, len(case.history) + 1)
        return self.directory.create_exclusive(key, decision.model_dump_json().encode())

    def delete_case(self, case: ReviewCase) -> None:
        """Delete every file of `case`. The decisions go last, so that it never reappears as open."""
        decision_keys = [_get_decision_key(case.id, number) for number in range(len(case.history), 0, -1)]
        image_keys = [_get_study_key(case.id), migrations.get_format2_image_key(case.id)]
        for key in [*image_keys, *reversed(_list_record_keys(case.id)), *decision_keys]:
            self.directory.remove(key)

    def write_images(self, record_id: str, images: StudyImages) -> None:
        """Store the `images` of the case `record_id`."""
        self.directory.write_bytes(_get_study_key(record_id), images.to_bytes())

    def read_images(self, record_id: str) -> StudyImages:
        """Return the kept images of the case `record_id`. A case of version 0.2.0 has only one slice."""
        for key in (_get_study_key(record_id), migrations.get_format2_image_key(record_id)):
            if (content := self.directory.read_optional_bytes(key)) is None:
                continue
            try:
                if key == _get_study_key(record_id):
                    return StudyImages.from_bytes(content)
                return StudyImages.from_case(read_file_case(content, None))
            except Exception:  # The zip and image libraries raise many exception types for corrupt files.
                raise DamagedCaseError((self.directory / key).url) from None
        raise CaseNotFoundError(f"No image is stored for the case {record_id}.")

    def read_format2_png(self, record_id: str) -> bytes | None:
        """Return the PNG that version 0.2.0 kept for the case `record_id`, if there is one."""
        return self.directory.read_optional_bytes(migrations.get_format2_image_key(record_id))

    def delete_images_before(self, cutoff_timestamp: float) -> Iterator[str]:
        """Delete the images that were stored before the Unix time `cutoff_timestamp`, and yield their IDs."""
        images_directory = self.directory / "images"
        for file in images_directory.list_files():
            if file.modified < cutoff_timestamp:
                images_directory.remove(file.key)
                if match := _ID_PATTERN.match(file.key):
                    yield match[0]

    def _iter_decisions(self, record_id: str, first_number: int) -> Iterator[Decision]:
        number = first_number
        while (
            content := self.directory.read_optional_bytes(_get_decision_key(record_id, number))
        ) is not None:
            try:
                yield Decision.model_validate_json(content)
            except ValidationError:
                raise DamagedCaseError((self.directory / _get_decision_key(record_id, number)).url) from None
            number += 1


def get_case_filename(record_id: str) -> str:
    """Return the name of the file that holds the case `record_id`."""
    return f"{record_id}.json"


def parse_filename(directory_name: str, filename: str) -> tuple[str, int] | None:
    """Return the ID of the case that a listed file belongs to, and how many decisions it implies."""
    if not (match := _FILENAME_PATTERN.fullmatch(filename)):
        return None
    return match[1], int(match[2] or migrations.FORMAT2_QUEUE_DECISION_COUNTS.get(directory_name, 0))


def _list_record_keys(record_id: str) -> list[str]:
    """Return the files that can hold the case `record_id`, in order of precedence."""
    subdirectories = ["cases", *reversed(migrations.FORMAT2_QUEUE_DECISION_COUNTS)]
    return [f"{subdirectory}/{get_case_filename(record_id)}" for subdirectory in subdirectories]


def _get_decision_key(record_id: str, number: int) -> str:
    return f"decisions/{record_id}-{number}.json"


def _get_study_key(record_id: str) -> str:
    return f"images/{record_id}.zip"


@cache
def _check_exclusive_creation(directory: StoragePath) -> None:
    directory.check_exclusive_creation()
