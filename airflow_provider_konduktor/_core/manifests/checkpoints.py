"""This module gives a pod its checkpoint folder, and the scripts that save and restore it."""

import hashlib
import json
import posixpath

from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.conventions import CHECKPOINT_DIR, Object
from airflow_provider_konduktor._core.manifests.identity import Identity
from airflow_provider_konduktor._core.manifests.inputs import ResolvedInputs
from airflow_provider_konduktor._core.manifests.parts import Part
from airflow_provider_konduktor._core.manifests.registry import LOGIN_PREFIX
from airflow_provider_konduktor._core.spec.loaded import LoadedTask
from airflow_provider_konduktor._core.spec.volumes import CHECKPOINT_VARIABLE

# A save uploads only what has changed, so a short period costs a trainer that saves rarely nothing.
DEFAULT_PERIOD = 120
SCRIPTS = (
    *("checkpoint.sh", "folder.sh", "saves.sh", "runs.sh", "restore.sh", "ranks.sh"),
    *("entries.awk", "listing.awk", "part.awk", "merge.awk", "index.awk", "choice.awk"),
)
PERIOD = "_KONDUKTOR_CHECKPOINT_SECONDS"
# The scripts of version 1 have no such variable, and do not publish the folder.
RESTORE = "_KONDUKTOR_CHECKPOINT_RESTORE"


def checkpoints_part(loaded: LoadedTask, identity: Identity, inputs: ResolvedInputs) -> Part:
    part, task = Part(), loaded.task
    is_shared = CHECKPOINT_DIR in task.volumes
    if is_shared:
        part.variables[CHECKPOINT_VARIABLE] = CHECKPOINT_DIR
    if task.server or not (bucket := loaded.layers.bucket):
        return part
    config = task.resources.job_config
    if not (config.checkpoint_seconds or is_shared or _uses_folder(loaded, inputs)):
        return part
    period = config.checkpoint_seconds or DEFAULT_PERIOD
    checkpoints = str(bucket / "checkpoints" / identity.lineage)
    part.scripts += SCRIPTS
    part.notes.append(f"Its checkpoints go to {checkpoints}, every {period} s.")
    if not is_shared:
        part.mount(CHECKPOINT_DIR, "konduktor-checkpoint", {"emptyDir": {}})
    part.variables |= {
        CHECKPOINT_VARIABLE: CHECKPOINT_DIR,
        "_KONDUKTOR_CHECKPOINTS": checkpoints,
        PERIOD: period,
        RESTORE: config.checkpoint_restore,
        "_KONDUKTOR_SEQUENCE": identity.sequence,
        "_KONDUKTOR_RECIPE": _digests(loaded, inputs),
    }
    if is_shared:
        part.variables["_KONDUKTOR_CHECKPOINT_SHARED"] = "yes"
    if codes := task.resources.job_recovery.recover_on_exit_codes:
        part.variables["_KONDUKTOR_RECOVER_CODES"] = " ".join(map(str, codes))
    return part


def with_own_checkpoint_folder(mounts: list[Object], identity: Identity) -> list[Object]:
    """Mount a folder of the checkpoint claim, so that no job resumes from the files of unrelated work."""
    return [
        each | {"subPath": posixpath.join(each.get("subPath", ""), identity.lineage)}
        if each["mountPath"] == CHECKPOINT_DIR
        else each
        for each in mounts
    ]


def checkpoint_uri(jobset: Object, output_uri: str | None) -> str | None:
    """Return where the job publishes its checkpoint folder once it has succeeded, if it does."""
    return (
        f"{output_uri}.checkpoint" if output_uri and RESTORE in dict(conventions.variables(jobset)) else None
    )


def _uses_folder(loaded: LoadedTask, inputs: ResolvedInputs) -> bool:
    task = loaded.task
    if CHECKPOINT_VARIABLE in task.envs:
        return False
    texts = (task.setup, task.run, *task.envs.values(), loaded.call.payload if loaded.call else "")
    return inputs.names_checkpoint_folder or any(CHECKPOINT_VARIABLE in (text or "") for text in texts)


def _digests(loaded: LoadedTask, inputs: ResolvedInputs) -> str:
    """Return a digest of the code and a digest of `envs`, joined by an underscore.

    Each checkpoint records them, so that a job which resumes can warn that either has changed.
    """
    task = loaded.task
    files = [
        (mount.target, archive.digest if (archive := inputs.archives.get(mount)) else str(mount.source))
        for mount in loaded.mounts
    ]
    envs = sorted((name, value) for name, value in task.envs.items() if not name.startswith(LOGIN_PREFIX))
    code = [task.resources.image_id, task.setup, task.run, sorted(files)]
    return "_".join(hashlib.sha256(json.dumps(each).encode()).hexdigest()[:12] for each in (code, envs))
