"""The entries of a study's explanation. The field names are public in Python, JSON and HTTP."""

from pydantic import BaseModel


class SliceEvidence(BaseModel, frozen=True):
    """One slice's part of the evidence for the target class, from -1 (against it) to 1."""

    slice: int
    path: str | None
    evidence: float


class SequenceEvidence(BaseModel, frozen=True):
    """How far the study's log-odds of the target class fall if the other sequences replace this one."""

    name: str
    evidence: float
