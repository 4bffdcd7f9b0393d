"""A real S3 server on loopback: moto's, or SeaweedFS if `WEED` names its program."""

import json
import logging
import os
import subprocess
import threading
import time
import uuid
from contextlib import contextmanager

import fsspec

from tests.launching import CLIENT_SETTINGS, free_port


def connect(port):
    """Point this process's client at the server, with few retries, so that an outage shows at once."""
    import s3fs

    os.environ.update(CLIENT_SETTINGS)
    settings = {"retries": {"total_max_attempts": 1}}
    fsspec.config.conf["s3"] = {"endpoint_url": f"http://127.0.0.1:{port}", "config_kwargs": settings}
    s3fs.S3FileSystem.retries = 1
    return fsspec.filesystem("s3", use_listings_cache=False)


class Server:
    """`watcher(method, path, query)` sees each request before the store does, and fails it by returning True."""

    watcher = None

    def __init__(self, port):
        self.port, self.client = port, connect(port)

    def new_bucket(self):
        self.client.mkdir(name := f"b{uuid.uuid4().hex[:12]}")
        return f"s3://{name}"

    def keys(self, url):
        prefix = url.removeprefix("s3://")
        return sorted(key.removeprefix(f"{prefix}/") for key in self.client.find(prefix))

    def uploads(self, url):
        return self.client.list_multipart_uploads(url.removeprefix("s3://").partition("/")[0])


@contextmanager
def _serving(application):
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)

    def watched(environ, start_response):
        watcher = server.watcher
        if watcher and watcher(environ["REQUEST_METHOD"], environ["PATH_INFO"], environ["QUERY_STRING"]):
            start_response("503 Service Unavailable", [("Content-Length", "0"), ("Connection", "close")])
            return [b""]
        return application(environ, start_response)

    http = make_server("127.0.0.1", 0, watched, threaded=True)
    server = Server(http.port)
    threading.Thread(target=http.serve_forever, args=(0.05,), daemon=True).start()
    try:
        yield server
    finally:
        http.shutdown()
        http.server_close()


@contextmanager
def moto():
    from moto.moto_server.werkzeug_app import create_backend_app

    with _serving(create_backend_app("s3")) as server:
        yield server


@contextmanager
def seaweedfs(folder):
    """Behind a proxy, so that the tests can watch and fail requests. It passes them on as they were signed."""
    import http.client

    identity = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test"}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    flags = {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": folder, "s3": "true", "s3.config": folder / "s3.json"}
    flags |= ports | {"s3.port.iceberg": 0, "master.telemetry": "false", "volume.max": 500}
    flags |= {"master.volumeSizeLimitMB": 256}
    command = [os.environ["WEED"], "server", *(f"-{name}={value}" for name, value in flags.items())]

    def proxy(environ, start_response):
        headers = {k[5:].replace("_", "-"): v for k, v in environ.items() if k.startswith("HTTP_")}
        headers |= {"Content-Type": environ["CONTENT_TYPE"]} if environ.get("CONTENT_TYPE") else {}
        body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        connection = http.client.HTTPConnection("127.0.0.1", ports["s3.port"])
        try:
            connection.request(environ["REQUEST_METHOD"], environ["RAW_URI"], body, headers)
            answer = connection.getresponse()
            kept = [(k, v) for k, v in answer.getheaders() if k.lower() not in ("transfer-encoding", "date", "server")]
            start_response(f"{answer.status} {answer.reason}", kept)
            return [answer.read()]
        finally:
            connection.close()

    with (folder / "output").open("w") as log, subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process:
        try:
            with _serving(proxy) as server:
                _wait_until_it_stores(server, ports["s3.port"])
                yield server
        finally:
            process.kill()


def _wait_until_it_stores(server, port):
    deadline, client = time.monotonic() + 90, connect(port)
    while True:
        try:
            client.mkdirs("ready", exist_ok=True)
            client.pipe_file("ready/object", b"x" * 10**5)
            break
        except Exception:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.5)
    connect(server.port)


def serve(folder):
    return seaweedfs(folder) if os.environ.get("WEED") else moto()
