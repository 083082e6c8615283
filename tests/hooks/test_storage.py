"""Tests KonduktorStorageHook, and which credentials a pod gets."""

import hashlib
import json
import sys
from unittest.mock import Mock

import pytest

from airflow_provider_konduktor import KonduktorStorageHook, SpecError, StorageError
from tests.support.buckets import service_account_key
from tests.support.jobs import pod_config, pod_of
from tests.support.web import answering

LATER = "2099-01-01T00:00:00Z"
POLICIES = ("connection", "copy", "service_account")


@pytest.mark.slow
@pytest.mark.parametrize("store", ["s3", "gcs"])
def test_files_and_folders_are_uploaded_and_downloaded(s3, gcs, store, connection, tmp_path):
    bucket = {"s3": s3, "gcs": gcs}[store]
    hook = KonduktorStorageHook(connection(**bucket.connection))
    (tmp_path / "in/deep").mkdir(parents=True)
    (tmp_path / "in/deep/é #?").write_text("odd")
    (tmp_path / "in/large").write_text("x" * 20_000_000)
    (tmp_path / "outside").write_text("outside")
    (tmp_path / "in/link").symlink_to("../outside")
    hook._log = log = Mock()
    assert hook.upload(tmp_path / "in", f"{bucket.url}/set/") == f"{bucket.url}/set"
    assert log.warning.call_args.args[1] == str(tmp_path / "in/link")
    assert hook.upload(tmp_path / "outside", f"{bucket.url}/set-2/") == f"{bucket.url}/set-2/outside"
    assert bucket.names() == ["set-2/outside", "set/deep/é #?", "set/large"]

    folder = hook.download(f"{bucket.url}/set", tmp_path / "out")
    files = {
        str(each.relative_to(folder)): len(each.read_text()) for each in folder.rglob("*") if each.is_file()
    }
    assert files == {"deep/é #?": 3, "large": 20_000_000}
    assert hook.download(f"{bucket.url}/set-2/outside", folder).read_text() == "outside"
    assert hook.download(f"{bucket.url}/set-2/outside", f"{tmp_path}/new/") == tmp_path / "new/outside"
    (tmp_path / "empty").mkdir()
    with pytest.raises(StorageError, match="has no file to upload"):
        hook.upload(tmp_path / "empty", bucket.url)
    with pytest.raises(StorageError, match=f"There is no object at {bucket.url}/se, and none under it."):
        hook.download(f"{bucket.url}/se", folder)


@pytest.mark.slow
def test_a_download_refuses_an_object_name_that_leads_outside_the_folder(gcs, connection, tmp_path):
    gcs.put("set/../../escaped", b"x")
    with pytest.raises(StorageError, match="would land outside"):
        KonduktorStorageHook(connection(**gcs.connection)).download(f"{gcs.url}/set", tmp_path / "a/b")
    assert not list(tmp_path.rglob("escaped"))


def test_the_store_checks_the_keys_and_a_refusal_names_the_connection(s3, connection):
    for given, cause in (
        ({"password": "wrong-canary"}, "SignatureDoesNotMatch"),
        (s3.buckets.aws_connection("reader"), "AccessDenied"),
    ):
        conn_id = connection(**s3.connection | given)
        with pytest.raises(
            StorageError, match=f"Cannot write {s3.url}/a with the connection {conn_id}: .*{cause}"
        ) as caught:
            KonduktorStorageHook(conn_id).upload(__file__, f"{s3.url}/a")
        assert "canary" not in str(caught.value)


def test_a_wrong_connection_or_url_never_falls_back_to_the_default(connection):
    with pytest.raises(StorageError, match="Airflow has no connection named none"):
        KonduktorStorageHook("none").identity()
    with pytest.raises(
        StorageError, match=r"has the type postgres\. It must be aws or google_cloud_platform"
    ):
        KonduktorStorageHook(connection("postgres")).identity()
    with pytest.raises(
        StorageError, match=r"Cannot find AWS credentials with the connection .*: none were found"
    ):
        KonduktorStorageHook(connection("aws")).identity()
    with pytest.raises(SpecError, match="The URL must start with s3:// or gs://"):
        KonduktorStorageHook().upload(__file__, "models/a")


