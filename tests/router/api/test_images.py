"""Every API and command reads a picture, and all give the same tokens for it."""

import base64
import io
import random

import anthropic
import grpc
import openai
import pytest
from google.protobuf.wrappers_pb2 import BytesValue
from huggingface_hub import InferenceClient
from PIL import Image

from lockstep.launcher.clients.batch import commands
from lockstep.launcher.clients.chat import chat
from lockstep.launcher.clients.check import check
from lockstep.launcher.clients.terminal import printable
from lockstep.proto import generate_pb2 as pb
from lockstep.proto.client import Chat, Client
from tests.launcher.clients.batch.files import read, write
from tests.launcher.clients.conftest import invoke
from tests.support.rpc import TgiClient, ids_of, refused
from tests.support.server import Server, wait_until
from tests.support.vision import write_idefics3

MAX_IMAGES = 3


def noise(seed, size=(70, 40), format="png", **options):
    picture = Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1]))
    picture.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


ONE, OTHER, BROKEN = noise(1), noise(2), noise(1)[:200]
SHOWN = (ONE, "Compare", OTHER, "these.")


def in_base64(file):
    return base64.b64encode(file).decode()


def url(file):
    return f"data:image/png;base64,{in_base64(file)}"


def markdown(*parts):
    return "".join(part if isinstance(part, str) else f"![]({url(part)})" for part in parts)


def content(api, *parts):
    def image(file):
        return {
            "chat": {"type": "image_url", "image_url": {"url": url(file)}},
            "responses": {"type": "input_image", "image_url": url(file), "detail": "auto"},
            "messages": {
                "type": "image",
                "source": {"type": "base64", "media_type": "image/gif", "data": in_base64(file)},
            },
        }[api]

    text = "input_text" if api == "responses" else "text"
    by_type = {str: lambda part: {"type": text, "text": part}, bytes: image, dict: dict}
    return [by_type[type(part)](part) for part in parts]


def user(api, *parts):
    return [{"role": "user", "content": content(api, *parts)}]


def after_a_call(api, *parts):
    result = content(api, *parts)
    called = {
        "chat": [
            {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "look", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "c", "content": result},
        ],
        "responses": [
            {"type": "function_call", "call_id": "c", "name": "look", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "c", "output": result},
        ],
        "messages": [
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "look", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": result}]},
        ],
    }
    return user(api, "Look.") + called[api]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    model = write_idefics3(tmp_path_factory.mktemp("vision"))
    with Server(
        model,
        "--grpc-port",
        0,
        "--max-images",
        MAX_IMAGES,
        "--max-batch-total-tokens",
        4096,
        "--max-image-pixels",
        12_000_000,
    ) as server:
        yield server
        wait_until(lambda: server.metric("lockstep_held_bytes") == 0, "an empty budget")
    assert "Traceback" not in server.log() and in_base64(ONE)[:32] not in server.log()


@pytest.fixture(scope="module")
def sdk(server, connect, connect_anthropic):
    """Gives the reply of one of the three chat APIs, through its own client."""
    with connect(server) as client, connect_anthropic(server) as other:

        def ask(api, messages, **extra):
            options = {"model": "any", "extra_body": {"temperature": 0, "return_proof": True, **extra}}
            if api == "responses":
                return client.responses.create(input=messages, max_output_tokens=4, **options)
            create = client.chat.completions.create if api == "chat" else other.messages.create
            return create(messages=messages, max_tokens=4, **options)

        ask.count_tokens = other.messages.count_tokens
        yield ask


@pytest.fixture(scope="module")
def rpc(server):
    with Client(f"127.0.0.1:{server.grpc_port}") as client:
        yield client


def tokens(reply):
    return [(id, logprob) for id, logprob, _ in reply.lockstep["tokens"][0]]


APIS = ("chat", "responses", "messages")
REFUSED = (openai.UnprocessableEntityError, openai.BadRequestError, anthropic.BadRequestError)


