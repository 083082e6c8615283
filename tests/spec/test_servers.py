"""Tests for what a server's spec may contain, and for the errors and warnings that it gets."""

import pytest
import yaml

from airflow_provider_konduktor import KonduktorLaunchOperator, KonduktorServeOperator, SpecError, render
from airflow_provider_konduktor._core.serving.only_if_better import (
    compare,
    comparison_warnings,
    validate_metadata,
)
from tests.support.jobs import driver_and_workers, task
from tests.support.servers import manifest, server, service

HEAD = "name: web\nrun: serve\nresources: {image_id: a}\n"
RANGE = "min_replicas: 1, max_replicas: 2"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("serving: {min_replicas: 0}", "4: serving.min_replicas is 0, but nothing here holds a request"),
        ("serving: {min_replicas: 3, max_replicas: 2}", "4: serving.max_replicas is below min_replicas (3)"),
        ("serving: {}\nnum_nodes: 2", "5: num_nodes is 2, but a Deployment's pods start and stop one by one"),
        ("serving: {ports: [1, 2]}", "4: serving.ports must be the one port"),
        ("serving: {probe: health}", '4: serving.probe.path is "health". Give a path that starts with /'),
        ("serving: {replicas: 2}", '4: serving.replicas is not a known key. Did you mean "m'),
        ("serving: {rollout: recreate}", '4: serving.rollout is "recreate". Give surge or replace.'),
        ("serving: {smoke: {body: a}}", "4: serving.smoke.path is required."),
        (f"serving: {{{RANGE}, metric: queue}}", "4: serving.target is required. Give the mean of queue"),
        (f"serving: {{{RANGE}, target: 0.7}}", '4: serving.target is "0.7". Give a whole percentage'),
        ("serving: {}\nservice: {}", "5: service is SkyPilot's word for serving."),
        ("service: {replica_policy: {min_replicas: 0}}", "4: service.replica_policy.min_replicas is 0"),
        (
            "service: {replicas: 1, replica_policy: {min_replicas: 1}}",
            "4: service.replicas and replica_policy both",
        ),
        ("service: {tls: {keyfile: a}}", "4: service.tls needs SkyPilot's load balancer."),
    ],
)
def test_a_mistake_is_refused_with_its_line_and_the_reason(error, text, message):
    assert error(HEAD + text).startswith(f"task.yaml:{message}")


def test_a_name_is_required_and_never_changed(error):
    assert "name is required: each run updates" in error(HEAD.replace("name: web", "serving: {}"))
    assert 'name is "My_Model", and it names a Service' in error(
        HEAD.replace("web", "My_Model") + "serving: {}"
    )


def test_each_operator_refuses_the_other_operators_spec():
    for spec in (server(), manifest("one")):
        with pytest.raises(SpecError, match=r"describes a server\. Pass it to KonduktorServeOperator"):
            KonduktorLaunchOperator(task_id="t", spec=spec).dry_run()
    for spec, message in (
        (task("a"), "serving is required"),
        (driver_and_workers("a", "b", "c"), "describes a job"),
    ):
        with pytest.raises(SpecError, match=message):
            KonduktorServeOperator(task_id="t", spec=spec).dry_run()


def test_a_missing_bound_copies_the_other(load):
    for key in ("min_replicas", "max_replicas"):
        serving = load(HEAD + f"serving: {{{key}: 3}}").server
        assert (serving.min_count, serving.max_count, serving.needs_autoscaler) == (3, 3, False)


