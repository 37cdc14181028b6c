"""A Schema Registry on 127.0.0.1, and messages written by Confluent's own serializers."""

import base64
import contextlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from confluent_kafka.schema_registry import Schema, SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    message_factory,
    text_format,
    timestamp_pb2,
    wrappers_pb2,
)

CONTEXT = SerializationContext("events", MessageField.VALUE)
LOGIN = "monitor:hunter2"
_OWN_SUBJECT = {"subject.name.strategy": lambda context, name: "events-value"}


class Registry:
    """The routes of the documented API that clients use. `fault` is a status to answer with."""

    def __init__(self):
        self.schemas, self.subjects, self.fault, self.requests = [], {}, None, 0
        registry = self

        class Handler(BaseHTTPRequestHandler):
            def answer(self):
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                login = base64.b64decode(self.headers.get("Authorization", " ").split(" ")[1])
                route = unquote(urlsplit(self.path).path).split("/")[1:]
                status, answer = registry.answer(route, body and json.loads(body), login.decode())
                self.send_response(status)
                self.send_header("Content-Type", "application/vnd.schemaregistry.v1+json")
                self.end_headers()
                self.wfile.write(json.dumps(answer).encode())

            do_GET = do_POST = answer

            def log_message(self, *arguments):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{self._server.server_port}"
        self.settings = {"url": url, "basic.auth.user.info": LOGIN}
        self.client = SchemaRegistryClient(self.settings)

    def answer(self, route, posted, login):
        self.requests += 1
        if fault := self.fault or (login != LOGIN and 401):
            return fault, {"error_code": fault, "message": "Not now"}
        match route:
            case ["schemas", "ids", number] if 0 < int(number) <= len(self.schemas):
                return 200, self.schemas[int(number) - 1]
            case ["schemas", "ids", _]:
                return 404, {"error_code": 40403, "message": "Schema not found"}
            case ["subjects", subject, "versions", version]:
                return 200, self._describe(subject, int(version))
            case ["subjects", subject, *_] if posted:
                if posted.get("schemaType") == "AVRO":  # the default, which answers leave out
                    del posted["schemaType"]
                self.schemas += [posted] * (posted not in self.schemas)
                versions = self.subjects.setdefault(subject, [])
                versions += [posted] * (posted not in versions)
                return 200, self._describe(subject, versions.index(posted) + 1)
        return 404, {"error_code": 404, "message": "HTTP 404 Not Found"}

    def _describe(self, subject, version):
        schema = self.subjects[subject][version - 1]
        return schema | {
            "subject": subject,
            "version": version,
            "id": self.schemas.index(schema) + 1,
        }

    def header(self, schema):
        """Register an Avro schema, for messages that no serializer would write."""
        number = self.client.register_schema("raw", Schema(json.dumps(schema), "AVRO"))
        return b"\0" + number.to_bytes(4)

    def avro(self, schema, records, references=()):
        schema = Schema(json.dumps(schema), "AVRO", [*references])
        write = AvroSerializer(self.client, schema, conf=_OWN_SUBJECT)
        return [write(record, CONTEXT) for record in records]

    def json(self, records):
        write = JSONSerializer('{"title": "E", "type": "object"}', self.client, conf=_OWN_SUBJECT)
        return [write(record, CONTEXT) for record in records]

    def protobuf(self, messages):
        write = ProtobufSerializer(type(messages[0]), self.client, _OWN_SUBJECT)
        return [write(message, CONTEXT) for message in messages]

    def close(self):
        self._server.shutdown()
        self._server.server_close()


def schema_registry():
    return contextlib.closing(Registry())


def record(name, **fields):
    """An Avro schema."""
    listed = [{"name": key, "type": kind} for key, kind in fields.items()]
    return {"type": "record", "name": name, "fields": listed}


def compile_proto(path, types):
    """Write the descriptor set that protoc would, from its text. Gives a class by its name."""
    files = descriptor_pb2.FileDescriptorSet()
    for module in (timestamp_pb2, wrappers_pb2):
        module.DESCRIPTOR.CopyToProto(files.file.add())
    imports = [file.name for file in files.file]
    own = files.file.add(name="ads.proto", package="ads", syntax="proto3", dependency=imports)
    text_format.Merge(types, own)
    path.write_bytes(files.SerializeToString())
    pool = descriptor_pool.DescriptorPool()
    for file in files.file:
        pool.Add(file)
    return lambda name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"ads.{name}"))
