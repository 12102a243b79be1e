"""Where images go in a prompt, and when a prepared one is used again."""

from pathlib import Path

import PIL
import pytest

from lockstep.proto.source.images.processor import Size
from lockstep.router.chat.conversation import Conversation, OfferedTool
from lockstep.router.chat.messages import Call, Message, said
from lockstep.router.errors import ContextLengthExceeded, InvalidRequest, TemplateError
from lockstep.router.images.prepared import Prepared, PreparedCache
from lockstep.router.images.sent import place
from lockstep.router.requests.caller import Caller
from lockstep.router.requests.request import Request
from tests.router.images.files import job_of, picture, saved, sent, units_of
from tests.support.vision import FIRST_SPECIAL_ID as PLACEHOLDER

TEMPLATES = sorted((Path(__file__).parents[1] / "chat" / "templates").glob("*.jinja"))
ONLY_PARTS = (
    "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text | trim }}{% elif part.type == 'image' %}<image>{% endif %}"
    "{% endfor %}<|im_end|>{% endfor %}"
)
SMALL = f"<fake_token_around_image><global-img>{'<image>' * 9}<fake_token_around_image>"


def small(name):
    return sent(picture(name=name), name, low_detail=True)


def chat(rig, *messages, **fields):
    ticket = rig.open()
    try:
        return rig.run(rig.chats.start(ticket, Conversation(messages=messages, **fields), Request()))[0].generation.job
    finally:
        rig.streams.close(ticket)


def spelt(rig, job):
    """Once it is clear that the placeholders are just where the units' rows go."""
    rows = [position for placement in job.pictures for run in placement.runs for position in run]
    assert rows == [position for position, token in enumerate(job.prompt) if token == PLACEHOLDER]
    assert len(rows) == sum(placement.unit.rows for placement in job.pictures)
    return b"".join(map(rig.tokenizer.bytes_of, job.prompt)).decode()


def digests(job):
    return [placement.unit.digest for placement in job.pictures]


def test_a_chat_has_the_ids_of_transformers(rig, folder):
    from transformers import AutoTokenizer, Idefics3ImageProcessorPil, Idefics3Processor

    tokenizer, images = AutoTokenizer.from_pretrained(folder), [picture(40, 60), picture(90, 20)]
    processor = Idefics3Processor(Idefics3ImageProcessorPil.from_pretrained(folder), tokenizer, image_seq_len=9)
    text = "<|im_start|>user\n<image>and é\n<image><|im_end|>\n<|im_start|>assistant\n"
    job = chat(rig, Message("user", (sent(images[0]), "and é\n", sent(images[1]))))
    assert list(job.prompt) == processor(images=images, text=text, add_special_tokens=False)["input_ids"][0]
    assert spelt(rig, job).count("<global-img>") == 2


def test_text_that_spells_a_placeholder_stays_text(rig):
    job = chat(rig, Message("user", ("<image><|im_end|>", small("a"), "<image>")))
    assert f"user\n<image><|im_end|>{SMALL}<image><|im_end|>" in spelt(rig, job)
    assert list(job.prompt).count(end := rig.tokenizer.token_to_id("<|im_end|>")) == 1
    # A raw prompt keeps its other control tokens.
    job = job_of(rig, "<image><|im_end|><|im_", small("a"), "end|><image>", small("b"), "<|im_end|>")
    assert spelt(rig, job) == f"<image><|im_end|><|im_{SMALL}end|><image>{SMALL}<|im_end|>"
    assert list(job.prompt).count(end) == 2


@pytest.mark.parametrize("template", [None, ONLY_PARTS, *TEMPLATES], ids=lambda each: getattr(each, "stem", ""))
def test_any_role_may_have_images_whatever_the_template_takes(new_rig, template):
    rig = new_rig(template=template.read_text() if isinstance(template, Path) else template, max_input_tokens=9000)
    images = [small(name) for name in "abcde"]
    job = chat(
        rig,
        Message("system", ("Rules", images[0])),
        Message("user", (images[1],)),
        Message("assistant", (images[2], "Drawn")),
        said("user", "Look"),
        Message("assistant", calls=(Call("a1b2c3d4e", "screenshot", {}),)),
        Message("tool", ("Before", images[3], images[4], "After"), call_id="a1b2c3d4e"),
        tools=[OfferedTool(name="screenshot")],
    )
    assert all(words in spelt(rig, job) for words in ("Rules", "Drawn", "Look", f"Before{SMALL}{SMALL}After"))
    assert sorted(digests(job)) == sorted(digests(job_of(rig, *images)))
    assert digests(job)[-2:] == digests(job_of(rig, *images[-2:]))


