"""Tests the connection type as a real Airflow shows it."""

import json

from airflow_provider_konduktor.provider_info import CONNECTION_FIELDS


def test_the_form_has_labels_help_and_placeholders(airflow):
    [form] = [
        hook
        for hook in airflow.client.get("/ui/connections/hook_meta").json()
        if hook["connection_type"] == "konduktor"
    ]
    assert form["hook_name"] == "Konduktor"
    assert list(form["extra_fields"]) == list(CONNECTION_FIELDS)
    for field in form["extra_fields"].values():
        assert field["schema"]["title"]
        assert field["description"]
    # The UI gives a placeholder only to a field with examples, and never to a switch or a password.
    bare = {name for name, field in form["extra_fields"].items() if not field["schema"].get("examples")}
    assert bare == {"in_cluster", "kube_config_secret", "log_store_secret"}
    assert form["extra_fields"]["kube_config_secret"]["schema"]["format"] == "password"
    assert all(form["standard_fields"][name]["hidden"] for name in ("host", "login", "password", "port"))


def test_the_rest_api_masks_the_two_secrets_and_nothing_else(airflow):
    extra = {name: f"value of {name}" for name in CONNECTION_FIELDS}
    airflow.api(
        "POST",
        "/connections",
        {"connection_id": "masked", "conn_type": "konduktor", "extra": json.dumps(extra)},
    )
    assert json.loads(airflow.api("GET", "/connections/masked")["extra"]) == extra | {
        "kube_config_secret": "***",
        "log_store_secret": "***",
    }


def test_the_test_button_runs_the_checks(airflow, kube):
    def press(namespace):
        extra = json.dumps({"kube_config_path": str(kube.account.kubeconfig), "namespace": namespace})
        body = {"connection_id": "t", "conn_type": "konduktor", "extra": extra}
        return airflow.api("POST", "/connections/test", body)

    good, bad = press(kube.namespace), press("kube-public")
    assert (good["status"], bad["status"]) == (True, False)
    assert good["message"].startswith("server (ok): Reached Kubernetes v1.34.3 as system:serviceaccount:")
    assert "jobset-controller (ok)" in good["message"]
    assert "kubectl -n kube-public create rolebinding airflow-konduktor-jobs" in bad["message"]
