"""These operators maintain a cluster: they check it, clean it up, and label and test its nodes."""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from datetime import timedelta
from typing import Any

from airflow.sdk import Context

from airflow_provider_konduktor._core.checks.check import NAMES
from airflow_provider_konduktor._runtime.arguments import check_seconds
from airflow_provider_konduktor._runtime.options import copy_options
from airflow_provider_konduktor.operators.base import ReportingOperator

CUDA_IMAGE = "nvidia/cuda:12.8.1-base-ubuntu24.04"
FAULT_NAMES = (
    r"S?Xid [1-9]\d*|nvidia-peermem|RmInitAdapter",
    'names such as "Xid 63", "SXid 12028" or "nvidia-peermem"',
)


class KonduktorCleanupOperator(ReportingOperator):
    """Stop jobs whose tasks have ended, and delete objects that a crash left without an owner.

    It touches only the objects of this Airflow installation, so `[konduktor] installation_id` must be set. It
    returns the names of the objects under the keys `stopped` and `removed`.

    Args:
        dry_run: If true, log and return what would be done, but change nothing.
        konduktor_conn_id: The connection to the cluster. See `KonduktorHook`.
        namespace: The namespace to clean up. Defaults to the connection's. Templated.
    """

    def __init__(self, *, dry_run: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # `dry_run` is already the name of a method of every operator.
        self.is_dry_run = _check_bool("dry_run", dry_run)

    def execute(self, context: Context) -> dict[str, list[str]]:
        from airflow_provider_konduktor._runtime.admin.cleanup import clean_up

        return clean_up(self._task(context), self.namespace, self.is_dry_run)


class KonduktorCheckOperator(ReportingOperator):
    """Check that a cluster is ready to run jobs.

    It checks the API server, JobSet and its controller, each permission, the queue, the bucket and the GPUs.
    It logs each result with its remedy, and returns the results by name. It raises `ClusterError` if a check
    has failed.

    Args:
        require: The names of checks that must be "ok", such as "may-serve". Other checks also pass with the
            status "off" or "warning".
        konduktor_conn_id: The connection to the cluster. See `KonduktorHook`.
        namespace: The namespace to check. Defaults to the connection's. Templated.
    """

    def __init__(self, *, require: Collection[str] = (), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.require = _check_names("require", require, "|".join(NAMES), f"some of {', '.join(NAMES)}")

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_provider_konduktor._runtime.reporting import report_checks
        from airflow_provider_konduktor.hooks.konduktor import KonduktorHook

        checks = KonduktorHook(self.konduktor_conn_id).check(namespace=self.namespace)
        return report_checks(self.log, context, checks, self.require)


class _NodeOperator(ReportingOperator):
    template_fields: Sequence[str] = ("namespace", "node_selector")

    def __init__(self, *, node_selector: str = "", timeout: float | timedelta = 1200, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(node_selector, str):
            raise ValueError(f'node_selector must be text such as "pool=research", not {node_selector!r}.')
        self.node_selector = node_selector
        self.timeout = _check_duration("timeout", timeout)


class GpuLabelOperator(_NodeOperator):
    """Label the nodes whose NVIDIA GPUs have no known label, by running `nvidia-smi` on them.

    It returns the nodes under the keys `labelled`, `pending`, `skipped` and `failed`, and raises
    `ClusterError` if any node has failed. See docs/guides/nodes.md.

    Args:
        wait_for_completion: If false, start the Jobs that run `nvidia-smi` and return at once. The next run
            reads their results.
        image: An image in which NVIDIA's container runtime makes `nvidia-smi` work.
        node_selector: A label selector for the nodes, such as "pool=research". Templated.
        timeout: How long to wait for the Jobs, in seconds or as a timedelta. Each Job needs one free GPU.
        konduktor_conn_id: The connection to the cluster. See `KonduktorHook`.
        namespace: The namespace in which the Jobs run. Defaults to the connection's. Templated.
    """

    def __init__(self, *, wait_for_completion: bool = True, image: str = CUDA_IMAGE, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.wait_for_completion = wait_for_completion
        self.image = image

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_provider_konduktor._runtime.admin.nodes import GpuLabelOptions, label

        return label(copy_options(GpuLabelOptions, self), self._task(context))


class NodeHealthOperator(_NodeOperator):
    """Find GPU faults in the nodes' kernel logs, and optionally taint faulty nodes until they pass a test.

    It raises `ClusterError` if a log cannot be read, or if a faulty node stays in use because of `max_share`.
    See docs/guides/nodes.md.

    Args:
        taint: If true, taint faulty nodes, and remove the taint from those that pass `test`. If false, only
            report the faults.
        max_share: The largest fraction of the cluster's GPU nodes that may have the taint, from 0 to 1.
        test: A shell command that runs with all the GPUs of a node that an earlier run tainted. If it exits
            with 0, the taint is removed.
        test_image: The image in which `test` runs.
        kernel_log_file: A file to read on each node, instead of running `dmesg`. Templated.
        kernel_log_stream: The fields that select the kernel's lines in the connection's log store, such as
            `{"job": "kernel"}`. If this is given, the store is read instead of the nodes.
        since: How far back to search the log store, in seconds or as a timedelta.
        ignore: Faults not to act on, such as "Xid 109" or "nvidia-peermem".
        count: Further errors to treat as hardware faults, such as "Xid 63" or "SXid 12028".
        node_selector: A label selector for the nodes, such as "pool=research". Templated.
        timeout: How long to wait for the tests. The Jobs that read the logs get 3 minutes at most.
        konduktor_conn_id: The connection to the cluster. See `KonduktorHook`.
        namespace: The namespace in which the Jobs run. Defaults to the connection's. Templated.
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
        self.taint = _check_bool("taint", taint)
        self.max_share = max_share
        self.test = test
        self.test_image = test_image
        self.kernel_log_file = kernel_log_file
        self.kernel_log_stream = kernel_log_stream
        self.since = _check_duration("since", since)
        self.ignore = _check_names("ignore", ignore, *FAULT_NAMES)
        self.count = _check_names("count", count, *FAULT_NAMES)

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_provider_konduktor._core.nodes.health import Policy
        from airflow_provider_konduktor._runtime.admin.nodes import NodeHealthOptions, check_health

        options = copy_options(NodeHealthOptions, self, policy=copy_options(Policy, self, act=self.taint))
        return check_health(options, self._task(context))


def _check_bool(name: str, value: bool) -> bool:
    """Reject anything but a bool, since a template that renders to "False" would count as true."""
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return value


def _check_duration(name: str, value: float | timedelta) -> float:
    if (seconds := check_seconds(name, value)) is None or not math.isfinite(seconds):
        raise ValueError(f"{name} must be seconds above 0 or a timedelta, not {value!r}.")
    return seconds


def _check_names(name: str, values: Collection[str], pattern: str, examples: str) -> list[str]:
    is_list = isinstance(values, Collection) and not isinstance(values, str)
    if not (is_list and all(isinstance(value, str) and re.fullmatch(pattern, value) for value in values)):
        raise ValueError(f"{name} must be a list with {examples}, not {values!r}.")
    return sorted(values)
