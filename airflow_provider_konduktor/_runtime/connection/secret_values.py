"""Fetch secret values from Airflow's variables and connections, and have Airflow mask them."""

import json

from airflow.sdk import BaseHook, Variable
from airflow.sdk.exceptions import AirflowNotFoundException
from airflow.sdk.log import mask_secret

from airflow_provider_konduktor._core.kube.masks import whole_forms
from airflow_provider_konduktor._core.spec.secrets import VARIABLE, Reference
from airflow_provider_konduktor._core.spec.text import as_text
from airflow_provider_konduktor._core.spec.tree import dig
from airflow_provider_konduktor.exceptions import SecretError


def mask_value(value: str) -> str:
    """Have Airflow mask a value, and return it.

    Airflow's masking gets slower with each text that it knows, so it is not given the single lines of a
    multi-line value. Our own log reader masks those.
    """
    if forms := sorted(whole_forms(value)):
        mask_secret([*forms])
    return value


def fetch_secret(reference: Reference, where: str) -> str:
    """Return the masked value of an Airflow variable or of a connection's field.

    Airflow reports an outage of its secrets backend as a missing value, so the error allows a retry.
    """
    if reference.kind == VARIABLE:
        if (value := Variable.get(reference.name, default=None)) is None:
            raise SecretError(f"{where} needs the Airflow variable {reference.name}, and there is none.")
        return mask_value(as_text(value))
    try:
        connection = BaseHook.get_connection(reference.name)
    except AirflowNotFoundException:
        raise SecretError(f"{where} needs the connection {reference.name}, and there is none.") from None
    field, _, key = reference.key.partition(".")
    value = getattr(connection, field)
    if key:
        try:
            value = dig(json.loads(value or "{}"), key)
        except ValueError:
            value = None
    if value in (None, ""):
        raise SecretError(
            f"{where} needs the {reference.key} of the connection {reference.name}, which has none."
        )
    return mask_value(as_text(value))
