"""Tests for a workdir that is a git repository."""

import base64
import os
import shlex
import subprocess
from http.server import BaseHTTPRequestHandler
from unittest.mock import Mock

import pytest

from airflow_provider_konduktor import StorageError
from airflow_provider_konduktor._core.manifests.remote_access import _key_pair
from airflow_provider_konduktor._core.spec.files import Repository
from airflow_provider_konduktor._core.spec.load import load_spec
from airflow_provider_konduktor._core.storage.git import GitLogin, clone
from airflow_provider_konduktor._core.storage.local_files import LocalFiles, UploadContext
from sandbox import images
from tests.support.jobs import HOLD, task
from tests.support.web import serving


def git(folder, *arguments):
    who = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    return subprocess.check_output(["git", *who, *arguments], cwd=folder, text=True).strip()


def commit(folder, text):
    (folder / "version").write_text(f"{text}\n")
    git(folder, "add", "--force", ".")
    git(folder, "commit", "--quiet", "--message", text)
    return git(folder, "rev-parse", "HEAD")


@pytest.fixture
def origin(tmp_path):
    (folder := tmp_path / "origin").mkdir()
    git(folder, "init", "--quiet", "--initial-branch=main")
    (folder / ".gitignore").write_text("version\n")
    commit(folder, "first")
    git(folder, "tag", "--annotate", "--message=v1", "1.10")
    commit(folder, "second")
    return folder


@pytest.fixture
def server(origin):
    """Serve the repository with `git http-backend`, require a token, and yield the URL."""

    class Git(BaseHTTPRequestHandler):
        def do_GET(self):
            if (
                self.headers["Authorization"]
                != "Basic " + base64.b64encode(b"x-access-token:canary").decode()
            ):
                self.wfile.write(b"HTTP/1.0 401 No\r\nWWW-Authenticate: Basic realm=git\r\n\r\n")
                return
            path, _, query = self.path.partition("?")
            env = {
                "GIT_PROJECT_ROOT": str(origin.parent),
                "GIT_HTTP_EXPORT_ALL": "1",
                "PATH": os.environ["PATH"],
            }
            env |= {"PATH_INFO": path, "QUERY_STRING": query, "REQUEST_METHOD": self.command}
            env |= {"CONTENT_TYPE": self.headers["Content-Type"] or "", "GIT_PROTOCOL": "version=2"}
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            answer = subprocess.run(["git", "http-backend"], input=body, env=env, capture_output=True).stdout
            self.wfile.write(b"HTTP/1.0 200 OK\r\n" + answer)

        do_POST = do_GET  # noqa: N815

    with serving(Git) as url:
        yield f"{url}/origin"


def cloned(tmp_path, url, ref=None, **login):
    (folder := tmp_path / f"clone-{len(list(tmp_path.iterdir()))}").mkdir()
    found = clone(Repository(str(url), ref), folder, GitLogin(**login), lambda: None)
    return found, (folder / "version").read_text().strip()


def test_a_ref_is_a_branch_a_tag_or_a_full_or_short_commit_hash(origin, server, tmp_path):
    first, second = git(origin, "rev-parse", "HEAD~", "HEAD").split()
    found = [
        cloned(tmp_path, server, ref, token="canary\n") for ref in (None, "main", "1.10", first, first[:8])
    ]
    assert found == [(second, "second")] * 2 + [(first, "first")] * 3


def test_a_failure_names_the_ref_and_the_repository_and_no_credential(server, tmp_path):
    with pytest.raises(
        StorageError, match=f"Cannot fetch gone of {server}. git says: .*couldn't find remote ref"
    ):
        cloned(tmp_path, server, "gone", token="canary")
    with pytest.raises(StorageError, match="Authentication failed") as caught:
        cloned(tmp_path, server.replace("://", "://user:wrong-canary@"))
    assert "canary" not in str(caught.value)
    with pytest.raises(StorageError, match="transport 'ext' not allowed"):
        cloned(tmp_path, f"ext::touch {tmp_path}/ran")


def test_the_jobs_git_key_is_given_to_ssh_in_a_private_file(origin, tmp_path, monkeypatch):
    (tmp_path / "ssh.sh").write_text(f"""
        while [ "$1" != -i ]; do shift; done
        (stat -c %a "$2"; cat "$2") > {tmp_path}/seen
        exec git-upload-pack {origin}
    """)
    monkeypatch.setenv("GIT_SSH_COMMAND", f"sh {tmp_path}/ssh.sh")
    monkeypatch.setenv("GIT_SSH_VARIANT", "ssh")
    assert cloned(tmp_path, "git@example.invalid:ml.git", ssh_key="the\r\nkey")[1] == "second"
    assert (tmp_path / "seen").read_text() == "600\nthe\nkey\n"