def test_skypilots_service_is_read_as_serving(loaded):
    found = loaded("""
name: web
run: serve
resources: {image_id: a, ports: 8081, job_config: {max_restarts: 2}}
service:
  readiness_probe: {path: /v1, initial_delay_seconds: 20, post_data: {model: $M, max_tokens: 7, top_p: 0.5}}
  replica_policy: {min_replicas: 2, max_replicas: 4, target_qps_per_replica: 1}
  load_balancing_policy: round_robin
""")
    serving = found.task.server
    assert (found.task.port, serving.min_count, serving.max_count, serving.probe.startup_seconds) == (
        8081,
        2,
        4,
        3620,
    )
    assert (serving.smoke.path, serving.smoke.body) == (
        "/v1",
        '{"model": "$M", "max_tokens": 7, "top_p": 0.5}',
    )
    assert sorted(each.split()[1] for each in found.warnings) == [
        "resources.job_config.max_restarts",
        "service.load_balancing_policy",
        "service.readiness_probe",
        "service.replica_policy.target_qps_per_replica",
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda documents: documents.append(manifest("two")), "a spec holds one Deployment"),
        (lambda documents: documents.append({"kind": "ConfigMap"}), "Create any other object beforehand"),
        (lambda documents: documents[0].update(kind="deployment"), 'kind is "deployment". A spec is'),
        (
            lambda documents: documents.append(documents.pop(0) | {"kind": "StatefulSet"}),
            'kind is "StatefulSet". A spec is',
        ),
        (lambda documents: documents.append(service()), "is that of another Service in the file"),
        (lambda documents: documents[0]["metadata"].clear(), "metadata.name is required"),
        (
            lambda documents: documents[0]["spec"].update(paused=True),
            "would keep the Deployment from rolling out",
        ),
        (lambda documents: documents[0]["spec"].update(replica=2), 'Did you mean "replicas"'),
        (lambda documents: documents[0]["spec"].pop("selector"), "spec.selector is required"),
        (lambda documents: documents[1]["metadata"].update(namespace="a"), "must be the Deployment's"),
        (
            lambda documents: documents[1].update(service(app="wbe")),
            "selector.app is not a label of the Deployment's",
        ),
        (
            lambda documents: documents[1]["spec"]["ports"][0].update(targetPort="http"),
            "targetPort names no port",
        ),
        (lambda documents: documents[1].update(apiVersion="v2"), 'apiVersion is "v2". Give v1.'),
    ],
)
def test_a_mistake_in_a_manifest_is_refused(error, change, message):
    change(documents := [manifest("one"), service()])
    assert message in error(yaml.safe_dump_all(documents))


@pytest.mark.parametrize(
    ("new", "is_better"),
    [((0.9, 5), True), ((0.8, 4), True), (("0.81", "5"), True), ((0.8, 5), False), ((0.99, 6), False)],
)
def test_a_version_is_better_if_one_score_is_better_and_none_is_worse(new, is_better):
    goals = {"accuracy": "higher", "loss": "lower"}
    assert compare(dict(zip(goals, new, strict=True)), {"accuracy": 0.8, "loss": 5}, goals)[0] is is_better
    assert compare(dict(zip(goals, new, strict=True)), {}, goals)[0]


@pytest.mark.parametrize(
    "metadata",
    [
        {},
        {"a": None},
        {"a": "high"},
        {"a": True},
        {"a": float("nan")},
        {"a": "inf"},
        [1],
        {"a": 1, "b": "x" * 5000},
    ],
)
def test_metadata_that_cannot_be_compared_or_kept_is_refused(metadata):
    with pytest.raises(SpecError, match="metadata"):
        validate_metadata(metadata, {"a": "higher"})


def test_a_goal_is_checked_as_the_dag_is_parsed():
    with pytest.raises(ValueError, match='"higher" or "lower"'):
        KonduktorServeOperator(task_id="t", spec="a.yaml", only_if_better={"accuracy": "max"})
    for metadata in (None, {"accuracy": "{{ 1 }}"}):
        with pytest.raises(ValueError, match="compares 'acuracy', and metadata has only"):
            KonduktorServeOperator(
                task_id="t", spec="a.yaml", metadata=metadata, only_if_better={"acuracy": "higher"}
            )


def test_a_score_that_is_dropped_or_cannot_be_compared_gets_a_warning():
    goals = {"accuracy": "higher"}
    assert not [*comparison_warnings({"accuracy": 1}, {"accuracy": 0.8, "note": "text"}, goals)]
    assert "metadata lacks accuracy" in next(comparison_warnings({}, {"accuracy": 0.8}, {}))
    assert "accuracy is not compared" in next(comparison_warnings({"accuracy": 0.1}, {}, goals))
    assert compare({"accuracy": 0.1}, {}, goals) == (True, "")


def test_a_service_that_targets_an_unknown_port_gets_a_warning(caplog):
    for port, warned in ((8000, False), (9000, True)):
        render(yaml.safe_dump_all([manifest("one", port=port), service()]))
        assert ("targetPort leads to a port that no container lists" in caplog.text) == warned
