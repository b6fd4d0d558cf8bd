"""A real S3 server on loopback: SeaweedFS where `weed` is installed, and otherwise moto's.

    with S3Server(folder) as s3:  # its bucket exists; put s3.env in the clients' environment
        s3.kill()
        s3.start()  # the same port and the same objects

To install SeaweedFS: micromamba create -y -p .venv/tools -c conda-forge seaweedfs
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import botocore.config
import botocore.exceptions
import botocore.session

HOST = "127.0.0.1"
PARTS = ("s3", "master", "volume", "filer")
KEY, SECRET = "test-key", "test-secret"
WEED = shutil.which("weed") or shutil.which("weed", path=str(Path(sys.prefix, "tools", "bin")))
HEADER = f"S3 server: {'SeaweedFS' if WEED else 'moto, because SeaweedFS (weed) is not installed'}"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in sockets]


class S3Server:
    def __init__(self, folder, bucket="edgemake"):
        self.folder = Path(folder)
        self.bucket = bucket
        self.url = f"s3://{bucket}"
        self._ports = free_ports(8)
        self.endpoint = f"http://{HOST}:{self._ports[0]}"
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "NO_PROXY": HOST,
            "no_proxy": HOST,
        }
        self.client = botocore.session.Session().create_client(
            "s3",
            region_name="us-east-1",
            endpoint_url=self.endpoint,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}),
        )
        self._process = None
        self._saved = {}

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self._end()

    def keys(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2")
        found = pages.paginate(Bucket=self.bucket, Prefix=prefix)
        return [item["Key"] for page in found for item in page.get("Contents", [])]

    def read(self, key):
        return self.client.get_object(Bucket=self.bucket, Key=key)["Body"].read()

    def write(self, key, data):
        self.client.put_object(Bucket=self.bucket, Key=key, Body=data)

    def start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        moto = [sys.executable, "-m", "moto.server", "-H", HOST, "-p", str(self._ports[0])]
        with (self.folder / "server.log").open("ab") as log:
            self._process = subprocess.Popen(
                self._weed() if WEED else moto,
                cwd=self.folder,
                env={"PATH": os.environ["PATH"], "HOME": str(self.folder), **self.env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            self._wait_until_it_stores()
        except BaseException:
            self._end()
            raise
        for key, data in self._saved.items():
            self.write(key, data)

    def kill(self):
        """SIGKILL. moto holds its objects in memory, so they are saved first and put back later."""
        if self._process and not WEED:
            self._saved = {key: self.read(key) for key in self.keys()}
        self._end()

    def _end(self):
        if self._process:
            self._process.kill()
            self._process.wait()
            self._process = None
        for part, port in zip(PARTS, self._ports[1::2], strict=True):  # weed puts these in /tmp
            Path(f"/tmp/seaweedfs-{part}-grpc-{port}.sock").unlink(missing_ok=True)

    def _weed(self):
        credentials = [{"accessKey": KEY, "secretKey": SECRET}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
        (self.folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        ports = [f"{part}.port{kind}" for part in PARTS for kind in ("", ".grpc")]
        options = dict(zip(ports, self._ports, strict=True)) | {
            "dir": ".",
            "ip": HOST,
            "ip.bind": HOST,
            "master.telemetry": "false",
            "master.raftHashicorp": "true",  # elects its one leader in a moment
            "master.electionTimeout": "300ms",
            "master.heartbeatInterval": "100ms",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 64,
            "volume.minFreeSpace": "100MiB",
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        return [WEED, "server", *(f"-{name}={value}" for name, value in options.items())]

    def _wait_until_it_stores(self):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and self._process.poll() is None:
            try:
                if not self.client.list_buckets().get("Buckets"):
                    self.client.create_bucket(Bucket=self.bucket)
                self.write("probe", b"x" * 4096)
                self.client.delete_object(Bucket=self.bucket, Key="probe")
                return
            except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                time.sleep(0.2)
        log = (self.folder / "server.log").read_text(errors="replace")
        raise RuntimeError(f"the S3 server did not start:\n{log[-3000:]}")
