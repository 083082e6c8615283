"""The files that a pod fetches or unpacks before `setup`. scripts/files.sh reads the list made here."""

import base64
import copy
import re
from collections.abc import Iterator

from airflow_provider_konduktor._core.manifests import conventions
from airflow_provider_konduktor._core.manifests.conventions import HOME, Object
from airflow_provider_konduktor._core.manifests.inputs import ResolvedInputs
from airflow_provider_konduktor._core.manifests.parts import Part
from airflow_provider_konduktor._core.spec.buckets import BucketUrl
from airflow_provider_konduktor._core.spec.files import WORKDIR, Mount, is_within
from airflow_provider_konduktor._core.spec.load import LoadedTask

PLACES = "konduktor-places"
COMMIT = "KONDUKTOR_GIT_COMMIT"
# Too large to copy, or the container runtime adds to them.
SYSTEM_FOLDER = re.compile("/(s?bin|etc|home|lib(64)?|opt|root|run|usr(/lib|/local)?|var)")
WRITTEN_IN_PLACE = ("~", "/tmp", "/dev", "/proc", "/sys")
INHERITED = ("image", "imagePullPolicy", "securityContext", "env", "envFrom", "volumeMounts")


def live_path(index: int) -> str:
    return f"{HOME}/mounts/{index}"


def files_part(loaded: LoadedTask, job: str, inputs: ResolvedInputs) -> Part:
    part = Part()
    if lines := list(_lines(loaded, inputs)):
        part.scripts += ["files.sh", "rclone.sh", "outage.sh"]
        part.texts["files"] = "".join(lines)
    for index, mount in _listed(loaded):
        if isinstance(mount.source, BucketUrl):
            names = (re.sub(r"[][*?{}\\]", r"\\\g<0>", each) for each in loaded.covered(mount))
            part.texts[f"covered-{index}"] = "".join(f"/{each}\n/{each}/**\n" for each in names)
    if loaded.has_workdir:
        part.mount(WORKDIR, "konduktor-workdir", {"emptyDir": {}})
    if inputs.archives:
        part.mount(
            f"{HOME}/files", "konduktor-files", {"secret": {"secretName": conventions.files_secret(job)}}
        )
    if inputs.commit:
        part.variables[COMMIT] = inputs.commit
    return part


def _lines(loaded: LoadedTask, inputs: ResolvedInputs) -> Iterator[str]:
    """Each has a number, a depth, a kind, a source and a target. What lies inside another comes after it."""
    for index, mount in _listed(loaded):
        if mount.live:
            kind, source = "link", live_path(index)
        elif archive := inputs.archives.get(mount):
            kind, source = (
                ("folder", "-") if archive.file_mode is None else ("file", f"{archive.file_mode:o}")
            )
        else:
            kind, source = "bucket", str(mount.source)
        yield f"{index}\t{len(_around(mount, loaded))}\t{kind}\t{source}\t{mount.target}\n"


def _listed(loaded: LoadedTask) -> list[tuple[int, Mount]]:
    """Kubernetes mounts a bucket at its target, unless that is under ~, which only the pod knows."""
    return [
        (index, mount)
        for index, mount in enumerate(loaded.mounts)
        if not mount.live or (mount.target.startswith("~") and not is_inside_a_mount(mount, loaded))
    ]


def _around(mount: Mount, loaded: LoadedTask) -> list[Mount]:
    return [each for each in loaded.mounts if each is not mount and is_within(mount.target, each.target)]


def is_inside_a_mount(mount: Mount, loaded: LoadedTask) -> bool:
    """As each of a list of sources is, once it has been uploaded to the bucket that is mounted."""
    return any(each.live for each in _around(mount, loaded))


def archives_data(loaded: LoadedTask, inputs: ResolvedInputs) -> dict[str, str]:
    data = {}
    for index, mount in enumerate(loaded.mounts):
        if archive := inputs.archives.get(mount):
            name = f"{index}.parts" if archive.packed is None else f"{index}.tar.gz"
            content = archive.packed or "".join(f"{each}\n" for each in archive.parts).encode()
            data[name] = base64.b64encode(content).decode()
    return data


def add_places(pod: Object, loaded: LoadedTask) -> None:
    """Only root could make /data, so each such target is a piece of a volume.

    An init container from the task's own image makes each piece. It thus belongs to the image's user, is
    a file or a folder as its source is, and starts with what the image has at that path.
    """
    [main] = pod["containers"]
    taken = [each["mountPath"] for each in main["volumeMounts"]]
    places = {
        str(index): mount.target
        for index, mount in _listed(loaded)
        if not (SYSTEM_FOLDER.fullmatch(mount.target) or _around(mount, loaded))
        and not any(is_within(mount.target, each) for each in (*WRITTEN_IN_PLACE, *taken))
    }
    if not places:
        return
    maker = {key: copy.deepcopy(main[key]) for key in INHERITED if key in main}
    # A volume inside a place must not be copied with the image's files.
    maker["volumeMounts"] = [
        *(
            each
            for each in maker["volumeMounts"]
            if not any(is_within(each["mountPath"], target) for target in places.values())
        ),
        {"name": PLACES, "mountPath": f"{HOME}/places"},
    ]
    command = [f"{HOME}/state/tools/sh", f"{HOME}/job/files.sh", "make_places", *places]
    pod["initContainers"].append({"name": PLACES, "command": command, **maker})
    pod["volumes"].append({"name": PLACES, "emptyDir": {}})
    main["volumeMounts"] += [
        {"name": PLACES, "mountPath": target, "subPath": index} for index, target in places.items()
    ]
