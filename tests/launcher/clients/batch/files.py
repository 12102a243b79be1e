import json


def request(name, prompt="Hello", **fields):
    body = {"prompt": prompt, "max_tokens": 4, **fields}
    return {"custom_id": str(name), "method": "POST", "url": "/v1/completions", "body": body}


def write(path, entries):
    path.write_text("".join(json.dumps(entry, ensure_ascii=False) + "\n" for entry in entries))
    return path


def read(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def answers(path):
    return [(result["custom_id"], result["lockstep"]["digest"]) for result in read(path)]
