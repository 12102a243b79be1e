import os
import pty
import select
import subprocess
import sys
from pathlib import Path

from lockstep.launcher.clients.chat import chat
from lockstep.launcher.clients.terminal import printable

REPLY = "w0\x1b[2Jw1\x1b[2J"


def test_the_reply_is_the_servers(run, tiny):
    body = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 6, "temperature": 0}
    expected = tiny.post("/v1/chat/completions", body).json()["choices"][0]["message"]["content"]
    result = run(chat, tiny.url, "--max-tokens", 6, "--temperature", 0, input="Hi\n")
    assert (result.exit_code, result.stdout) == (0, printable(expected) + "\n")
    assert "token limit" in result.stderr


def test_history_commands_and_continued_lines(run, other):
    server = other()
    result = run(chat, server.url, "--system", "S", input="a\\\nb\n\nc\r\n/clear\nd\n/exit\ne\n")
    assert [[message["content"] for message in body["messages"]] for body in server.bodies] == [
        ["S", "a\nb"],
        ["S", "a\nb", REPLY, "c"],
        ["S", "d"],
    ]
    assert result.stdout == "w0[2Jw1[2J\n" * 3  # the server cannot clear the screen


def test_from_a_pipe_a_failure_ends_it(run, other, nobody):
    for url, message in [(nobody, "cannot reach"), (other("cut").url, "broke off"), (other("busy").url, "too busy")]:
        result = run(chat, url, input="a\nb\nc\n")
        assert result.exit_code == 1
        assert message in result.stderr


def test_on_a_terminal_a_failed_turn_is_forgotten_and_the_chat_goes_on(other):
    server = other("busy")
    ours, theirs = pty.openpty()
    command = [Path(sys.executable).with_name("lockstep"), "chat", server.url]
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, start_new_session=True)
    screen = b""
    try:
        for turn, line in enumerate(["a", "b", "refused", "c", "/exit"], 1):
            while screen.count(b">>> ") < turn:
                assert select.select([ours], [], [], 240)[0], screen
                screen += os.read(ours, 4096)
            os.write(ours, line.encode() + b"\n")
        assert process.wait(240) == 0
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)
    assert b"too busy" in screen
    assert [message["content"] for message in server.bodies[-1]["messages"]] == ["a", REPLY, "b", REPLY, "c"]
