"""Run the smallest job: one pod that counts, and returns the number of steps as its result."""

from airflow.sdk import DAG, Param

from airflow_provider_konduktor import KonduktorLaunchOperator

SPEC = """
resources:
  image_id: busybox:1.37
run: |
  for step in $(seq "$STEPS"); do echo "Step $step of $STEPS"; sleep 1; done
  printf '{"steps": %s}' "$step" > "$KONDUKTOR_OUTPUT_DIR/result.json"
"""

with DAG("first_job", params={"steps": Param(60, type="integer", minimum=1)}):
    KonduktorLaunchOperator(task_id="count", spec=SPEC, envs={"STEPS": "{{ params.steps }}"})
