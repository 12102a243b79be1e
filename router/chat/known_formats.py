"""Each family's format of tool calls and thoughts, and how a chat template shows which one it has."""

from collections.abc import Container
from dataclasses import replace
from itertools import product

from lockstep.router.chat.formats import ID, JSON, NAME, NUMBER, CallFormat, Notation, Spellings, ThoughtTags


def _spaced(*spellings: str) -> Spellings:
    """Pieces of JSON, with and without the spaces after colons and commas."""
    spacings = product(JSON.after_key, JSON.separator)
    found = (each.replace(": ", colon).replace(", ", comma) for colon, comma in spacings for each in spellings)
    return tuple(dict.fromkeys(found))


def _json_calls(form: CallFormat) -> CallFormat:
    """With each way in which models write the object of a name and arguments."""
    keys = ("arguments", "parameters")
    return replace(
        form,
        head=_spaced(*(f'{{"name": "{NAME}", "{key}": ' for key in keys)),
        unnamed_head=_spaced(*(f'{{"{key}": ' for key in keys)),
        late_name=_spaced(f', "name": "{NAME}"'),
    )


# For a model that has no format of its own. It is taught one spelling, and held to it.
GENERIC = CallFormat(
    signs=(),
    marker="<tool_call>",
    before=("\n",),
    between=("\n</tool_call>\n<tool_call>\n",),
    after=("\n</tool_call>",),
    end_tag="</tool_call>",
)
HERMES = replace(
    _json_calls(GENERIC),
    signs=("<tool_call>",),
    before=("\n", ""),
    between=tuple("{}</tool_call>{}<tool_call>{}".format(*breaks) for breaks in product(("\n", ""), repeat=3)),
    after=("\n</tool_call>", "</tool_call>"),
)
GRANITE4 = replace(HERMES, signs=("<tool_call>", "<|start_of_role|>"), encoded_arguments=True)
QWEN_XML = replace(
    GENERIC,
    signs=("<tool_call>", "<function="),
    loose_markers=("<function=",),
    head=(f"<function={NAME}>",),
    arguments=Notation(
        opening=("",),
        before_key=("\n<parameter=",),
        after_key=(">\n",),
        after_value=("\n</parameter>", "</parameter>"),
        confirming=("\n<parameter=", "\n</function>"),
        separator=("",),
        closing=("\n</function>",),
        quote="",
    ),
    tail=("",),
    between=(*GENERIC.between, "\n</tool_call>\n\n<tool_call>\n", "\n</tool_call>\n", "\n<tool_call>\n", "\n"),
    # Nemotron ends its last call with a line break too. If that could not end the reply, it would force another call.
    after=(*GENERIC.after, "\n</tool_call>\n", ""),
)
GLM = CallFormat(
    signs=("<tool_call>", "<arg_key>"),
    marker="<tool_call>",
    head=(NAME,),
    arguments=Notation(
        opening=("",),
        before_key=("\n<arg_key>", "<arg_key>"),
        after_key=("</arg_key>\n<arg_value>", "</arg_key><arg_value>"),
        after_value=("</arg_value>",),
        separator=("",),
        closing=("\n</tool_call>", "</tool_call>"),
        quote="",
    ),
    tail=("",),
    between=("\n<tool_call>", "<tool_call>"),
    end_tag="</tool_call>",
)
GEMMA4 = CallFormat(
    signs=("<|tool_call>",),
    marker="<|tool_call>",
    head=(f"call:{NAME}",),
    arguments=Notation(after_key=(":",), separator=(",",), quote='<|"|>'),
    tail=("<tool_call|>",),
    between=("<|tool_call>",),
    end_tag="<tool_call|>",
    thought=ThoughtTags("<|channel>thought", "<channel|>"),
)
LLAMA = CallFormat(
    signs=("<|start_header_id|>", '"parameters": '),
    marker="<|python_tag|>",
    head=_spaced(
        *(
            f'{{{kind}"name": "{NAME}", "{key}": '
            for kind in ("", '"type": "function", ')
            for key in ("parameters", "arguments")
        )
    ),
    between=("; ", ";"),
    marker_optional=True,
    one_call_a_message=True,
)
MISTRAL = _json_calls(
    CallFormat(
        signs=("[TOOL_CALLS]",),
        marker="[TOOL_CALLS]",
        before=("[", " ["),
        tail=("}", *_spaced(f', "id": "{ID}"}}')),
        between=JSON.separator,
        after=("]",),
        short_ids=True,
    )
)
MISTRAL_ARGS = CallFormat(
    signs=("[TOOL_CALLS]", "[ARGS]"),
    marker="[TOOL_CALLS]",
    head=(f"{NAME}[ARGS]", f"{NAME}[CALL_ID]{ID}[ARGS]"),
    tail=("",),
    between=("[TOOL_CALLS]",),
    short_ids=True,
)
GRANITE = _json_calls(
    CallFormat(
        signs=("<|tool_call|>",),
        marker="<|tool_call|>",
        loose_markers=("<tool_call>", "<function_call>"),
        before=("[", " [", "\n["),
        between=JSON.separator,
        after=("]",),
    )
)
DEEPSEEK_V31 = CallFormat(
    signs=("<｜tool▁calls▁begin｜>",),
    marker="<｜tool▁calls▁begin｜>",
    needs_token=True,
    head=(f"<｜tool▁call▁begin｜>{NAME}<｜tool▁sep｜>",),
    tail=("<｜tool▁call▁end｜>",),
    between=("", "\n"),
    after=("<｜tool▁calls▁end｜>",),
    end_tag="<｜tool▁calls▁end｜>",
    never_mentioned=True,
)
DEEPSEEK = replace(
    DEEPSEEK_V31,
    signs=(*DEEPSEEK_V31.signs, "```json"),
    head=(f"<｜tool▁call▁begin｜>function<｜tool▁sep｜>{NAME}\n```json\n",),
    tail=("\n```<｜tool▁call▁end｜>",),
    between=("\n", ""),
)
KIMI = CallFormat(
    signs=("<|tool_calls_section_begin|>",),
    marker="<|tool_calls_section_begin|>",
    head=(f"<|tool_call_begin|>functions.{NAME}:{NUMBER}<|tool_call_argument_begin|>",),
    tail=("<|tool_call_end|>",),
    between=("",),
    after=("<|tool_calls_section_end|>",),
    end_tag="<|tool_calls_section_end|>",
    never_mentioned=True,
    history_id=f"functions.{NAME}:{NUMBER}",
)
NEMOTRON = _json_calls(
    CallFormat(
        signs=("<TOOLCALL>",),
        marker="<TOOLCALL>",
        before=("[",),
        between=JSON.separator,
        after=("]</TOOLCALL>", "]</TOOLCALL>\n"),
        end_tag="</TOOLCALL>",
    )
)
LFM2 = CallFormat(
    signs=("List of tools: ",),  # the first templates show no calls
    marker="<|tool_call_start|>",
    needs_token=True,
    before=("[",),
    head=(NAME,),
    arguments=Notation(opening=("(",), after_key=("=",), closing=(")",), python=True),
    tail=("",),
    between=JSON.separator,
    after=("]<|tool_call_end|>",),
    end_tag="<|tool_call_end|>",
)
_JSON_FOLLOWS = (" json<|message|>", " <|constrain|>json<|message|>", "<|constrain|>json<|message|>", "<|message|>")
HARMONY = CallFormat(
    signs=("<|channel|>", "<|message|>"),
    marker="<|end|><|start|>assistant",
    head=tuple(
        recipient + kind
        for recipient in (f" to=functions.{NAME}<|channel|>commentary", f"<|channel|>commentary to=functions.{NAME}")
        for kind in _JSON_FOLLOWS
    ),
    tail=("",),
    marker_optional=True,
    before_text=(*(f"<|channel|>final{kind}" for kind in _JSON_FOLLOWS[::-1]), "<|channel|>commentary<|message|>"),
    thought=ThoughtTags("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant"),
    one_call_a_message=True,
)

