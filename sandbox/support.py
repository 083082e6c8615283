"""Check whether this machine can run the sandbox."""

import os
import platform
import shutil
import subprocess

NAMESPACES = ["--net", "--mount", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc"]


def unsupported_reason() -> str | None:
    """Return the reason why the sandbox cannot run here, or None if it can."""
    if platform.system() != "Linux":
        return f"it needs Linux, and this is {platform.system()}"
    if os.geteuid() != 0:
        return "it needs root, to run a kubelet and containerd"
    if platform.machine() != "x86_64":
        return f"it needs an x86-64 processor, and this is {platform.machine()}"
    if not shutil.which("apt-get"):
        return "it takes containerd and BusyBox from Debian's packages, and there is no apt-get here"
    result = subprocess.run(["unshare", *NAMESPACES, "true"], capture_output=True, text=True)
    if result.returncode:
        return f"it cannot make namespaces, as in an unprivileged container ({result.stderr.strip()})"
    return None