@pytest.mark.parametrize("messages", [user, after_a_call])
def test_the_chat_apis_agree_and_the_pixels_count(sdk, messages):
    first, *others = (tokens(sdk(api, messages(api, *SHOWN))) for api in APIS)
    assert others == [first, first]
    assert tokens(sdk("chat", messages("chat", OTHER, "Compare", ONE, "these."))) != first


def test_other_spellings_of_a_picture(sdk):
    expected = tokens(sdk("chat", user("chat", ONE, "Well?")))
    document = {"type": "document", "source": {"type": "content", "content": content("messages", ONE, "Well?")}}
    assert tokens(sdk("messages", user("messages", document))) == expected
    for api, part in [
        ("chat", {"type": "image_url", "image_url": url(ONE)}),
        ("messages", {"type": "image", "source": {"type": "url", "url": url(ONE)}}),
    ]:
        assert tokens(sdk(api, user(api, part, "Well?"))) == expected


def test_low_detail_takes_fewer_tokens(sdk):
    def count(detail):
        part = {"type": "image_url", "image_url": {"url": url(ONE), "detail": detail}}
        return sdk("chat", user("chat", part)).usage.prompt_tokens

    assert count("low") < count("high") == count("auto")


def test_grpc_reads_a_chat(sdk, rpc):
    answer = rpc.generate(Chat([{"role": "user", "content": SHOWN}]), max_new_tokens=4)
    expected = tokens(sdk("chat", user("chat", *SHOWN)))
    assert [token.id for token in answer.tokens] == [id for id, _ in expected]
    assert [token.logprob for token in answer.tokens] == pytest.approx([logprob for _, logprob in expected], rel=1e-7)


def test_raw_prompts_agree(server, connect):
    prompt = markdown(*SHOWN)
    details = InferenceClient(server.url).text_generation(prompt, max_new_tokens=4, details=True).details
    expected = [(token.id, token.logprob) for token in details.tokens]
    assert [
        (each["token"]["id"], each["token"]["logprob"]) for each in server.stream(prompt, max_new_tokens=4)
    ] == expected
    options = {"model": "any", "max_tokens": 4, "temperature": 0, "extra_body": {"return_proof": True}}
    assert tokens(connect(server).completions.create(prompt=prompt, **options)) == expected

    chunks = [{"text": part} if isinstance(part, str) else {"image": {"data": part}} for part in SHOWN]
    with TgiClient(f"127.0.0.1:{server.grpc_port}") as tgi:
        for given in ({"input_chunks": {"chunks": chunks}}, {"inputs": prompt}):
            request = pb.Request(add_special_tokens=True, stopping_parameters={"max_new_tokens": 4}, **given)
            steps = tgi.finish(tgi.start(0, request))[0]
            assert ids_of(steps) == [id for id, _ in expected]
            assert steps[0].tokens.logprobs[0] == pytest.approx(expected[0][1], rel=1e-7)


def test_other_markdown_stays_text(server):
    text = "![](logo.png) ![alt](data:,) ![](data:image/png;base64,AAAA"
    assert "".join(piece["text"] for piece in server.call("/tokenize", {"inputs": text})) == text
    shown = server.call("/chat_tokenize", {"messages": user("chat", markdown(ONE))})
    assert markdown(ONE) in shown["templated_text"]


def test_counts_are_those_of_the_prompt(server, sdk, rpc):
    messages = user("chat", *SHOWN)
    reply = sdk("chat", messages, return_token_ids=True)
    ids = reply.prompt_token_ids
    assert reply.usage.prompt_tokens == len(ids) > sdk("chat", user("chat", "Compare", "these.")).usage.prompt_tokens
    assert server.call("/tokenize", {"messages": messages})["tokens"] == ids
    assert [each["id"] for each in server.call("/chat_tokenize", {"messages": messages})["tokenize_response"]] == ids
    assert [each.id for each in rpc.tokenize(Chat([{"role": "user", "content": SHOWN}])).tokens] == ids
    assert sdk.count_tokens(model="any", messages=user("messages", *SHOWN)).input_tokens == len(ids)
    assert sdk("responses", user("responses", *SHOWN)).usage.input_tokens == len(ids)

    prompt = markdown(*SHOWN)
    ids = server.call("/v1/completions", {"prompt": prompt, "max_tokens": 1, "return_token_ids": True})
    ids = ids["choices"][0]["prompt_token_ids"]
    assert [each["id"] for each in server.call("/tokenize", {"inputs": prompt})] == ids
    assert server.call("/tokenize", {"prompt": prompt})["tokens"] == ids


