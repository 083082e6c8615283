"""Describe this provider to Airflow.

Airflow imports this module at every start, so it must import nothing heavy.
"""

from typing import Any

PACKAGE = "airflow_provider_konduktor"


def _field(label: str, description: str, kind: str = "string", **schema: Any) -> dict[str, Any]:
    return {"label": label, "description": description, "schema": {"type": [kind, "null"], **schema}}


def _text(label: str, description: str, example: str) -> dict[str, Any]:
    # Airflow shows `placeholders` for its standard fields only. An extra field gets one through `examples`.
    return _field(label, f"{description} Example: {example}", examples=[example])


CONNECTION_FIELDS = {
    "kubernetes_conn_id": _text(
        "Kubernetes connection",
        "Take the credentials from this Kubernetes connection. Choose at most one source of "
        "credentials. With none, Airflow's own pod's credentials are used, or else its default kubeconfig.",
        "kubernetes_default",
    ),
    "in_cluster": _field("In cluster", "Use the service account of the pod that Airflow runs in.", "boolean"),
    "kube_config_path": _text(
        "Kubeconfig path", "A file that both the workers and the triggerer can read.", "~/.kube/config"
    ),
    # Airflow masks a field whose name contains "secret".
    "kube_config_secret": _field(
        "Kubeconfig text",
        "This field drops line breaks, so paste JSON: kubectl config view --minify --flatten -o json",
        format="password",
    ),
    "eks_cluster": _text("EKS cluster", "Its name or its ARN. No kubeconfig is then needed.", "training"),
    "aws_conn_id": _text(
        "AWS connection", "For the EKS cluster. By default, Airflow's own role.", "aws_default"
    ),
    "gke_cluster": _text(
        "GKE cluster", "Its location and name. No kubeconfig is then needed.", "us-central1/training"
    ),
    "gcp_conn_id": _text(
        "Google connection", "For the GKE cluster. By default, Airflow's own account.", "google_cloud_default"
    ),
    "cluster_context": _text(
        "Context", "The kubeconfig's context. By default, its current one.", "kind-kind"
    ),
    "namespace": _text("Namespace", "Where jobs run. By default, the context's or the pod's.", "default"),
    "queue": _text("Kueue queue", "The LocalQueue for a task file that names none.", "user-queue"),
    "image": _text("Default image", "For a task file that has no resources.image_id.", "python:3.12-slim"),
    "image_pull_auth": _text(
        "Image pull Secrets", "Names of Secrets in the namespace, separated by commas.", "registry-login"
    ),
    "bucket": _text("Bucket", "For large uploads, outputs and checkpoints.", "s3://models/konduktor"),
    "storage_conn_id": _text(
        "Storage connection", "An AWS or Google Cloud connection, for buckets.", "aws_default"
    ),
    "pod_credentials": _text(
        "Pod credentials",
        "Which keys a pod gets: those that the storage connection stores (connection, the default), the "
        "worker's long-lived ones too (copy), or none (service_account).",
        "service_account",
    ),
    "log_store": _text("Log store", "Where logs are kept: victorialogs or loki.", "victorialogs"),
    "log_store_url": _text(
        "Log store address",
        "A URL, or a Service to reach through the API server. By default, where Konduktor has it.",
        "service:monitoring/loki:3100",
    ),
    "log_store_tenant": _text(
        "Log store tenant", "Loki's X-Scope-OrgID, or VictoriaLogs' AccountID:ProjectID.", "research"
    ),
    "log_store_secret": _field(
        "Log store password", "For a URL: user:password, or a bearer token.", format="password"
    ),
    "log_store_fields": _text(
        "Log store fields",
        "Your collector's names for namespace, pod, container and node, if they are not the usual ones.",
        "pod=pod_name, node=host",
    ),
    "grafana_url": _text(
        "Grafana dashboard",
        "Tasks link to it, with their job's {name} and {namespace} filled in.",
        "https://grafana.example.com/d/gpus?var-namespace={namespace}&var-job={name}",
    ),
    "config": _text(
        "Configuration",
        "In place of Konduktor's config.yaml. This field drops line breaks, so write it on one line.",
        "{kubernetes: {provision_timeout: 86400}}",
    ),
}
SETTINGS = {
    "helper_image": (
        "busybox:1.37-musl",
        "The image whose /bin/busybox is copied into a pod that has files or peers. It must be static.",
    ),
    "rclone_image": (
        "rclone/rclone:1.73.3",
        "The image whose static rclone is copied into a pod that uses a bucket.",
    ),
    "tailscale_image": ("tailscale/tailscale:stable", "The sidecar of a pod that joins a tailnet."),
    "installation_id": (
        "",
        "A name for this Airflow that no other one using the same namespaces has. It labels every object, "
        "and KonduktorCleanupOperator refuses to run without it.",
    ),
    "ui_connections": (
        "",
        "What the Konduktor page shows, separated by commas: connections, each with its own namespace or as "
        "id/namespace. By default, every Konduktor connection, and wherever tasks have lately run. With "
        "none, the API server connects to no cluster.",
    ),
    "allowed_paths": (
        "",
        "Folders, separated by commas, that local files may come from besides the DAG bundle and the git "
        "repository that holds it.",
    ),
}


def get_provider_info() -> dict[str, Any]:
    def modules(*names: str) -> list[dict[str, Any]]:
        return [{"integration-name": "Konduktor", "python-modules": [f"{PACKAGE}.{name}" for name in names]}]

    common = {"type": "string", "example": None, "version_added": None}
    options = {
        name: {"description": text, "default": default, **common}
        for name, (default, text) in SETTINGS.items()
    }
    return {
        "package-name": "airflow-provider-konduktor",
        "name": "Konduktor",
        "description": "Train models on Kubernetes with Konduktor task files and JobSets.",
        "hooks": modules("hooks.konduktor", "hooks.storage"),
        "operators": modules(
            "operators.launch",
            "operators.jobset",
            "operators.cluster",
            "operators.secret",
            "operators.serve",
            "operators.release",
        ),
        "sensors": modules("sensors.jobset", "sensors.deployment"),
        "triggers": modules("triggers.jobset", "triggers.finished", "triggers.deployment"),
        "extra-links": [f"{PACKAGE}.links.KonduktorLink", f"{PACKAGE}.links.GrafanaLink"],
        "task-decorators": [
            {"name": "konduktor", "class-name": f"{PACKAGE}.decorators.konduktor.konduktor_task"}
        ],
        "cli": [f"{PACKAGE}.cli.definition.commands"],
        "connection-types": [
            {
                "connection-type": "konduktor",
                "hook-class-name": f"{PACKAGE}.hooks.konduktor.KonduktorHook",
                "hook-name": "Konduktor",
                "conn-fields": CONNECTION_FIELDS,
                "ui-field-behaviour": {
                    "hidden-fields": ["host", "schema", "login", "password", "port"],
                    "relabeling": {},
                    "placeholders": {},
                },
            }
        ],
        "config": {"konduktor": {"description": "The Konduktor provider.", "options": options}},
    }
