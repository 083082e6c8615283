"""Gives a test its own prefix in the sandbox's S3 or GCS bucket, and accesses it without the provider."""

import functools
import json
import uuid
from urllib.parse import quote

import httpx

from sandbox.buckets import BUCKET, S3_PORT
from sandbox.isolation import NODE_ADDRESS


class S3Prefix:
    def __init__(self, buckets, bucket=BUCKET):
        import boto3

        self.buckets = buckets
        self.connection = buckets.aws_connection()
        self._bucket, self._prefix = bucket, uuid.uuid4().hex
        self.url = f"s3://{bucket}/{self._prefix}"
        self.client = boto3.client(
            "s3",
            endpoint_url=self.connection["extra"]["endpoint_url"],
            aws_access_key_id="writer",
            aws_secret_access_key=buckets.secrets["writer"],
            region_name="us-east-1",
        )

    def put(self, name, data):
        self.client.put_object(Bucket=self._bucket, Key=f"{self._prefix}/{name}", Body=data)

    def remove(self, name):
        self.client.delete_object(Bucket=self._bucket, Key=f"{self._prefix}/{name}")

    def read(self, name):
        return (
            self.client.get_object(Bucket=self._bucket, Key=f"{self._prefix}/{name}")["Body"].read().decode()
        )

    def names(self, folder=""):
        return sorted(self.versions(folder))

    def versions(self, folder):
        start = f"{self._prefix}/{folder}/".replace("//", "/")
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=start)
        found = (each for page in pages for each in page.get("Contents", ()) if not each["Key"].endswith("/"))
        return {each["Key"][len(start) :]: (each["Size"], each["LastModified"]) for each in found}

    def texts(self, url):
        folder = url.removeprefix(f"{self.url}/")
        return {name: self.read(f"{folder}/{name}") for name in self.names(folder)}


class Outage:
    """Routes pods to `s3` through the test's own Service, which refuses calls while it has no endpoint."""

    def __init__(self, s3, kube):
        self._kube = kube
        service = {"metadata": {"name": "bucket"}, "spec": {"ports": [{"port": S3_PORT}]}}
        address = kube.request("POST", "services", body=service).json()["spec"]["clusterIP"]
        s3.connection["extra"]["pod_endpoint_url"] = self.url = f"http://{address}:{S3_PORT}"

    def end(self):
        endpoints = {
            "metadata": {"name": "bucket", "labels": {"kubernetes.io/service-name": "bucket"}},
            "addressType": "IPv4",
            "ports": [{"name": "", "port": S3_PORT}],
            "endpoints": [{"addresses": [NODE_ADDRESS]}],
        }
        self._kube.post(self._path, endpoints)

    def begin(self):
        self._kube.delete(f"{self._path}/bucket")

    @property
    def _path(self):
        return f"/apis/discovery.k8s.io/v1/namespaces/{self._kube.namespace}/endpointslices"


class GcsPrefix(S3Prefix):
    def __init__(self, buckets):
        self.endpoint = f"http://127.0.0.1:{buckets.gcs_port}"
        key = service_account_key(f"http://127.0.0.1:{buckets.token_port}/token")
        extra = {"keyfile_dict": json.dumps(key), "pod_endpoint_url": self.endpoint}
        self.connection = {"conn_type": "google_cloud_platform", "extra": extra}
        self._prefix = uuid.uuid4().hex
        self.url = f"gs://{BUCKET}/{self._prefix}"

    def _ask(self, method, path, content=None, **params):
        answer = httpx.request(method, self.endpoint + path, content=content, params=params, trust_env=False)
        return answer.raise_for_status()

    def put(self, name, data):
        self._ask(
            "POST",
            f"/upload/storage/v1/b/{BUCKET}/o",
            data,
            uploadType="media",
            name=f"{self._prefix}/{name}",
        )

    def read(self, name):
        return self._ask(
            "GET", f"/storage/v1/b/{BUCKET}/o/{quote(f'{self._prefix}/{name}', safe='')}", alt="media"
        ).text

    def names(self, folder=""):
        start = f"{self._prefix}/{folder}/".replace("//", "/")
        items = self._ask("GET", f"/storage/v1/b/{BUCKET}/o", prefix=start).json().get("items", ())
        return sorted(each["name"][len(start) :] for each in items)


@functools.cache
def private_key():
    from cryptography.hazmat.primitives.asymmetric import rsa

    return rsa.generate_private_key(65537, 2048)


def service_account_key(token_uri):
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    return {
        "type": "service_account",
        "project_id": "ml",
        "private_key_id": "1",
        "private_key": private_key()
        .private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        .decode(),
        "client_email": "trainer@ml.iam.gserviceaccount.com",
        "token_uri": token_uri,
    }
