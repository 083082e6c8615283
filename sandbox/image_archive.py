"""Pack root file systems as an image archive that containerd can import."""

import hashlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from sandbox.cache import run


def pack(archive: Path, tag: str, roots: Sequence[Path], config: Mapping[str, object]) -> None:
    """Write `archive`, with one layer for each of `roots`."""
    with tempfile.TemporaryDirectory(dir=archive.parent) as scratch:
        parts = Path(scratch)
        layers = [f"layer-{index}.tar" for index in range(len(roots))]
        digests = []
        for layer, root in zip(layers, roots, strict=True):
            run("tar", "-cf", parts / layer, "--exclude=./.finished", "-C", root, ".")
            with (parts / layer).open("rb") as file:
                digests.append("sha256:" + hashlib.file_digest(file, "sha256").hexdigest())
        image = {
            "architecture": "amd64",
            "os": "linux",
            "config": config,
            "rootfs": {"type": "layers", "diff_ids": digests},
        }
        manifest = [{"Config": "config.json", "RepoTags": [tag], "Layers": layers}]
        (parts / "config.json").write_text(json.dumps(image))
        (parts / "manifest.json").write_text(json.dumps(manifest))
        run("tar", "-cf", archive, "-C", parts, "manifest.json", "config.json", *layers)
