"""This module fetches one commit of a repository, with the git that is installed on the worker."""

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

# `ext` is left out because it runs a command. `file` is added only for a path that has been checked.
PROTOCOLS = "https:http:ssh:git"
HOST_KEY_REMEDY = (
    " The host's SSH key is not known, or has changed. Check it with the host's owner, and give its line, "
    "as `ssh-keyscan` prints it, as the key known_hosts of the task's git-ssh Secret."
)
# This credential helper answers git's prompt with the token from the environment.
CREDENTIAL_HELPER = '!f() { echo username=x-access-token; echo "password=$KONDUKTOR_GIT_TOKEN"; }; f'


@dataclass(frozen=True)
class GitLogin:
    """The credentials for a private repository: a token for HTTPS, or a key for SSH."""

    token: str | None = field(default=None, repr=False)
    ssh_key: str | None = field(default=None, repr=False)
    known_hosts: str = ""


def local_path(repository: Repository) -> str | None:
    """Return the repository's path if it is on this machine, or else None.

    git treats any URL with a colon before its first slash as remote.
    """
    if repository.url.startswith("file://"):
        return unquote(urlsplit(repository.url).path)
    return None if re.match("[^/]*:", repository.url) else repository.url


def clone(repository: Repository, folder: Path, login: GitLogin, check: Callable[[], object]) -> str:
    """Check out the repository into the empty `folder`, and return the commit's hash.

    `check` is called while git runs. If it raises, git is killed and the exception propagates.
    """
    ref = repository.ref or "HEAD"
    with tempfile.TemporaryDirectory() as private:
        env = _environment(repository, login, Path(private))

        def git(*arguments: str, protocols: str = PROTOCOLS) -> str:
            code, output = _run(arguments, folder, env | {"GIT_ALLOW_PROTOCOL": protocols}, check)
            if code:
                message = " ".join(re.sub(r"(?<=://)[^/\s]*@", "", output).split())[-600:]
                remedy = HOST_KEY_REMEDY if "Host key verification failed" in message else ""
                raise StorageError(f"Cannot fetch {ref} of {repository}. git says: {message}{remedy}")
            return output.strip()

        origin_protocols = PROTOCOLS + (":file" if local_path(repository) else "")
        git("init", "--quiet")
        git("remote", "add", "origin", repository.url)
        try:
            git("fetch", "--quiet", "--depth=1", "origin", ref, protocols=origin_protocols)
            ref = "FETCH_HEAD"
        except StorageError:
            if not re.fullmatch("[0-9a-f]{4,64}", ref):
                raise
            # No server fetches a commit by a short hash, and some refuse a full one, so fetch everything.
            git("fetch", "--quiet", "--tags", "origin", protocols=origin_protocols)
        git("checkout", "--quiet", "--detach", f"{ref}^{{commit}}")
        git("submodule", "update", "--quiet", "--init", "--recursive")
        return git("rev-parse", "HEAD").splitlines()[-1]


def _environment(repository: Repository, login: GitLogin, private: Path) -> dict[str, str]:
    """Return git's environment, and write any SSH key and known hosts into the folder `private`."""
    env = dict(os.environ)
    # These are set when we run inside a git hook, and would point git to that other repository.
    for name in ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"):
        env.pop(name, None)
    env.update(GIT_TERMINAL_PROMPT="0", GIT_HTTP_LOW_SPEED_LIMIT="1", GIT_HTTP_LOW_SPEED_TIME="120")
    if login.token and (url := urlsplit(str(repository))).scheme in ("http", "https"):
        # The token goes only to this host, and is on no command line. The empty value clears any other
        # credential helper, which could store the token.
        key = f"credential.{url.scheme}://{url.netloc}.helper"
        count = int(env.get("GIT_CONFIG_COUNT") or 0)
        for index, value in enumerate(("", CREDENTIAL_HELPER), count):
            env |= {f"GIT_CONFIG_KEY_{index}": key, f"GIT_CONFIG_VALUE_{index}": value}
        env |= {"GIT_CONFIG_COUNT": str(count + 2), "KONDUKTOR_GIT_TOKEN": login.token.strip()}
    if login.ssh_key:
        key_file = private / "key"
        key_file.touch(0o600)
        key_file.write_text(login.ssh_key.replace("\r", "") + "\n")
        hosts_file = private / "known_hosts"
        hosts_file.write_text(PUBLIC_HOST_KEYS + login.known_hosts.replace("\r", ""))
        options = shlex.join(git_ssh_options(str(key_file), f'"{hosts_file}" /etc/ssh/ssh_known_hosts'))
        env["GIT_SSH_COMMAND"] = f"{env.get('GIT_SSH_COMMAND', 'ssh')} {options}"
    return env


def _run(
    args: tuple[str, ...], folder: Path, env: dict[str, str], check: Callable[[], object]
) -> tuple[int, str]:
    """Run git, calling `check` twice a second, and return its exit code and output."""
    try:
        # A new session has no terminal, so ssh cannot hang at a prompt.
        process = subprocess.Popen(
            ["git", *args],
            cwd=folder,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except FileNotFoundError:
        message = "A git workdir is cloned on Airflow's worker, which has no git. Install it there."
        raise StorageError(message) from None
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
