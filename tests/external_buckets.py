"""A bucket as another S3 client fills and sees it."""

import io
import json
from dataclasses import dataclass

from tests.servers import Server


@dataclass(frozen=True)
class ExternalBucket:
    server: Server
    name: str
    prefix: str = "team a/prefix/"

    def put(self, files):
        for key, data in files.items():
            self.server.client.put_object(self.name, self.prefix + key, io.BytesIO(data), len(data))

    def upload(self, directory):
        for path in directory.rglob("*"):
            if path.is_file():
                self.server.client.fput_object(self.name, self.prefix + str(path.relative_to(directory)), str(path))

    def delete(self, key):
        self.server.client.remove_object(self.name, self.prefix + key)

    def objects(self, ours=False):
        listed = self.server.client.list_objects(self.name, self.prefix, recursive=True)
        found = {item.object_name.removeprefix(self.prefix): (item.etag, item.last_modified) for item in listed}
        return {key: version for key, version in found.items() if ours or not key.startswith(".ckptfs/")}

    def make_public(self):
        resources = [f"arn:aws:s3:::{self.name}", f"arn:aws:s3:::{self.name}/*"]
        rule = {"Effect": "Allow", "Principal": {"AWS": ["*"]}, "Action": ["s3:GetObject", "s3:ListBucket"]}
        policy = {"Version": "2012-10-17", "Statement": [{**rule, "Resource": resources}]}
        self.server.client.set_bucket_policy(self.name, json.dumps(policy))
