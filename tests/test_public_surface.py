"""Nothing that a release made public goes away. The surface is read as a user meets it, so modules are free to move.

public_surface.txt has one fact per line, and additions pass without it. `UPDATE_SURFACE=1 pytest <this file>` adds
today's facts to the list, for a release; a line is only ever removed by hand.
"""

import dataclasses
import importlib
import inspect
import os
import re
import subprocess
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2

from tests.support.server import LAUNCHER

STORED = Path(__file__).with_name("public_surface.txt")
USAGE = Path(__file__).parent.parent / "docs/usage.md"
IMPORTS = {
    "lockstep.proto.client": [
        "AsyncClient",
        "Chat",
        "Client",
        "Input",
        "InputOptions",
        "Message",
        "Parameters",
        "Prompt",
    ],
    "lockstep.launcher.tools.load": ["measure"],
    "lockstep.launcher.tools.workloads": ["POOLING_WORKLOADS", "WORKLOADS"],
}


def commands(_):
    for program in ("lockstep", "text-generation-launcher", "text-generation-server"):
        yield from command_facts(program)


def command_facts(program, *words):
    environment = {**os.environ, "COLUMNS": "300", "TERMINAL_WIDTH": "300", "NO_COLOR": "1", "TERM": "dumb"}
    command = [LAUNCHER.with_name(program), *words, "--help"]
    text = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    name = " ".join([program, *words])
    yield name
    for spellings in re.findall(r"^│[ *]+(-[\w-]+(?:[ ,]+-[\w-]+)*)", text, re.MULTILINE):
        yield from (f"{name} {spelling}" for spelling in re.split("[ ,]+", spellings))
    yield from (f"{name} ${variable}" for variable in re.findall(r"env var: (\w+)", text))
    for subcommand in re.findall(r"^│ (\w\S*)", text.partition("─ Commands ─")[2], re.MULTILINE):
        yield from command_facts(program, *words, subcommand)


def variables(_):
    """The tables in the manual are generated from the flags' declarations, and another test holds them to that."""
    tables = USAGE.read_text().partition("is generated")[2]
    for flag, names in re.findall(r"^\| (?:`(--[\w-]+)[^|]*)? ?\| ([^|]*)\|", tables, re.MULTILINE):
        yield from (f"{name} {flag}".strip() for name in re.findall(r"`(\w+)`", names))


def routes(request):
    yield from route_facts(request.getfixturevalue("tiny"))
    for name in ("embedder", "reranker", "classifier"):
        yield from (f"{name} {fact}" for fact in route_facts(request.getfixturevalue(name)) if fact.startswith("POST"))


def route_facts(server):
    document = server.get("/api-doc/openapi.json").json()
    for path in ("/api-doc/openapi.json", "/docs", "/docs/"):
        if server.get(path).ok:
            yield f"GET {path}"
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            parts = {"request": operation.get("requestBody", {}), **operation["responses"]}
            for part, body in parts.items():
                yield f"{route} {part}"
                for media, content in body.get("content", {}).items():
                    where = f"{route} {part} {media.partition('/')[2].partition(';')[0]}"
                    yield from (f"{where} {field}".strip() for field in fields(content.get("schema", {}), document))


def fields(schema, document, path="", within=()):
    """Every field under a JSON schema by its path, with the fixed values that it may have. Type names do not count."""
    if not isinstance(schema, dict):
        return
    yield path
    if (reference := schema.get("$ref")) and reference not in within:
        target = document["components"]["schemas"][reference.rpartition("/")[2]]
        yield from fields(target, document, path, (*within, reference))
    yield from (f"{path}={value}" for value in schema.get("enum", [schema["const"]] if "const" in schema else []))
    for inner in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        yield from fields(inner, document, path, within)
    yield from fields(schema.get("contentSchema"), document, path, within)
    for inner in (schema.get("items"), schema.get("additionalProperties"), *schema.get("prefixItems", ())):
        yield from fields(inner, document, f"{path}[]", within)
    for name, inner in schema.get("properties", {}).items():
        yield from fields(inner, document, f"{path}.{name}", within)


def headers(request):
    server = request.getfixturevalue("tiny")
    answer = server.post("/generate", {"inputs": "Hello", "parameters": {"max_new_tokens": 2}})
    yield from (f"POST /generate {name}" for name in map(str.lower, answer.headers) if name.startswith("x-"))


def metrics(request):
    server = request.getfixturevalue("tiny")
    server.generate("Hello", max_new_tokens=2)
    text = server.get("/metrics").text
    yield from re.findall(r"^# TYPE ([\w:]+ \w+)", text, re.MULTILINE)
    for name, labels in re.findall(r"^([\w:]+)\{(.*)\} ", text, re.MULTILINE):
        if not name.startswith("lockstep_http_dropped"):  # it has samples only once a connection has been dropped
            yield from (f"{name}{{{label}}}" for label in re.findall(r'(\w+)="', labels))


def protos(_):
    for module in ("lockstep_pb2", "generate_pb2"):
        file = descriptor_pb2.FileDescriptorProto()
        importlib.import_module(f"lockstep.proto.{module}").DESCRIPTOR.CopyToProto(file)
        yield from message_facts(file.package, file.message_type, file.enum_type)
        for service in file.service:
            for call in service.method:
                stream = "stream " * call.server_streaming
                yield f"{file.package}.{service.name}/{call.name}({call.input_type}) {stream}{call.output_type}"


def message_facts(scope, messages, enums):
    for enum in enums:
        yield from (f"{scope}.{enum.name}.{value.name} = {value.number}" for value in enum.value)
    for message in messages:
        yield f"{scope}.{message.name}"
        for field in message.field:
            kind = field.type_name or field.Type.Name(field.type).removeprefix("TYPE_").lower()
            label = "repeated " if field.label == field.LABEL_REPEATED else "optional " * field.proto3_optional
            yield f"{scope}.{message.name}.{field.name} = {field.number} {label}{kind}"
        yield from message_facts(f"{scope}.{message.name}", message.nested_type, message.enum_type)


def python(_):
    for module, names in IMPORTS.items():
        for name in names:
            yield from object_facts(f"{module}.{name}", getattr(importlib.import_module(module), name))


def object_facts(name, value):
    yield name
    if isinstance(value, dict):
        yield from (f"{name}[{key}]" for key in value)
    elif inspect.isfunction(value):
        signature = inspect.signature(value)
        for index, parameter in enumerate(signature.parameters.values()):
            place = f"{index}: " if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
            yield f"{name}({place}{parameter.name})"
        if dataclasses.is_dataclass(signature.return_annotation):
            yield from object_facts(f"{name}()", signature.return_annotation)
    elif inspect.isclass(value):
        yield from (f"{name}.{field}" for field in inspect.get_annotations(value))
        for member, function in inspect.getmembers(value, inspect.isfunction):
            if not member.startswith("_") or member in ("__init__", "__enter__", "__aenter__"):
                yield from object_facts(f"{name}.{member}", function)


@pytest.mark.parametrize("reader", [commands, variables, routes, headers, metrics, protos, python])
def test_nothing_public_has_gone(reader, request):
    prefix = f"{reader.__name__}: "
    today = {prefix + fact for fact in reader(request)}
    stored = set(STORED.read_text().splitlines())
    if os.environ.get("UPDATE_SURFACE"):
        stored |= today
        STORED.write_text("".join(f"{line}\n" for line in sorted(stored)))
    released = {line for line in stored if line.startswith(prefix)}
    assert released
    gone = sorted(released - today)
    assert not gone, "\n".join(["These were public, and have gone:", *gone])