@pytest.mark.parametrize(
    ("conn_type", "module", "extra"),
    [
        ("aws", "amazon.aws.hooks.base_aws", "aws"),
        ("google_cloud_platform", "google.common.hooks.base_google", "gcp"),
    ],
)
def test_a_missing_extra_gives_the_install_command(connection, monkeypatch, conn_type, module, extra):
    monkeypatch.setitem(sys.modules, f"airflow.providers.{module}", None)
    with pytest.raises(StorageError, match=rf"pip install 'airflow-provider-konduktor\[{extra}\]'$"):
        KonduktorStorageHook(connection(conn_type)).identity()


def aws_answers(request, body):
    if "AssumeRole" not in body:
        return 200, {"AccessKeyId": "T", "SecretAccessKey": "t", "Token": "t", "Expiration": LATER}
    fields = {"AccessKeyId": "T", "SecretAccessKey": "t", "SessionToken": "t", "Expiration": LATER}
    text = "".join(f"<{tag}>{value}</{tag}>" for tag, value in fields.items())
    for tag in ("Credentials", "AssumeRoleResult", "AssumeRoleResponse"):
        text = f"<{tag}>{text}</{tag}>"
    return 200, text


def aws_cases(folder, url):
    """Return a case for each kind of AWS identity.

    A case has the kind, the connection's fields, the environment, and the policies that copy the keys.
    """
    for name, more in (("lasting", {}), ("expiring", {"SessionToken": "t", "Expiration": LATER})):
        (folder / name).write_text(
            json.dumps({"Version": 1, "AccessKeyId": "K", "SecretAccessKey": "s"} | more)
        )
    (folder / "config").write_text(f"""
[profile keys]
aws_access_key_id = K
aws_secret_access_key = s
[profile lasting]
credential_process = cat {folder}/lasting
[profile expiring]
credential_process = cat {folder}/expiring
[profile person]
sso_start_url = {url}
sso_region = us-east-1
sso_account_id = 1
sso_role_name = r
""")
    keys, role = {"login": "K", "password": "s"}, "arn:aws:iam::123456789012:role/trainer"
    variables = {"AWS_ACCESS_KEY_ID": "K", "AWS_SECRET_ACCESS_KEY": "s"}
    sts = {"service_config": {"sts": {"endpoint_url": url}}, "region_name": "us-east-1"}
    return [
        ("connection keys", keys, {}, ["connection", "copy"]),
        ("connection keys", keys | {"aws_session_token": "t"}, {}, []),
        ("environment keys", {}, variables, ["copy"]),
        ("environment keys", {}, variables | {"AWS_SESSION_TOKEN": "t"}, []),
        ("profile (keys)", {"profile_name": "keys"}, {}, ["copy"]),
        ("credential process (lasting)", {"profile_name": "lasting"}, {}, ["copy"]),
        ("credential process (expiring)", {"profile_name": "expiring"}, {}, []),
        ("SSO (person)", {"profile_name": "person"}, {}, []),
        (f"assumed role ({role})", keys | sts | {"role_arn": role}, {}, []),
        ("container role", {}, {"AWS_CONTAINER_CREDENTIALS_FULL_URI": url}, []),
        (
            "web identity",
            {},
            {"AWS_WEB_IDENTITY_TOKEN_FILE": str(folder / "lasting"), "AWS_ROLE_ARN": role},
            [],
        ),
    ]


def test_each_kind_of_aws_identity_is_named_and_only_long_lived_keys_are_copied(
    connection, tmp_path, monkeypatch
):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    with answering(aws_answers) as url:
        for kind, given, variables, copying in aws_cases(tmp_path, url):
            with monkeypatch.context() as patch:
                for name, value in variables.items():
                    patch.setenv(name, value)
                hook = KonduktorStorageHook(connection("aws", **given))
                assert (str(hook.identity()), hook.identity().expires) == (kind, not copying)
                copied = {policy: hook._buckets.cloud("s3").pod_access(policy).keys for policy in POLICIES}
                assert copied == {policy: ("K", "s") if policy in copying else () for policy in POLICIES}, (
                    kind
                )


