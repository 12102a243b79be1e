"""Twenty tool tasks, written by a language model. They share their tools, so that the long prefix is computed once."""


def _tool(name, description, required, **properties):
    parameters = {"type": "object", "properties": properties, "required": required}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


_STRING, _INTEGER, _NUMBER, _BOOLEAN = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))
_STRINGS = {"type": "array", "items": _STRING}

TOOLS = [
    _tool("get_tides", "Get the tide times of a port.", ["port"], port=_STRING, days=_INTEGER),
    _tool("write_file", "Write text to a file.", ["path", "text"], path=_STRING, text=_STRING, append=_BOOLEAN),
    _tool("split_bill", "Split a bill among people.", ["total", "people"], total=_NUMBER, people=_STRINGS),
    _tool("http_post", "Send a JSON body to a path.", ["path", "body"], path=_STRING, body={"type": "object"}),
    _tool("battery_level", "Read the battery level.", []),
]

TASKS = {
    "one string": "When is high tide in Falmouth?",
    "an integer": "Get the tides of Brest for 3 days.",
    "two calls": "Get the tides of Cork, and also those of Bergen.",
    "two tools": "Read the battery level, and get the tides of Hull.",
    "no arguments": "How full is the battery?",
    "accents": "Quelles sont les marées à Saint-Brévin-l'Océan ?",
    "chinese": "查一下青岛港的潮汐。",
    "emoji": "Write 'shipped 🚀' to status.txt.",
    "a boolean": "Append the word done to log.txt.",
    "quotes": 'Write this to quote.txt: She said "not yet" twice.',
    "backslashes": r"Write ok to the file C:\temp\new.txt.",
    "lines": "Write a two-line Python function that doubles x to double.py.",
    "markup": "Write <b>1 < 2</b> to note.html.",
    "closing braces": "Write the text }}] to end.txt.",
    "digits in a string": "Write the text 007 to agent.txt.",
    "json in a string": 'Write the text {"a": [1]} to a.json.',
    "an object": "Post to /lamps a body with id 4, on false, and color null.",
    "no call": "Say good morning. Use no tool.",
    "a list": "Split 84.5 among Ines, Tom and Yuki.",
    "after a thought": "Get the tides of Oban.",
}
THINKING = ("a list", "after a thought")  # a thought takes many tokens, so the other tasks ask for none
SYSTEM = "You are a helpful assistant. Think very briefly."


def messages(question):
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
