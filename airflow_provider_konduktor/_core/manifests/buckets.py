"""What a pod needs to reach buckets: rclone, credentials, and the places of its outputs and checkpoints."""

import hashlib
import json

from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.conventions import HOME
from airflow_provider_konduktor._core.manifests.identity import Identity
from airflow_provider_konduktor._core.manifests.inputs import InstallationSettings, PodAccess, ResolvedInputs
from airflow_provider_konduktor._core.manifests.parts import UNPRIVILEGED, Part, own_mount
from airflow_provider_konduktor._core.manifests.registry import LOGIN_PREFIX
from airflow_provider_konduktor._core.spec.buckets import GS, S3, BucketUrl
from airflow_provider_konduktor._core.spec.load import LoadedTask
from airflow_provider_konduktor._core.spec.patches import RCLONE

AWS_KEYS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")


def output_uri(bucket: BucketUrl, job: str) -> str:
    return str(bucket / "outputs" / job)


def uploads_place(loaded: LoadedTask) -> BucketUrl | None:
    """Return where the task's large local files go. A server needs its own for as long as it runs."""
    return (bucket := loaded.layers.bucket) and bucket / ("servers" if loaded.task.server else "uploads")


def schemes_of(loaded: LoadedTask) -> set[str]:
    """The kinds of store that the job uses."""
    urls = (loaded.layers.bucket, *(mount.live or mount.source for mount in loaded.mounts))
    return {url.scheme for url in urls if isinstance(url, BucketUrl)}


def buckets_part(
    loaded: LoadedTask,
    identity: Identity,
    installation: InstallationSettings,
    inputs: ResolvedInputs,
    own_variables: set[str],
) -> Part:
    """`own_variables` are the names of those that the task sets."""
    part, access = Part(), inputs.access
    if not (schemes := schemes_of(loaded) | ({access.scheme} if access else set())):
        return part
    part.scripts += ["rclone.sh", "outage.sh", "command.sh"]
    # Here, and not with the entrypoint's variables, since an init container reaches buckets too.
    part.variables["_KONDUKTOR_BUCKET_SECONDS"] = loaded.task.resources.job_config.setup_seconds
    part.containers.append(
        {
            "name": RCLONE,
            "image": installation.rclone_image,
            "command": ["/bin/sh", f"{HOME}/job/rclone.sh", "install"],
            "securityContext": UNPRIVILEGED,
            "volumeMounts": [own_mount("job"), own_mount("state")],
        }
    )
    for scheme in sorted(schemes):
        own = access if access and access.scheme == scheme else PodAccess(scheme)
        options = (
            _s3(part, own, identity.name, own_variables) if scheme == S3 else _gs(part, own, identity.name)
        )
        # The remotes are named s3 and gs, so rclone takes a bucket's URL as it is.
        part.variables |= {
            f"RCLONE_CONFIG_{scheme.upper()}_{key}": value for key, value in options.items() if value
        }
    if access and access.authority:
        part.texts["authority.pem"] = access.authority
    if access and not access.verify_tls:
        part.variables["RCLONE_NO_CHECK_CERTIFICATE"] = "true"
    if place := uploads_place(loaded):
        part.variables["_KONDUKTOR_UPLOADS"] = str(place)
    if (bucket := loaded.layers.bucket) and not loaded.task.server:
        _add_places(part, loaded, identity, inputs, bucket)
    return part