def test_each_kind_of_google_identity_is_named_and_only_long_lived_keys_are_copied(
    connection, tmp_path, monkeypatch
):
    key = service_account_key("http://127.0.0.1:1/token")
    account, other = f"service account key ({key['client_email']})", "other@ml.iam.gserviceaccount.com"
    (tmp_path / "key.json").write_text(json.dumps(key))
    user = {"type": "authorized_user", "client_id": "a", "client_secret": "b", "refresh_token": "c"}
    (tmp_path / "user.json").write_text(json.dumps(user))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "ml")
    for kind, extra, default, copying in [
        (account, {"keyfile_dict": json.dumps(key)}, "user.json", ["connection", "copy"]),
        (account, {"keyfile_dict": key}, "user.json", ["connection", "copy"]),
        (account, {"key_path": str(tmp_path / "key.json")}, "user.json", ["copy"]),
        (account, {}, "key.json", ["copy"]),
        ("user", {}, "user.json", []),
        (
            f"impersonated service account ({other})",
            {"keyfile_dict": key, "impersonation_chain": other},
            "key.json",
            [],
        ),
        ("anonymous", {"is_anonymous": True}, "key.json", []),
    ]:
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / default))
        hook = KonduktorStorageHook(connection("google_cloud_platform", **extra))
        assert str(hook.identity()) == kind
        copied = {
            policy: list(map(json.loads, hook._buckets.cloud("gs").pod_access(policy).keys))
            for policy in POLICIES
        }
        assert copied == {policy: [key] if policy in copying else [] for policy in POLICIES}, kind


def test_the_workers_keys_reach_a_pod_only_with_copy_and_only_a_job_that_uses_a_bucket(
    launcher, s3, kube, connection, monkeypatch
):
    secret = s3.buckets.secrets["writer"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "writer")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
    keyless = connection("aws", **s3.connection["extra"])
    run = "printf %s $AWS_SECRET_ACCESS_KEY | sha256sum"
    copied = launcher(s3, storage_conn_id=keyless, pod_credentials="copy")(run)
    by_default = launcher(s3, storage_conn_id=keyless)(run)
    without_bucket = launcher(s3, bucket=None)(run)
    copied.wait()
    assert copied.log(0) == [f"{hashlib.sha256(secret.encode()).hexdigest()}  -"]
    assert "this pod cannot write to" in str(by_default.failure())
    assert [name for name in kube.names("secrets") if name.endswith("-secrets")] == [f"{copied.name}-secrets"]
    [plain] = kube.get("jobsets", f"--field-selector=metadata.name={without_bucket.name}")
    assert "initContainers" not in pod_of(plain)


def test_the_workers_endpoint_and_region_are_copied_with_its_keys(s3, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "writer")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", s3.buckets.secrets["writer"])
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-1")
    access = KonduktorStorageHook()._buckets.cloud("s3").pod_access("copy")
    assert (access.keys[0], access.endpoint, access.region) == ("writer", None, "eu-west-1")
    monkeypatch.setenv("AWS_ENDPOINT_URL", url := s3.connection["extra"]["endpoint_url"])
    assert KonduktorStorageHook()._buckets.cloud("s3").pod_access("copy").endpoint == url


@pytest.mark.slow
def test_keys_from_a_pod_config_are_not_mixed_with_ours(launcher, s3, kube):
    kube("create", "secret", "generic", "own", "--from-literal=AWS_ACCESS_KEY_ID=theirs")
    given = (
        {"envFrom": [{"secretRef": {"name": "own"}}]},
        {"env": [{"name": "AWS_PROFILE", "value": "theirs"}]},
    )
    run = "env | grep ^AWS_ | grep -v METADATA"
    jobs = [launcher(s3)(run, **pod_config(containers=[each])) for each in given]
    for job in jobs:
        job.wait()
    assert [job.log(0) for job in jobs] == [["AWS_ACCESS_KEY_ID=theirs"], ["AWS_PROFILE=theirs"]]
