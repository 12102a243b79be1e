"""Whether a model calls a tool and then answers from its result, on 20 model-written tasks.

    lockstep serve HuggingFaceTB/SmolLM2-1.7B-Instruct
    .venv/bin/python -m benchmarks.tool_use http://127.0.0.1:3000

Each task offers the tool that it needs and two others, and decodes greedily. It ends right if the model calls that tool
with the arguments that the question gives, and then answers in plain text with a fact that only the result holds.
Any server with OpenAI's chat API will do. Exits 1 if fewer than 15 end right.
"""

import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

import openai
import typer

PASS_MARK = 15
MOST_TURNS = 3

TOOLS = {
    "get_weather": ("The current weather in a city.", {"city": "string"}),
    "get_order": ("The status of an order.", {"order_id": "string"}),
    "get_stock_price": ("The latest price of a share.", {"ticker": "string"}),
    "find_employee": ("An employee's entry in the staff directory.", {"name": "string"}),
    "convert_currency": ("Converts money.", {"amount": "number", "source": "string", "target": "string"}),
    "read_file": ("The contents of a file.", {"path": "string"}),
    "get_flight": ("The gate and departure time of a flight.", {"flight_number": "string"}),
    "multiply": ("The product of two numbers.", {"a": "number", "b": "number"}),
    "count_stock": ("How many of a product are in the warehouse.", {"product": "string"}),
    "get_room_booking": ("Who has booked a meeting room.", {"room": "integer"}),
}


@dataclass(frozen=True)
class Task:
    question: str
    tool: str
    argument: str  # what the call must mention
    result: Any
    fact: str  # what the answer must mention


TASKS = [
    Task("How warm is it in Lisbon right now?", "get_weather", "lisbon", {"celsius": 23, "sky": "clear"}, "23"),
    Task("What is the weather like in Oslo?", "get_weather", "oslo", "Sleet, 2 degrees", "sleet"),
    Task("Where is my order A-5521?", "get_order", "5521", {"status": "in transit", "location": "Leipzig"}, "leipzig"),
    Task("When will order B-904 arrive?", "get_order", "904", {"status": "shipped", "arrives": "Thursday"}, "thursday"),
    Task("What does a share of ACME cost?", "get_stock_price", "acme", {"price": 187.42, "currency": "USD"}, "187.42"),
    Task("Give me the latest price of ZNTH.", "get_stock_price", "znth", "61.05", "61.05"),
    Task("What is Mara's phone extension?", "find_employee", "mara", {"team": "Legal", "extension": 4417}, "4417"),
    Task("Which team does Tomas work in?", "find_employee", "tomas", {"team": "Logistics", "floor": 3}, "logistics"),
    Task("How much is 250 USD in EUR?", "convert_currency", "250", {"amount": 231.75, "currency": "EUR"}, "231.75"),
    Task("Convert 80 GBP to JPY.", "convert_currency", "80", "15240 JPY", "15240"),
    Task("Which port is set in server.conf?", "read_file", "server.conf", "host = localhost\nport = 8731", "8731"),
    Task("Read todo.txt and tell me what to buy.", "read_file", "todo.txt", "Buy cinnamon.", "cinnamon"),
    Task("Which gate does flight LH402 leave from?", "get_flight", "402", {"gate": "C14", "departs": "13:20"}, "c14"),
    Task("When does flight BA117 depart?", "get_flight", "117", {"gate": "A3", "departs": "9:45"}, "9:45"),
    Task("What is 4817 times 362?", "multiply", "4817", "1743754", "1743754"),
    Task("Multiply 93.5 by 718.", "multiply", "93.5", {"product": 67133}, "67133"),
    Task("How many desk lamps do we have in the warehouse?", "count_stock", "lamp", {"count": 342}, "342"),
    Task("Check how many keyboards are in stock.", "count_stock", "keyboard", "57", "57"),
    Task("Who has booked room 12?", "get_room_booking", "12", {"booked_by": "the design team"}, "design"),
    Task("Until when is room 7 booked?", "get_room_booking", "7", {"booked_by": "Sales", "until": "11:30"}, "11:30"),
]


def offered(task: Task) -> list[Any]:
    """The needed tool and its neighbours, so that it comes first, second or last."""
    names = list(TOOLS)
    first = min(names.index(task.tool) // 3 * 3, len(names) - 3)
    tools = []
    for name in names[first : first + 3]:
        description, types = TOOLS[name]
        properties = {key: {"type": kind} for key, kind in types.items()}
        parameters = {"type": "object", "properties": properties, "required": list(types)}
        tools.append(
            {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}
        )
    return tools


def attempt(client: openai.OpenAI, model: str, task: Task) -> tuple[str, str]:
    """The verdict, and the model's last words."""
    messages: list[Any] = [{"role": "user", "content": task.question}]
    called = False
    for _ in range(MOST_TURNS):
        reply = client.chat.completions.create(
            model=model, messages=messages, tools=offered(task), temperature=0, max_tokens=80
        ).choices[0]
        message = reply.message.to_dict()
        if not reply.message.tool_calls:
            answer = reply.message.content or ""
            if not called:
                return "no fitting call", answer
            if re.search(r"[{}]|<tool", answer):
                return "echoed", answer
            return "right" if task.fact in answer.lower().replace(",", "") else "wrong answer", answer
        messages.append(message)
        for call in reply.message.tool_calls:
            assert call.type == "function"
            fits = call.function.name == task.tool and task.argument in call.function.arguments.lower()
            called |= fits
            result = task.result if fits else "Nothing was found."
            content = result if isinstance(result, str) else json.dumps(result)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": content})
    return "kept calling", json.dumps(message["tool_calls"])


def main(url: Annotated[str, typer.Argument()] = "http://127.0.0.1:3000") -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="-", timeout=3600)
    model = client.models.list().data[0].id
    with ThreadPoolExecutor(len(TASKS)) as pool:
        outcomes = list(pool.map(partial(attempt, client, model), TASKS))
    for task, (verdict, words) in zip(TASKS, outcomes, strict=True):
        print(f"{verdict:16}{task.question}  {words[:120]!r}")
    right = sum(verdict == "right" for verdict, _ in outcomes)
    print(f"{right} of {len(TASKS)} ended right")
    sys.exit(right < PASS_MARK)


if __name__ == "__main__":
    typer.run(main)
