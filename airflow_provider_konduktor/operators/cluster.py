"""Look after the cluster."""

from __future__ import annotations

import math
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow_provider_konduktor._core.checks.check import NAMES
from airflow_provider_konduktor._runtime.arguments import check_seconds
from airflow_provider_konduktor._runtime.options import copy_options
from airflow_provider_konduktor.operators.base import ClusterOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

CUDA_IMAGE = "nvidia/cuda:12.8.1-base-ubuntu24.04"
FAULT_NAMES = (
    r"S?Xid [1-9]\d*|nvidia-peermem|RmInitAdapter",
    'names such as "Xid 63", "SXid 12028" or "nvidia-peermem"',
)


class _ReportingOperator(ClusterOperator):
    """An operator that returns a report, each key of which becomes an XCom."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.multiple_outputs = True


class KonduktorCleanupOperator(_ReportingOperator):
    """Stop this Airflow's jobs whose tasks have ended, and remove objects that a crash left with no owner.

    It needs `[konduktor] installation_id`. It returns the names under `stopped` and `removed`.

    Args:
        dry_run: Say and return what would be done, and change nothing.
        konduktor_conn_id: As for `KonduktorHook`.
        namespace: By default the connection's. Templated.
    """

    def __init__(self, *, dry_run: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Not under its own name, which is a method of every operator.
        self.changes_nothing = _check_switch("dry_run", dry_run)

    def execute(self, context: Context) -> dict[str, list[str]]:
        from airflow_provider_konduktor._runtime.admin.cleanup import clean_up

        return clean_up(self._task(context), self.namespace, self.changes_nothing)


class KonduktorCheckOperator(_ReportingOperator):
    """Check the server, JobSet and its controller, each permission, the queue, the bucket and the GPUs.

    It logs each with its remedy, returns them by name, and raises `ClusterError` if one has failed.

    Args:
        require: Names of checks that must be "ok", where "off" or "warning" would pass, such as "may-serve".
        konduktor_conn_id: As for `KonduktorHook`.
        namespace: By default the connection's. Templated.
    """

    def __init__(self, *, require: Collection[str] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.require = _check_names("require", require, "|".join(NAMES), f"some of {', '.join(NAMES)}")

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_provider_konduktor._runtime.reporting import conclude_checks
        from airflow_provider_konduktor.hooks.konduktor import KonduktorHook

        checks = KonduktorHook(self.konduktor_conn_id).check(namespace=self.namespace)
        return conclude_checks(self.log, context, checks, self.require)


class _NodeOperator(_ReportingOperator):
    template_fields: Sequence[str] = ("namespace", "node_selector")

    def __init__(self, *, node_selector: str = "", timeout: float | timedelta = 1200, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(node_selector, str):
            raise ValueError(f'node_selector must be text such as "pool=research", not {node_selector!r}.')
        self.node_selector = node_selector
        self.timeout = _check_limit("timeout", timeout)


class GpuLabelOperator(_NodeOperator):
    """Label each node whose NVIDIA GPUs have no label that we know, from what `nvidia-smi` says there.

    It returns the nodes under `labelled`, `pending`, `skipped` and `failed`, and raises `ClusterError` if any
    is under the last. See docs/nodes.md.

    Args:
        wait_for_completion: If false, start the Jobs and return. The next run reads their answers.
        image: One in which NVIDIA's runtime makes `nvidia-smi` work.
        node_selector: A label selector, such as "pool=research". Templated.
        timeout: How long to wait for the Jobs, each of which needs one free GPU.
        konduktor_conn_id: As for `KonduktorHook`.
        namespace: Where the Jobs run. By default the connection's. Templated.
    """

    def __init__(self, *, wait_for_completion: bool = True, image: str = CUDA_IMAGE, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.wait_for_completion = wait_for_completion
        self.image = image

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_provider_konduktor._runtime.admin.nodes import GpuLabelOptions, label

        return label(copy_options(GpuLabelOptions, self), self._task(context))


class NodeHealthOperator(_NodeOperator):
    """Find GPU faults in the nodes' kernel logs, and if asked, taint those nodes until they pass a test.

    It raises `ClusterError` if a log cannot be read, or if `max_share` leaves a faulty node in use. See
    docs/nodes.md.

    Args:
        taint: Taint faulty nodes, and test and lift. If false, it only reports.
        max_share: The most of the cluster's GPU nodes that may have the taint, from 0 to 1.
        test: A shell command, run with all the GPUs of a node that an earlier run tainted. If it exits with
            0, the taint is lifted.
        test_image: The image for that.
        kernel_log_file: Read this file on each node, in place of `dmesg`. Templated.
        kernel_log_stream: Read the connection's log store instead, where the kernel's lines have these
            fields, such as `{"job": "kernel"}`.
        since: How far back to look in the store.
        ignore: Faults not to act on, such as "Xid 109" or "nvidia-peermem".
        count: Others to take for hardware faults, such as "Xid 63" or "SXid 12028".
        node_selector: A label selector, such as "pool=research". Templated.
        timeout: How long to wait for the tests. The Jobs that read the logs get 3 minutes at most.
        konduktor_conn_id: As for `KonduktorHook`.
        namespace: Where the Jobs run. By default the connection's. Templated.
    """

    template_fields: Sequence[str] = (*_NodeOperator.template_fields, "kernel_log_file")

    def __init__(
        self,
        *,
        taint: bool = False,
        max_share: float = 0.25,
        test: str | None = None,
        test_image: str = CUDA_IMAGE,
        kernel_log_file: str | None = None,
        kernel_log_stream: Mapping[str, str] | None = None,
        since: float | timedelta = timedelta(days=1),
        ignore: Collection[str] = (),
        count: Collection[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if isinstance(max_share, bool) or not (isinstance(max_share, int | float) and 0 <= max_share <= 1):
            raise ValueError(f"max_share must be a number from 0 to 1, not {max_share!r}.")
        if not (test is None or (isinstance(test, str) and test.strip())):
            raise ValueError(f"test must be a shell command, not {test!r}.")
        if kernel_log_stream is not None:
            pairs = kernel_log_stream.items() if isinstance(kernel_log_stream, Mapping) else ()
            if not (pairs and all(isinstance(text, str) and text for pair in pairs for text in pair)):
                raise ValueError(
                    'kernel_log_stream must be fields with their values, such as {"job": "kernel"}.'
                )
            if kernel_log_file:
                raise ValueError("Give kernel_log_file or kernel_log_stream, and not both.")
        self.taint = _check_switch("taint", taint)
        self.max_share = max_share
        self.test = test
        self.test_image = test_image
        self.kernel_log_file = kernel_log_file
        self.kernel_log_stream = kernel_log_stream
        self.since = _check_limit("since", since)
        self.ignore = _check_names("ignore", ignore, *FAULT_NAMES)
        self.count = _check_names("count", count, *FAULT_NAMES)

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_provider_konduktor._core.nodes.health import Policy
        from airflow_provider_konduktor._runtime.admin.nodes import NodeHealthOptions, check_health

        options = copy_options(NodeHealthOptions, self, policy=copy_options(Policy, self, act=self.taint))
        return check_health(options, self._task(context))


def _check_switch(name: str, value: bool) -> bool:
    """A template that renders to "False" would be true."""
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return value


def _check_limit(name: str, value: float | timedelta) -> float:
    if (seconds := check_seconds(name, value)) is None or not math.isfinite(seconds):
        raise ValueError(f"{name} must be seconds above 0 or a timedelta, not {value!r}.")
    return seconds


def _check_names(name: str, given: Collection[str], form: str, examples: str) -> list[str]:
    listed = isinstance(given, Collection) and not isinstance(given, str)
    if not (listed and all(isinstance(each, str) and re.fullmatch(form, each) for each in given)):
        raise ValueError(f"{name} must be a list with {examples}, not {given!r}.")
    return sorted(given)
