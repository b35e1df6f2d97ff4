"""Aliases: names such as `production` that point at promoted models.

An alias is an append-only log with one file for each event, so an update is atomic and loses no history.
"""

import secrets
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal

from tumorboard.errors import TumorboardError
from tumorboard.settings import Settings
from tumorboard.storage.path import StoragePath

ALIASES_DIRECTORY = "@aliases"  # a run's name cannot contain "@"


class AliasEvent(Settings):
    """A promotion or a rollback. The field names are part of the stored format."""

    action: Literal["promote", "rollback"]
    time: datetime
    model: str  # the name of the model that the alias points at after this event
    row: str  # that model's leaderboard row
    folder: str  # the name of the model's copy in `Alias.models_directory`
    forced: tuple[str, ...] = ()  # the failed promotion checks that --force overrode


@dataclass(frozen=True)
class Alias:
    """An alias in `storage`. It exists once it has an event."""

    storage: StoragePath
    name: str

    @property
    def models_directory(self) -> StoragePath:
        """The directory with a copy of every model that was promoted to this alias."""
        return self.storage / ALIASES_DIRECTORY / self.name / "models"

    @property
    def _history_directory(self) -> StoragePath:
        return self.storage / ALIASES_DIRECTORY / self.name / "history"

    def read_history(self) -> list[AliasEvent]:
        """Return all events, oldest first."""
        return [self._read_event(filename) for filename in self._history_directory.list_names()]

    def read_current_event(self) -> AliasEvent | None:
        """Return the latest event, or None if the alias does not exist."""
        filenames = self._history_directory.list_names()
        return self._read_event(filenames[-1]) if filenames else None

    def append_event(self, event: AliasEvent) -> AliasEvent:
        """Store `event` as the latest one and return it.

        Concurrent writers get the same sequence number. The random suffix keeps both files, and gives them
        the same order for every reader.
        """
        sequence_number = len(self._history_directory.list_names())
        filename = f"{sequence_number:08}-{secrets.token_hex(4)}.json"
        self._history_directory.write_json(filename, event.model_dump(mode="json"))
        return event

    def read_promotion_stack(self) -> list[AliasEvent]:
        """Return an event for each promotion that has not been rolled back. The last one is current."""
        stack: list[AliasEvent] = []
        for event in self.read_history():
            if event.action == "rollback":  # it replaces the event that it restores, and all later ones
                while stack and stack.pop().folder != event.folder:
                    pass
            stack.append(event)
        return stack

    def roll_back(self) -> AliasEvent:
        """Point the alias at the previous model. Each further call goes back one more promotion."""
        stack = self.read_promotion_stack()
        if len(stack) < 2:
            raise TumorboardError(f"The alias {self.name} has no earlier model to roll back to.")
        return self.append_event(stack[-2].model_copy(update={"action": "rollback", "time": get_utc_time()}))

    def _read_event(self, filename: str) -> AliasEvent:
        return AliasEvent.model_validate(self._history_directory.read_json(filename))


def list_alias_names(storage: StoragePath) -> list[str]:
    """Return the names of the aliases in `storage` that point at a model."""
    names = (storage / ALIASES_DIRECTORY).list_names()
    return [name for name in names if Alias(storage, name).read_current_event()]


def get_utc_time() -> datetime:
    """Return the current time in UTC, truncated to seconds."""
    return datetime.now(UTC).replace(microsecond=0)
