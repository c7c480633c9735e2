"""Standard streams for commands that run in the test's own process."""

import io
import sys

LINES = ["  plain ", "世界 🙂", "مرحبا", "a\u2028b\x0cc\x85d"]
TEMPLATE = (
    "{{ mood }}{{ tools[0].name if tools }}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}a:"
)


class Screen(io.TextIOWrapper):
    def __init__(self, typed=""):
        super().__init__(io.BytesIO(typed.encode()), "utf-8", newline="")

    def isatty(self):
        return True

    def shown(self):
        self.flush()
        return self.buffer.getvalue().decode()


def pipe_in(monkeypatch, text):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
