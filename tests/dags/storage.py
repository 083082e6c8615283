"""Defines the DAGs for tests of buckets and secrets."""

from datetime import timedelta

from airflow.sdk import DAG

from airflow_provider_konduktor import KonduktorLaunchOperator, KonduktorSecretOperator

NAMESPACE = "{{ dag_run.conf.namespace }}"
COMMON = {"konduktor_conn_id": "konduktor_bucket", "namespace": NAMESPACE, "deferrable": False}
LEAKY = """
num_nodes: 2
resources: {image_id: "busybox:1.37"}
secrets:
  - shared
  - WRITTEN: "{{ dag_run.conf.start }}-written"
envs: {CODE: "{{ dag_run.conf.code }}"}
run: |
  set -x
  env | grep -e hushed -e SECRET_ACCESS
  printf %s "$FROM_VARIABLE" | base64
  echo "$FROM_VARIABLE $FROM_CONNECTION $FROM_SECRET $SHARED $WRITTEN" | sha256sum
  until [ -e /konduktor/output/go ]; do sleep 1; done 2>/dev/null
  cd $KONDUKTOR_OUTPUT_DIR
  [ $CODE != 0 ] || printf '%3000s{"token": "%s"}' "" "$FROM_VARIABLE" > result.json
  exit $CODE
"""

with DAG("resuming", default_args={"retries": 1, "retry_delay": timedelta(0)}):
    KonduktorLaunchOperator(
        task_id="train", spec="tasks/resuming.yaml", envs={"TRY": "{{ ti.try_number }}"}, **COMMON
    )

for mode, deferrable in (("deferred", True), ("worker", False)):
    with DAG(f"secrets_{mode}"):
        share = KonduktorSecretOperator(
            task_id="share", name="shared", data={"SHARED": "variable:shared"}, namespace=NAMESPACE
        )
        share >> KonduktorLaunchOperator(
            task_id="train",
            spec=LEAKY,
            envs={
                "SKYPILOT_DOCKER_USERNAME": "robot",
                "SKYPILOT_DOCKER_PASSWORD": "{{ dag_run.conf.start }}-registry",
            },
            overrides={"resources": {"job_config": {"grace_seconds": 5}}},
            secret_envs={
                "FROM_VARIABLE": "variable:plain",
                "FROM_CONNECTION": "connection:db.extra.note",
                "FROM_SECRET": "secret:theirs/key",
            },
            on_finish_action="keep",
            **COMMON | {"deferrable": deferrable},
        )
