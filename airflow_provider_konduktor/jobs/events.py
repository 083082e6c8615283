"""What following a job yields."""

from dataclasses import dataclass

from airflow_provider_konduktor.cluster.logs import Cursor
from airflow_provider_konduktor.jobs.outcome import JobRef, Outcome


@dataclass(frozen=True)
class Found:
    """The JobSet exists, and this is the one that is followed from now on."""

    job: JobRef


@dataclass(frozen=True)
class Note:
    """A sentence about the job, for a person."""

    text: str


@dataclass(frozen=True)
class Output:
    """Lines that a container printed. Give `cursor` back under `stream` to go on after them."""

    label: str
    lines: list[str]
    stream: str
    cursor: Cursor


Event = Found | Note | Output | Outcome
