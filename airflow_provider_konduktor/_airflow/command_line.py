"""Let a CLI command read connections from Airflow's database, and notice an outage of that database."""

import os

from airflow import settings
from sqlalchemy.exc import SQLAlchemyError


def use_the_database() -> None:
    """Make the Task SDK look for connections and variables in the database, as a server does."""
    os.environ.setdefault("_AIRFLOW_PROCESS_CONTEXT", "server")


def database_error() -> str | None:
    """Return why the database does not answer, or None if it does.

    Airflow itself reports an outage as a connection that does not exist.
    """
    if settings.engine is None or settings.engine.dialect.name == "sqlite":
        return None
    try:
        settings.engine.connect().close()
    except SQLAlchemyError as error:
        return str(error).splitlines()[0]
    return None