def _s3(part: Part, access: PodAccess, job: str, own_variables: set[str]) -> dict[str, object]:
    options: dict[str, object] = {
        "TYPE": "s3",
        "PROVIDER": "Other" if access.endpoint else "AWS",
        "ENDPOINT": access.endpoint,
        "REGION": access.region,
        "FORCE_PATH_STYLE": access.virtual_hosts and "false",
        "ENV_AUTH": not (access.keys or access.anonymous) and "true",
        "NO_CHECK_BUCKET": "true",
        "USE_MULTIPART_ETAG": "false",
    }
    # With KMS, an ETag is no MD5, which rclone takes for damage. The store itself checks an upload's MD5.
    part.variables["RCLONE_IGNORE_CHECKSUM"] = "true"
    for_others: dict[str, object] = {
        "AWS_ENDPOINT_URL_S3": access.endpoint,
        "AWS_DEFAULT_REGION": access.region,
    }
    if access.keys:
        for name, value in zip(AWS_KEYS, access.keys, strict=True):
            for_others[name] = options[name.removeprefix("AWS_")] = part.keep(job, f"s3.{name}", value)
        # It names the key, and is often an ordinary word.
        part.hidden.remove((conventions.values_secret(job), f"s3.{AWS_KEYS[0]}"))
    # Half of our settings with half of the task's would serve neither.
    if own_variables.isdisjoint((*AWS_KEYS, "AWS_PROFILE")):
        part.variables |= {name: value for name, value in for_others.items() if value}
    return options


def _gs(part: Part, access: PodAccess, job: str) -> dict[str, object]:
    key_file = access.keys and part.keep_as_file(job, f"{GS}.json", access.keys[0])
    if key_file:
        part.variables["GOOGLE_APPLICATION_CREDENTIALS"] = key_file
    return {
        "TYPE": "gcs",
        "ENDPOINT": access.endpoint and f"{access.endpoint.rstrip('/')}/storage/v1/",
        "SERVICE_ACCOUNT_FILE": key_file,
        "ANONYMOUS": access.anonymous and "true",
        "ENV_AUTH": not (access.keys or access.anonymous) and "true",
        "BUCKET_POLICY_ONLY": "true",
        "NO_CHECK_BUCKET": "true",
    }


def _add_places(
    part: Part, loaded: LoadedTask, identity: Identity, inputs: ResolvedInputs, bucket: BucketUrl
) -> None:
    outputs, checkpoints = output_uri(bucket, identity.name), str(bucket / "checkpoints" / identity.lineage)
    part.scripts.append("outputs.sh")
    if loaded.task.resources.job_config.discard_outputs:
        part.variables["_KONDUKTOR_DISCARD_OUTPUTS"] = "yes"
    else:
        part.notes.append(f"Its outputs go to {outputs}.")
    part.variables |= {
        "KONDUKTOR_OUTPUT_URI": outputs,
        "KONDUKTOR_CHECKPOINT_URI": checkpoints,
        "_KONDUKTOR_OUTPUTS": outputs,
    }
    if loaded.task.completions > loaded.task.num_nodes:
        part.variables["_KONDUKTOR_QUEUE"] = "yes"
    if seconds := loaded.task.resources.job_config.checkpoint_seconds:
        part.scripts += ["checkpoint.sh", "folder.sh", "saves.sh"]
        part.notes.append(f"Its checkpoints go to {checkpoints}.")
        part.mount(conventions.CHECKPOINT_DIR, "konduktor-checkpoint", {"emptyDir": {}})
        part.variables |= {
            "KONDUKTOR_CHECKPOINT_DIR": conventions.CHECKPOINT_DIR,
            "_KONDUKTOR_CHECKPOINTS": checkpoints,
            "_KONDUKTOR_CHECKPOINT_SECONDS": seconds,
            "_KONDUKTOR_RECIPE": _recipe(loaded, inputs),
        }


def _recipe(loaded: LoadedTask, inputs: ResolvedInputs) -> str:
    """A digest of the code and one of the variables, which each checkpoint is marked with."""
    task = loaded.task
    files = [
        (mount.target, archive.digest if (archive := inputs.archives.get(mount)) else str(mount.source))
        for mount in loaded.mounts
    ]
    envs = sorted(each for each in task.envs.items() if not each[0].startswith(LOGIN_PREFIX))
    halves = ([task.resources.image_id, task.setup, task.run, sorted(files)], envs)
    return "_".join(hashlib.sha256(json.dumps(each).encode()).hexdigest()[:12] for each in halves)
