"""moto's S3 server on 127.0.0.1. It checks signatures and policies, and can be made to fail."""

import contextlib
import json
import logging
import os
import socket
import threading
from urllib.parse import quote, unquote

import pytest

REGION, BUCKET = "us-east-1", "lake"
PAGE_SIZE = 3  # of a listing


class S3:
    def __init__(self):
        from moto.moto_server.werkzeug_app import create_backend_app
        from werkzeug.serving import make_server

        self.requests = []  # each is the method, the path with its query, and the bytes sent back
        self.drops = lambda method, target: False  # whether to hang up halfway through an answer
        self.denies = lambda target: False  # as a policy does for what lies outside a prefix
        self._app = create_backend_app("s3")
        self._server = make_server("127.0.0.1", 0, self._serve, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def _serve(self, environ, start_response):
        method, target = environ["REQUEST_METHOD"], environ["RAW_URI"]
        if method != "GET" and self.drops(method, target):
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionResetError
        if self.denies(unquote(target)):
            start_response("403 Forbidden", [])
            yield b"<Error><Code>AccessDenied</Code></Error>" * (method == "GET")
            return
        body = b"".join(self._app(environ, start_response))
        self.requests.append((method, target, len(body)))
        if method == "GET" and self.drops(method, target):
            yield body[: len(body) // 2]
            environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
            raise ConnectionResetError
        yield body

    @property
    def _objects(self):
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.s3.models import s3_backends

        return s3_backends[DEFAULT_ACCOUNT_ID]["aws"]

    def reset(self):
        """Start again, with one empty bucket."""
        self._objects.reset()
        self._objects.create_bucket(BUCKET, REGION)
        self.requests, self.drops = [], lambda method, target: False
        self.denies = lambda target: False

    def new_key(self, name, actions="s3:*"):
        """The id and the secret of a key that may take these actions."""
        from moto.core import DEFAULT_ACCOUNT_ID
        from moto.iam.models import iam_backends

        users = iam_backends[DEFAULT_ACCOUNT_ID]["aws"]
        users.create_user(REGION, name)
        statement = {"Effect": "Allow", "Action": actions, "Resource": "*"}
        policy = {"Version": "2012-10-17", "Statement": [statement]}
        users.put_user_policy(name, name, json.dumps(policy))
        key = users.create_access_key(name)
        key.secret_access_key = f"dummy/secret+of-{name}"
        return key.access_key_id, key.secret_access_key

    def url(self, path, key=None):
        login = f"{key[0]}:{key[1]}@" if key else ""
        endpoint = quote(self.endpoint, safe="")
        return f"s3://{login}{BUCKET}/{path}?endpoint_override={endpoint}&region={REGION}"

    def put(self, path, data):
        self._objects.put_object(BUCKET, path, data)

    def upload(self, folder, path):
        for file in filter(os.path.isfile, folder.rglob("*")):
            self.put(f"{path}/{file.relative_to(folder)}", file.read_bytes())

    def get(self, path):
        found = self._objects.get_object(BUCKET, path)
        return found and found.value

    def close(self):
        self._objects.reset()
        self._server.shutdown()


@contextlib.contextmanager
def s3_server():
    """While it runs, the environment leads any client to it, and to nowhere else."""
    from moto import settings
    from moto.s3.models import S3Backend

    list_objects = S3Backend.list_objects_v2

    def list_page(*arguments, max_keys, **others):  # a server may send fewer than are asked for
        return list_objects(*arguments, max_keys=min(max_keys, PAGE_SIZE), **others)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with pytest.MonkeyPatch.context() as patch, contextlib.closing(S3()) as server:
        for name in [name for name in os.environ if name.startswith("AWS_")]:
            patch.delenv(name)
        key_id, secret = server.new_key("owner")
        environment = {
            "AWS_ENDPOINT_URL": server.endpoint,
            "AWS_ACCESS_KEY_ID": key_id,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_REGION": REGION,
            "AWS_DEFAULT_REGION": REGION,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }
        for name, value in environment.items():
            patch.setenv(name, value)
        patch.setattr(settings, "INITIAL_NO_AUTH_ACTION_COUNT", 0)
        patch.setattr(S3Backend, "list_objects_v2", list_page)
        server.reset()
        yield server
