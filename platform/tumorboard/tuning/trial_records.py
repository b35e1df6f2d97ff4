"""The file that each trial of a member leaves in the run, from which a search resumes."""

from collections.abc import Mapping
from typing import Any, Literal

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial, TrialState

from tumorboard.runs.run import TRIALS_DIRECTORY, Run
from tumorboard.settings import Settings

OPTUNA_STATES = {"complete": TrialState.COMPLETE, "pruned": TrialState.PRUNED, "failed": TrialState.FAIL}


class TrialRecord(Settings):
    """The outcome of one trial. The field names are those of the stored JSON."""

    parameters: dict[str, Any]  # in Optuna's encoding
    state: Literal["complete", "pruned", "failed"]
    loss: float | None = None
    curve: tuple[float, ...] = ()  # the loss after each epoch except the last
    cause: str = ""  # of a failure
    workers: int = 1  # the DDP world size
    started: float  # as a time.time() value
    seconds: float = 0

    def to_optuna_trial(self, distributions: Mapping[str, BaseDistribution]) -> FrozenTrial:
        return optuna.trial.create_trial(
            state=OPTUNA_STATES[self.state],
            value=self.loss,
            params=self.parameters,
            distributions=dict(distributions),
            intermediate_values=dict(enumerate(self.curve, 1)),
            user_attrs={"cause": self.cause} if self.cause else {},
        )


def write_trial(run: Run, member: str, trial_id: str, record: TrialRecord) -> None:
    (run.directory / TRIALS_DIRECTORY / member).write_json(f"{trial_id}.json", record.model_dump(mode="json"))


def read_trials(run: Run, member: str) -> list[TrialRecord]:
    """Return the recorded trials of `member`, in the order in which they started."""
    directory = run.directory / TRIALS_DIRECTORY / member
    records = [TrialRecord.model_validate(directory.read_json(name)) for name in directory.list_names()]
    return sorted(records, key=lambda record: record.started)
