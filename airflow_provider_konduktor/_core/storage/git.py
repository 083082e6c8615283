"""Fetch one commit of a repository, with the worker's own git."""

import os
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from airflow_provider_konduktor._core.manifests.secrets import PUBLIC_HOST_KEYS, git_ssh_options
from airflow_provider_konduktor._core.spec.files import Repository
from airflow_provider_konduktor.exceptions import StorageError

# Not ext, which runs a command, nor file, unless the path has been checked.
PROTOCOLS = "https:http:ssh:git"
HOST_KEY_REMEDY = (
    " The host's SSH key is not known, or has changed. Check it with the host's owner, and give its line, "
    "as `ssh-keyscan` prints it, as the key known_hosts of the task's git-ssh Secret."
)
ANSWER = '!f() { echo username=x-access-token; echo "password=$KONDUKTOR_GIT_TOKEN"; }; f'


@dataclass(frozen=True)
class GitLogin:
    token: str | None = field(default=None, repr=False)
    ssh_key: str | None = field(default=None, repr=False)
    known_hosts: str = ""


def local_path(repository: Repository) -> str | None:
    """git takes anything with a colon before its first slash for a remote one."""
    if repository.url.startswith("file://"):
        return unquote(urlsplit(repository.url).path)
    return None if re.match("[^/]*:", repository.url) else repository.url


def clone(repository: Repository, folder: Path, login: GitLogin, check: Callable[[], object]) -> str:
    """Into `folder`, which is empty. Returns the commit. What `check` raises ends it."""
    ref = repository.ref or "HEAD"
    with tempfile.TemporaryDirectory() as private:
        variables = _variables(repository, login, Path(private))

        def git(*arguments: str, protocols: str = PROTOCOLS) -> str:
            code, output = _run(arguments, folder, variables | {"GIT_ALLOW_PROTOCOL": protocols}, check)
            if code:
                said = " ".join(re.sub(r"(?<=://)[^/\s]*@", "", output).split())[-600:]
                remedy = HOST_KEY_REMEDY if "Host key verification failed" in said else ""
                raise StorageError(f"Cannot fetch {ref} of {repository}. git says: {said}{remedy}")
            return output.strip()

        own = PROTOCOLS + (":file" if local_path(repository) else "")
        git("init", "--quiet")
        git("remote", "add", "origin", repository.url)
        try:
            git("fetch", "--quiet", "--depth=1", "origin", ref, protocols=own)
            ref = "FETCH_HEAD"
        except StorageError:
            if not re.fullmatch("[0-9a-f]{4,64}", ref):
                raise
            # A server gives no commit by a short name, and not every server gives one by its full name.
            git("fetch", "--quiet", "--tags", "origin", protocols=own)
        git("checkout", "--quiet", "--detach", f"{ref}^{{commit}}")
        git("submodule", "update", "--quiet", "--init", "--recursive")
        return git("rev-parse", "HEAD").splitlines()[-1]


def _variables(repository: Repository, login: GitLogin, private: Path) -> dict[str, str]:
    # As in a hook of another repository, which these would lead git to.
    variables = {
        key: value
        for key, value in os.environ.items()
        if key not in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    }
    variables |= {
        "GIT_TERMINAL_PROMPT": "0",
        "GIT_HTTP_LOW_SPEED_LIMIT": "1",
        "GIT_HTTP_LOW_SPEED_TIME": "120",
    }
    if login.token and (url := urlsplit(str(repository))).scheme in ("http", "https"):
        # For that host alone, and neither on a command line nor for another helper to store.
        key, count = (
            f"credential.{url.scheme}://{url.netloc}.helper",
            int(variables.get("GIT_CONFIG_COUNT") or 0),
        )
        for index, value in enumerate(("", ANSWER), count):
            variables |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
        variables |= {"GIT_CONFIG_COUNT": str(count + 2), "KONDUKTOR_GIT_TOKEN": login.token.strip()}
    if login.ssh_key:
        (key_file := private / "key").touch(0o600)
        key_file.write_text(login.ssh_key.replace("\r", "") + "\n")
        (hosts_file := private / "known_hosts").write_text(
            PUBLIC_HOST_KEYS + login.known_hosts.replace("\r", "")
        )
        options = shlex.join(git_ssh_options(str(key_file), f'"{hosts_file}" /etc/ssh/ssh_known_hosts'))
        variables["GIT_SSH_COMMAND"] = f"{variables.get('GIT_SSH_COMMAND', 'ssh')} {options}"
    return variables


def _run(
    arguments: tuple[str, ...], folder: Path, variables: dict[str, str], check: Callable[[], object]
) -> tuple[int, str]:
    try:
        # With no terminal, ssh cannot wait for an answer.
        process = subprocess.Popen(
            ["git", *arguments],
            cwd=folder,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except FileNotFoundError:
        raise StorageError(
            "A git workdir is cloned on Airflow's worker, which has no git. Install it there."
        ) from None
    with process:
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    output, _ = process.communicate(timeout=0.5)
                    return process.returncode, output.decode(errors="replace")
                check()
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
