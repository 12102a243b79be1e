"""The calls in a model's raw text, read by other means than the server's parsers."""

import json
import re


def calls_in(text):
    """The name and arguments of each JSON call after a tag such as `<tool_call>`, alone or in a list."""
    calls = []
    for tag in re.finditer(r"<\|?(tool|function)_call\|?>\s*", text):
        value, _ = json.JSONDecoder().raw_decode(text, tag.end())
        for call in value if isinstance(value, list) else [value]:
            arguments = call["arguments"]  # granite-4.0 often writes them as a string of JSON
            calls.append((call["name"], json.loads(arguments) if isinstance(arguments, str) else arguments))
    return calls
