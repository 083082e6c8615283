"""This module detects outputs that would be lost with the pod, because the job has no bucket.

It refuses a script that plainly writes such a file. scripts/unsaved.sh catches the rest at run time.
"""

import re
from itertools import pairwise

from airflow_provider_konduktor._core.manifests.conventions import OUTPUT_DIR, Object, containers, variables
from airflow_provider_konduktor._core.manifests.volumes import is_private_empty_dir
from airflow_provider_konduktor._core.shell.parser import parse
from airflow_provider_konduktor._core.shell.programs import program_of
from airflow_provider_konduktor._core.shell.tree import Pipeline, commands_in
from airflow_provider_konduktor._core.spec.loaded import LoadedTask

NO_BUCKET = "_KONDUKTOR_NO_BUCKET"
NO_BUCKET_ADVICE = "Give the connection a bucket, or set resources.job_config.discard_outputs: true."
# This matches only names with an extension, since any other name may be a folder that stays empty.
OUTPUT_PATH = re.compile(r"\$\{?KONDUKTOR_OUTPUT_DIR\}?/(?!result\.json)([\w-][^\s,]*\.\w+)")
# These programs can take an output's path as an argument without saving any output.
WRITES_NOTHING = ("[", "test", "ls", "touch", "mkdir", "cd", "echo", "printf", "cat", "export")
VOLUME = "konduktor-output"


def loses_outputs(loaded: LoadedTask, pod: Object) -> bool:
    """Return whether nothing would keep the files that a job writes to its output folder."""
    task = loaded.task
    if loaded.layers.bucket or task.server or task.resources.job_config.discard_outputs:
        return False
    # A claim or a mounted bucket in the folder may keep the outputs, or a user's sidecar may upload them.
    others = [each for each in containers(pod) if not each["name"].startswith("konduktor-")]
    return is_private_empty_dir(pod, VOLUME, OUTPUT_DIR, others)


def refuse_named_outputs(loaded: LoadedTask, jobset: Object) -> None:
    """Raise SpecError if the job's script names a file that it would write and lose."""
    env = dict(variables(jobset))
    if NO_BUCKET not in env or env.get("KONDUKTOR_OUTPUT_DIR") != OUTPUT_DIR:
        return
    blocks = [parse(script).block for script in (loaded.task.setup, loaded.task.run)]
    if any(program_of(each) in ("mv", "rm") for each in commands_in(*blocks)):
        return
    names: list[str] = []
    # Look only at commands that are sure to run: none in a branch, a loop or a function, or after && or ||.
    for previous, pipeline in (pair for block in blocks for pair in pairwise([Pipeline(), *block])):
        if previous.operator not in (";", "&"):
            continue
        for command in pipeline.commands:
            words = [word for operator, word in command.redirections if ">" in operator]
            if program_of(command) not in ("", *WRITES_NOTHING):
                words += command.words
            names += (found[1] for word in words if (found := OUTPUT_PATH.search(word.unquoted)))
    if names:
        files = ", ".join(list(dict.fromkeys(names))[:5])
        cause = f"writes {files} to $KONDUKTOR_OUTPUT_DIR, and there is no bucket to keep that."
        raise loaded.error("run", f"{cause} {NO_BUCKET_ADVICE}")
