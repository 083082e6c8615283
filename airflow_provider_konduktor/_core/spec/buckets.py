"""This module parses s3:// and gs:// URLs."""

import re
from dataclasses import dataclass
from typing import Annotated

from pydantic import PlainValidator

from airflow_provider_konduktor._core.spec import fields

S3, GS = "s3", "gs"


@dataclass(frozen=True)
class BucketUrl:
    """The URL of an object, a prefix or a whole bucket, whose `key` has no slash at either end."""

    scheme: str
    bucket: str
    key: str = ""

    @classmethod
    def parse(cls, value: object) -> "BucketUrl":
        url = fields.one_line(value).strip()
        scheme, _, rest = url.partition("://")
        bucket, _, key = rest.rstrip("/").partition("/")
        if scheme.lower() not in (S3, GS) or not rest:
            # The message omits the URL, because a signed URL contains a credential.
            raise ValueError(
                "must start with s3:// or gs://. For another store that speaks S3, write s3:// and give the "
                "storage connection its endpoint_url"
            )
        if not re.fullmatch(r"\w[\w.-]*", bucket, re.A):
            raise ValueError(f'has "{bucket.rpartition("@")[2]}" where the name of a bucket belongs')
        if key and {"", ".", ".."} & set(key.split("/")):
            raise ValueError(f'is "{url}", whose path has an empty part, . or .. in it. Remove that part')
        return cls(scheme.lower(), bucket, key)

    def __truediv__(self, name: str) -> "BucketUrl":
        return BucketUrl(self.scheme, self.bucket, f"{self.key}/{name}" if self.key else name)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".removesuffix("/")


Bucket = Annotated[BucketUrl, PlainValidator(BucketUrl.parse), fields.accepts("string")]
