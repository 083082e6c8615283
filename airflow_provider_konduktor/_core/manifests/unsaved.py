"""Outputs that would go with the pod, since the job has no bucket. scripts/unsaved.sh finds the others."""

import re
from itertools import pairwise

from airflow_provider_konduktor._core.manifests.conventions import OUTPUT_DIR, Object, containers, variables
from airflow_provider_konduktor._core.shell.parser import parse
from airflow_provider_konduktor._core.shell.programs import program_of
from airflow_provider_konduktor._core.shell.tree import Pipeline, commands_in
from airflow_provider_konduktor._core.spec.files import is_within
from airflow_provider_konduktor._core.spec.load import LoadedTask

NO_BUCKET = "_KONDUKTOR_NO_BUCKET"
REMEDY = "Give the connection a bucket, or set resources.job_config.discard_outputs: true."
# With an extension, since any other name may be a folder that stays empty.
OUTPUT_PATH = re.compile(r"\$\{?KONDUKTOR_OUTPUT_DIR\}?/(?!result\.json)([\w-][^\s,]*\.\w+)")
# To name a file there is not to write one.
WRITES_NOTHING = ("[", "test", "ls", "touch", "mkdir", "cd", "echo", "printf", "cat", "export")
VOLUME = "konduktor-output"


def loses_outputs(loaded: LoadedTask, pod: Object) -> bool:
    """Return whether nothing would keep the files that a job writes to its output folder."""
    task = loaded.task
    if loaded.layers.bucket or task.server or task.resources.job_config.discard_outputs:
        return False
    # A claim or a mounted bucket may keep them, or a sidecar send them on.
    mounts = (
        mount
        for each in containers(pod)
        if not each["name"].startswith("konduktor-")
        for mount in each.get("volumeMounts", ())
    )
    own = (each for each in pod["containers"][0]["volumeMounts"] if is_within(each["mountPath"], OUTPUT_DIR))
    return (
        [each.get("name") for each in own] == [VOLUME]
        and not any(each.get("name") == VOLUME for each in mounts)
        and any(each["name"] == VOLUME and "emptyDir" in each for each in pod["volumes"])
    )


def refuse_named_outputs(loaded: LoadedTask, jobset: Object) -> None:
    """Raise SpecError if the job's script names a file that it would write and lose."""
    known = dict(variables(jobset))
    if NO_BUCKET not in known or known.get("KONDUKTOR_OUTPUT_DIR") != OUTPUT_DIR:
        return
    blocks = [parse(script).block for script in (loaded.task.setup, loaded.task.run)]
    if any(program_of(each) in ("mv", "rm") for each in commands_in(*blocks)):
        return
    names: list[str] = []
    # Only the commands that are sure to run: not those in a branch, a loop or a function, or after && or ||.
    for before, pipeline in (pair for block in blocks for pair in pairwise([Pipeline(), *block])):
        for command in pipeline.commands if before.operator in (";", "&") else ():
            words = [word for operator, word in command.redirections if ">" in operator]
            words += command.words if program_of(command) not in ("", *WRITES_NOTHING) else ()
            names += (found[1] for word in words if (found := OUTPUT_PATH.search(word.unquoted)))
    if names:
        files = ", ".join(list(dict.fromkeys(names))[:5])
        raise loaded.error(
            "run", f"writes {files} to $KONDUKTOR_OUTPUT_DIR, and there is no bucket to keep that. {REMEDY}"
        )
