"""Try several learning rates, two at a time, and pick the best model of those that trained."""

from airflow.sdk import DAG, task

from airflow_provider_konduktor import KonduktorLaunchOperator

# The last rate is too high, and its job fails.
with DAG("sweep", params={"samples": 2000, "rates": [0.00001, 0.1, 10000]}):

    @task
    def candidates(params: dict) -> list[dict]:
        return [{"RATE": rate} for rate in params["rates"]]

    rates = candidates()
    train = KonduktorLaunchOperator.partial(
        task_id="train",
        spec="tasks/train_line.yaml",
        # Unlike max_active_tasks, this counts the tasks that are deferred.
        max_active_tis_per_dagrun=2,
    ).expand(envs=rates)

    # Failed tasks are missing from `jobs`, so map_index says which rate each result is for.
    @task(trigger_rule="all_done")
    def best(jobs: list[dict] | None, rates: list[dict]) -> dict:
        if not jobs:
            raise ValueError("No model was trained.")
        job = max(jobs, key=lambda job: job["result"]["accuracy"])
        rate, accuracy = rates[job["map_index"]]["RATE"], job["result"]["accuracy"]
        print(f"{len(jobs)} of {len(rates)} models trained. The best has the rate {rate}: {accuracy:.1%}.")
        return {"rate": rate, "accuracy": accuracy, "model": job["output_uri"]}

    best(train.output, rates)