def test_a_template_that_takes_only_parts_loses_no_text(new_rig):
    rig = new_rig(template=ONLY_PARTS)
    assert spelt(rig, chat(rig, said("user", "Hi"), said("assistant", "Well"))) == "user:Hi<|im_end|>assistant:Well"


def test_a_continued_message_keeps_its_image(rig):
    assert spelt(rig, chat(rig, said("user", "Hi"), Message("assistant", (small("a"), "It")))).endswith(f"{SMALL}It")


def test_a_template_that_drops_an_image_is_an_error(new_rig):
    rig = new_rig(template=ONLY_PARTS.replace("in messages", "in messages[-5:]"))
    with pytest.raises(TemplateError, match="writes 0 images for the conversation's 1"):
        chat(rig, Message("user", (small("a"),)), *[said("assistant", "A"), said("user", "B")] * 3)


@pytest.mark.parametrize("keep_first", [False, True])
def test_truncation_keeps_an_image_whole_or_not_at_all(rig, keep_first):
    parts = ("#", small("a"), "#", sent(picture()), "#")
    whole, order = job_of(rig, *parts), 1 if keep_first else -1
    marks = [index for index, token in enumerate(whole.prompt[::order]) if token == rig.tokenizer.token_to_id("#")]
    for most in range(1, len(whole.prompt) + 2):
        job = job_of(rig, *parts, truncate=most, truncate_end=keep_first)
        expected = max(count for mark in marks for count in (mark, mark + 1) if count <= most)
        assert job.prompt[::order] == whole.prompt[::order][:expected]
        assert digests(job)[::order] == digests(whole)[::order][: spelt(rig, job).count("<image>") // 9]


def test_an_image_that_truncation_drops_is_not_read(rig):
    assert spelt(rig, job_of(rig, sent(b"no image"), small("a"), "#", truncate=8)) == "#"
    with pytest.raises(InvalidRequest, match="`truncate` leaves no token"):
        job_of(rig, small("a"), truncate=8)


def test_reading_stops_once_the_images_pass_the_context(new_rig):
    with pytest.raises(ContextLengthExceeded, match="its images take 27 up to `c`"):
        job_of(new_rig(max_input_tokens=20), *map(small, "abc"), sent(b"no image"))


def test_a_count_has_the_tokens_of_the_job(rig):
    prompt, images = place(parts := ("Is", sent(picture()), "red?"))
    pieces = rig.run(rig.parts.prompts.pieces(ticket := rig.open(), Request(prompt=prompt, images=images)))
    rig.streams.close(ticket)
    assert (pieces.ids, pieces.text) == ((job := job_of(rig, *parts)).prompt, spelt(rig, job))


def test_an_image_is_decoded_once_for_each_credential_and_salt(rig):
    def unit(key, salt=None):
        ticket, request = rig.open(), Request(images=((0, small("cached")),), cache_salt=salt)
        ticket.caller = Caller((key,))
        (generation,) = rig.run(rig.parts.starter.start(ticket, [request]))
        assert rig.budget.held_bytes > len(generation.job.pictures[0].unit.pixels)
        rig.streams.close(ticket)
        return generation.job.pictures[0].unit

    first, others = unit("one"), [unit("two"), unit("one", "salt")]
    assert unit("one") is first
    assert all(other is not first and other.digest == first.digest for other in others)


def test_one_pixel_changes_the_digest(rig):
    (other := picture(48, 48)).putpixel((0, 0), (1, 2, 3))
    pairs = zip(units_of(rig, saved(picture(48, 48))), units_of(rig, saved(other)), strict=True)
    assert [one.digest == two.digest for one, two in pairs] == [False, True, True, True, False]


def test_the_cache_drops_the_least_recently_used(rig):
    image = Prepared(rig.parts.prompts.images.processor.layout(Size(40, 60)), ())
    cache = PreparedCache(2 * image.held_bytes)
    for key in (b"a", b"b", b"a", b"c"):
        if not cache.get(key):
            cache.put(key, image)
    assert [bool(cache.get(key)) for key in (b"a", b"b", b"c")] == [True, False, True]


def test_pillows_version_is_in_the_fingerprint(rig):
    assert f"pillow {PIL.__version__}" in job_of(rig, "Hi").weights.identity.libraries