def test_info_tells_whether_images_are_read(server, rpc, tiny):
    assert server.get("/info").json()["images"]["max_images"] == rpc.info().max_images == MAX_IMAGES
    assert "images" not in tiny.get("/info").json()


@pytest.mark.parametrize(
    ("api", "messages", "name"),
    [
        ("chat", user, r"messages\[0\].content\[1\]"),
        ("responses", user, r"input\[0\].content\[1\]"),
        ("messages", user, r"messages\[0\].content\[1\]"),
        ("responses", after_a_call, r"input\[2\].output\[1\]"),
        ("messages", after_a_call, r"messages\[2\].content\[0\].content\[1\]"),
    ],
)
def test_a_broken_file_is_named(sdk, api, messages, name):
    with pytest.raises(REFUSED, match=name):
        sdk(api, messages(api, ONE, BROKEN))


def test_raw_prompts_and_grpc_name_their_faults(server, rpc):
    for prompt, cause in [
        (markdown(ONE, BROKEN), "inputs.images[1]"),
        (markdown(*[ONE] * 9), "--max-images"),
        (f"![]({server.url}/health)", "inputs.images[0]"),
    ]:
        response = server.post("/generate", {"inputs": prompt})
        assert response.status_code == 422 and cause in response.json()["error"]
    with refused("INVALID_ARGUMENT", "messages[0].parts[1]"):
        rpc.generate(Chat([{"role": "user", "content": [ONE, BROKEN]}]))


def test_a_text_model_refuses_grpcs_images(tiny):
    with (
        Client(f"127.0.0.1:{tiny.grpc_port}") as client,
        refused("INVALID_ARGUMENT", "`messages[0].parts[0]` is an image"),
    ):
        client.generate(Chat([{"role": "user", "content": SHOWN}]))


@pytest.mark.parametrize(
    ("api", "part", "cause"),
    [
        (
            "chat",
            {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}},
            "is an audio clip; send only text and images",
        ),
        ("chat", {"type": "video_url", "video_url": {"url": "data:,"}}, "is a video"),
        ("responses", {"type": "input_file", "file_data": "AAAA"}, "is a file"),
        ("responses", {"type": "input_image", "file_id": "f"}, "send the image itself"),
        ("messages", {"type": "image", "source": {"type": "file", "file_id": "f"}}, "send the image itself"),
    ],
)
def test_other_media_are_refused_when_new_and_left_out_of_a_history(sdk, api, part, cause):
    with pytest.raises(REFUSED, match=rf"content\[1\]`.*{cause}"):
        sdk(api, user(api, ONE, part))
    assert tokens(sdk(api, after_a_call(api, ONE, part)))


@pytest.mark.parametrize(
    ("api", "part", "field"),
    [
        ("chat", {"type": "image_url"}, "image_url` is required"),
        ("chat", {"type": "image_url", "image_url": {"url": 1}}, "image_url.url` should be"),
        ("responses", {"type": "input_image", "image_url": "data:,", "detail": "huge"}, "detail` should be"),
        ("messages", {"type": "image", "source": {"type": "base64"}}, "source.data` is required"),
        (
            "messages",
            content("messages", ONE)[0] | {"transformations": {"oversized_image": "error"}},
            "transformations",
        ),
    ],
)
def test_a_malformed_part_is_named(sdk, api, part, field):
    with pytest.raises(REFUSED, match=rf"content\[0\]\.{field}"):
        sdk(api, user(api, part))