@pytest.mark.slow
def test_every_rank_and_every_restart_has_the_commit_of_the_launch(origin, server, launcher, monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_GIT", "canary")
    at_launch = git(origin, "rev-parse", "HEAD")
    job = launcher()(
        f"[ $RESTART_ATTEMPT = 1 ] || {{ {HOLD}; exit 1; }}\n"
        "echo $KONDUKTOR_GIT_COMMIT $(cat version) $(ls -A)",
        workdir={"url": server, "ref": "main"},
        secret_envs={"GIT_TOKEN": "variable:git"},
        num_nodes=2,
        job_config={"max_restarts": 1},
    )
    commit(origin, "third")
    job.release(0)
    job.wait()
    assert [job.log(rank, attempt=1) for rank in range(2)] == [[f"{at_launch} second .gitignore version"]] * 2


def test_a_repair_has_the_jobs_own_commit_and_writes_to_no_mount(origin, tmp_path):
    (tmp_path / "seed").mkdir()
    spec = task(
        "a",
        workdir={"url": str(origin), "ref": "main"},
        file_mounts={"/m": {"name": "b", "store": "s3", "source": "seed"}},
        config={"kubernetes": {"privileged_mounts": True}},
    )
    local_files, first, store = (
        LocalFiles(load_spec(spec, folder=tmp_path), None),
        git(origin, "rev-parse", "1.10^{}"),
        Mock(),
    )
    local_files.prepare_resend(first)
    assert local_files.send(UploadContext(store, Mock())).commit == first
    store.assert_not_called()


@pytest.fixture
def ssh_server(sandbox, origin, tmp_path, monkeypatch):
    """Make ssh start a real sshd for each connection. Return the login key and the host's public key."""
    user, host = _key_pair(), _key_pair()
    for name, text in (("host", host[0]), ("authorized", user[1])):
        (tmp_path / name).touch(0o600)
        (tmp_path / name).write_text(text)
    *loader, ssh, _, _ = images.ssh_client()
    settings = f"-o HostKey={tmp_path}/host -o AuthorizedKeysFile={tmp_path}/authorized -o StrictModes=no"
    sshd = shlex.join([*loader, ssh.replace("bin/ssh", "sbin/sshd")])
    # sshd needs its own user and /run/sshd, so it runs in a mount namespace that has both.
    (tmp_path / "passwd").write_text(images.ROOT + images.SSH_USERS)
    (tmp_path / "sshd.sh").write_text(f"""
        mount -t tmpfs none /run; mkdir /run/sshd; mount --bind {tmp_path}/passwd /etc/passwd
        exec {sshd} -i -f /dev/null {settings}
    """)
    own = [
        "-o",
        f"ProxyCommand=unshare --mount sh {tmp_path}/sshd.sh",
        "-o",
        f"UserKnownHostsFile={tmp_path}/known",
    ]
    monkeypatch.setenv("GIT_SSH_COMMAND", shlex.join([*images.ssh_client(), *own]))
    monkeypatch.setenv("GIT_SSH_VARIANT", "ssh")
    return user[0], host[1]


@pytest.mark.parametrize("known", ["no key", "another key"])
def test_a_host_whose_key_is_not_the_known_one_is_refused(ssh_server, origin, tmp_path, known):
    login = {"known_hosts": f"git.invalid {_key_pair()[1]}"} if known == "another key" else {}
    with pytest.raises(StorageError, match=r"Host key verification failed.* as the key known_hosts"):
        cloned(tmp_path, f"root@git.invalid:{origin}", ssh_key=ssh_server[0], **login)


def test_a_host_whose_key_the_secret_gives_is_cloned_from(ssh_server, origin, tmp_path):
    key, host_key = ssh_server
    known_hosts = f"git.invalid {host_key.strip()}\r\n"
    assert cloned(tmp_path, f"root@git.invalid:{origin}", ssh_key=key, known_hosts=known_hosts)[1] == "second"


def test_a_pods_git_trusts_only_a_host_whose_key_it_is_given(launch, kube):
    user, host = _key_pair(), _key_pair()
    data = {"gitkey": user[0], "known_hosts": f"[127.0.0.1]:2200 {host[1]}"}
    metadata = {"name": "git", "labels": {"trainy.ai/secret-kind": "git-ssh"}}
    kube.request("POST", "secrets", body={"metadata": metadata, "stringData": data})
    run = """
        umask 077; mkdir -p /run/sshd ~/.ssh; echo "$HOST" > /tmp/host; echo "$LOGIN" > ~/.ssh/authorized_keys
        /usr/sbin/sshd -f /dev/null -h /tmp/host -p 2200 -p 2201
        until (: </dev/tcp/127.0.0.1/2200) 2>/dev/null; do sleep 0.1; done
        for port in 2200 2201; do
            $GIT_SSH_COMMAND -q -p $port 127.0.0.1 echo "$port trusted" || echo "$port refused"
        done
    """
    job = launch(run, secrets=["git"], image_id=images.OPENSSH, envs={"HOST": host[0], "LOGIN": user[1]})
    job.wait()
    assert job.log(0) == ["2200 trusted", "2201 refused"]
