"""check and gpus."""

from contextlib import suppress
from dataclasses import asdict, astuple

from airflow_provider_konduktor._core.checks import check as checks
from airflow_provider_konduktor.cli.console import table
from airflow_provider_konduktor.cli.runner import DONE, FAILED, Call, CommandHook
from airflow_provider_konduktor.exceptions import ClusterError


def check(call: Call) -> int:
    hook = CommandHook(call.connector, call.console)
    with suppress(ClusterError):  # The first check reports it.
        call.name_the_cluster()
    found = hook.check(namespace=call.args.namespace)
    rows = ((each.name, each.status, f"{each.detail}\n{each.remedy}".strip()) for each in found)
    call.console.answer(list(map(asdict, found)), table("CHECK STATUS DETAIL", rows))
    return FAILED if any(each.status == checks.FAILED for each in found) else DONE


def gpus(call: Call) -> int:
    counts = call.hook.gpus()
    text = table("TYPE RESOURCE NODES TOTAL UNAVAILABLE FREE MOST_FREE_ON_A_NODE", map(astuple, counts))
    call.console.answer(list(map(asdict, counts)), text if counts else "No node has a GPU now.")
    if any(each.free is None for each in counts):
        call.console.info("To count the free ones needs a right that `airflow konduktor check` names.")
    return DONE