def test_the_body_limit_admits_a_photo_but_not_as_many_numbers(server, sdk):
    photo = noise(3, (4000, 3000), "jpeg", quality=98)
    assert len(photo) > 15_000_000
    assert tokens(sdk("chat", user("chat", photo, "Well?")))
    response = server.post("/v1/completions", {"prompt": [1] * 2_100_000})
    assert response.status_code == 422 and "commas" in response.text


def test_grpcs_limit_admits_a_photo_but_not_as_many_fields(server, rpc):
    photo = noise(4, (1500, 1000))
    assert len(photo) > 4_000_000
    assert rpc.tokenize(Chat([{"role": "user", "content": [photo, "Well?"]}])).tokens
    with grpc.insecure_channel(f"127.0.0.1:{server.grpc_port}") as channel:
        generate = channel.unary_unary("/lockstep.v1.TextGeneration/Generate")
        # A prompt of 2 ** 24 empty messages, and one of 2 ** 25 ids.
        for kind, items, cause in [
            (b"\x12", b"\x0a\x00" * 2**24, "fields"),
            (b"\x1a", sized(b"\x0a", bytes(2**25)), "MiB"),
        ]:
            with pytest.raises(grpc.RpcError, match=cause):
                generate(sized(b"\x0a", sized(kind, items)))


def sized(tag, body):
    return tag + BytesValue(value=body).SerializeToString()[1:]


def test_a_batch_runs_and_verifies(server, tmp_path):
    bodies = {
        "/v1/chat/completions": {"messages": user("chat", *SHOWN), "max_tokens": 4},
        "/v1/responses": {"input": user("responses", *SHOWN), "max_output_tokens": 4},
        "/v1/messages": {"messages": user("messages", *SHOWN), "max_tokens": 4},
        "/generate": {"inputs": markdown(*SHOWN), "parameters": {"max_new_tokens": 4}},
        "/v1/completions": {"prompt": markdown(BROKEN)},
    }
    source = write(
        tmp_path / "in.jsonl", [{"custom_id": path, "url": path, "body": body} for path, body in bodies.items()]
    )
    output = tmp_path / "out.jsonl"
    assert invoke(commands.run, source, "--output", output, "--url", server.url).exit_code == 1
    *answered, failed = read(output)
    assert not any(each["error"] for each in answered) and "prompt.images[0]" in failed["error"]["message"]
    assert invoke(commands.verify, output, "--url", server.url).exit_code == 0
    output.write_text(output.read_text().replace(in_base64(ONE), in_base64(OTHER), 1))
    assert invoke(commands.verify, output, "--url", server.url).exit_code == 1


def test_lockstep_chat_shows_files(server, sdk, tmp_path):
    (one := tmp_path / "one.png").write_bytes(ONE)
    (other := tmp_path / "the other.PNG").write_bytes(OTHER)
    flags = (server.url, "--max-tokens", 4, "--temperature", 0, "--image", one)
    result = invoke(chat, *flags, input=f"/image '{other}'\nWell?\nAnd?\n")
    history = user("chat", ONE, OTHER, "Well?")
    first = sdk("chat", history).choices[0].message.content
    second = sdk("chat", [*history, {"role": "assistant", "content": first}, {"role": "user", "content": "And?"}])
    assert (result.exit_code, result.stdout) == (0, printable(f"{first}\n{second.choices[0].message.content}\n"))
    for name, cause in [(tmp_path / "none.png", "No such file"), (tmp_path / "notes.txt", "not a picture's name")]:
        result = invoke(chat, *flags, input=f"/image {name}\nWell?\n")
        assert result.exit_code == 1 and cause in result.stderr


@pytest.mark.parametrize("api", ["auto", "chat"])
def test_lockstep_check_shows_a_picture(server, api):
    result = invoke(check, server.url, "--api", api, "--max-tokens", 4, "--rounds", 1, "--traffic", 2, "--seed", 1)
    assert result.exit_code == 0 and "with a picture: same" in result.output
