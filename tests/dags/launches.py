"""Defines DAGs that launch and sense jobs in a real Airflow. A run's conf gives the namespace and the job."""

from datetime import timedelta

from airflow.sdk import DAG, Asset, task

from airflow_provider_konduktor import JobSetSensor, KonduktorLaunchOperator

NAMESPACE = "{{ dag_run.conf.namespace }}"
FROM_CONF = {"spec": "tasks/from_conf.yaml", "namespace": NAMESPACE}

for mode, deferrable in (("deferred", True), ("worker", False)):
    with DAG(f"launch_{mode}"):
        KonduktorLaunchOperator(task_id="train", deferrable=deferrable, **FROM_CONF)

    with DAG(f"impatient_{mode}"):
        KonduktorLaunchOperator(
            task_id="train", deferrable=deferrable, queue_timeout=timedelta(seconds=15), **FROM_CONF
        )

with DAG("retrying", default_args={"retries": 1, "retry_delay": timedelta(0)}):
    KonduktorLaunchOperator(task_id="train", deferrable=False, log_ranks="all", **FROM_CONF)

with DAG("timed_out"):
    KonduktorLaunchOperator(
        task_id="train", deferrable=False, execution_timeout=timedelta(seconds=20), **FROM_CONF
    )

with DAG("other_connection"):
    KonduktorLaunchOperator(
        task_id="train", konduktor_conn_id="made_by_a_test", on_finish_action="keep", **FROM_CONF
    )

with DAG("launch_then_sense"):
    launched = KonduktorLaunchOperator(task_id="train", wait_for_completion=False, **FROM_CONF).output
    JobSetSensor(
        task_id="sense",
        name=launched["name"],
        uid=launched["uid"],
        namespace=launched["namespace"],
        outlets=[Asset("sensed")],
    )

for mode, options in {
    "poke": {"poke_interval": 3600},
    # With a shorter interval, Airflow may mistake the previous poke's exit for this one's, and fail the task.
    "reschedule": {"mode": "reschedule", "poke_interval": 10},
    "deferred": {"deferrable": True},
}.items():
    arguments = {"name": "theirs", "namespace": NAMESPACE, "log_ranks": "all", **options}
    with DAG(f"sense_{mode}"):
        JobSetSensor(task_id="sense", **arguments)
    with DAG(f"sense_softly_{mode}"):
        JobSetSensor(task_id="sense", soft_fail=True, **arguments)
    with DAG(f"sense_briefly_{mode}"):
        JobSetSensor(task_id="sense", timeout=3, **arguments)

ECHO = """
run: printf '{"text":"%s"}' "$(printf %s "$TEXT" | base64)" > "$KONDUKTOR_OUTPUT_DIR/result.json"
num_nodes: {{ params.nodes }}
resources: {image_id: "busybox:1.37"}
"""

with DAG(
    "templated",
    params={"nodes": 1},
    user_defined_macros={"shout": str.upper},
    render_template_as_native_obj=True,
):
    common = {"spec": ECHO, "namespace": NAMESPACE, "deferrable": False}

    @task
    def value():
        return "{{ 6 * 7 }}"

    @task
    def sweep():
        return [{"TEXT": "{{ 6 * 7 }}"}]

    @task
    def sweep_kwargs():
        return [{"envs": {"TEXT": "{{ 6 * 7 }}"}}]

    KonduktorLaunchOperator(task_id="written", envs={"TEXT": "{{ shout('a') }} 1.10 x.yaml"}, **common)
    KonduktorLaunchOperator(task_id="from_xcom", envs={"TEXT": value()}, **common)
    KonduktorLaunchOperator.partial(task_id="mapped", **common).expand(
        envs=[{"TEXT": "{{ ti.map_index }}"}, {"TEXT": "{{ 1.10 }}0"}]
    )
    KonduktorLaunchOperator.partial(task_id="mapped_from_xcom", **common).expand(envs=sweep())
    KonduktorLaunchOperator.partial(task_id="kwargs_from_xcom", **common).expand_kwargs(sweep_kwargs())