# A template gets the first that fits.
CALL_FORMATS = {
    "harmony": HARMONY,
    "gemma4": GEMMA4,
    "deepseek": DEEPSEEK,
    "deepseek-v3.1": DEEPSEEK_V31,
    "kimi": KIMI,
    "lfm2": LFM2,
    "nemotron": NEMOTRON,
    "glm": GLM,
    "qwen-xml": QWEN_XML,
    "granite4": GRANITE4,
    "hermes": HERMES,
    "mistral-args": MISTRAL_ARGS,
    "mistral": MISTRAL,
    "granite": GRANITE,
    "llama": LLAMA,
    "generic": GENERIC,
}
# Later or other models of those families, by a sign of their templates, whose calls no format here reads.
UNREAD_FORMATS = {"｜DSML｜": "DeepSeek's DSML", "<|open|>": "Kimi K3's", "<|role_sep|>": "GigaChat's"}
THOUGHT_TAGS = (ThoughtTags("<think>", "</think>"), ThoughtTags("[THINK]", "[/THINK]"))


def find_call_format(*templates: str, added_tokens: Container[str]) -> CallFormat:
    """That of the first template which has one."""
    forms = [form for form in CALL_FORMATS.values() if form.marker in added_tokens or not form.needs_token]
    found = (form for text in templates for form in forms if all(sign in text for sign in form.signs))
    return next((form for form in found if form is not GENERIC), GENERIC)


def find_unread_format(*templates: str) -> str | None:
    return next((name for sign, name in UNREAD_FORMATS.items() if any(sign in text for text in templates)), None)


def find_thought_tags(form: CallFormat, *templates: str) -> ThoughtTags | None:
    found = (tags for text in templates for tags in THOUGHT_TAGS if tags.opening in text or tags.closing in text)
    return form.thought or next(found, None)
