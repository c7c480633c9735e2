"""`python -m fastdeploy`, with controls for what a tiny model would never do by itself.

Each line of standard input is a call of a method of `Controls`, and its result goes to standard
output.
"""

import dataclasses
import json
import math
import sys
import threading

from fastdeploy.checkpoints import ChatTemplate
from fastdeploy.cli import main
from fastdeploy.engine import Engine
from fastdeploy.engine._grammar import Grammars
from fastdeploy.engine.prompts import PromptReader
from fastdeploy.server import _endpoint

_SLOW = {
    "template": (ChatTemplate, "render"),
    "tokenization": (PromptReader, "_tokenize"),
    "schema": (Grammars, "_compile"),
}


class Controls:
    def __init__(self):
        self._changed = threading.Condition()
        self._permits, self._is_held = math.inf, False
        self._script = self._fault = self._slow = None
        self._is_spinning = False
        self._before(Engine, "step", self._wait_for_a_permit)
        for name, (kind, method) in _SLOW.items():
            self._before(kind, method, lambda name=name: self._spin(name))
        add = Engine.add_request
        Engine.add_request = lambda engine, ids, params: add(engine, ids, self._scripted(params))

    def allow(self, num_steps):
        """None is any number."""
        with self._changed:
            self._permits, self._is_held = math.inf if num_steps is None else num_steps, False
            self._changed.notify_all()

    def is_held(self):
        return self._is_held

    def write(self, text, banned_ids=()):
        """Makes the model write this. It fails when it comes to a banned id."""
        self._script = text and {"choices": [text], "suppress_tokens": banned_ids}

    def wait_for_bodies(self, seconds):
        _endpoint.PATIENCE_SECONDS = seconds

    def fail(self, fault):
        self._fault = fault

    def slow_down(self, name):
        """The next call of that kind computes until this is called again."""
        self._slow = name

    def is_slow(self):
        return self._is_spinning

    @staticmethod
    def _before(kind, name, hook):
        method = getattr(kind, name)
        setattr(kind, name, lambda *args, **kwargs: hook() or method(*args, **kwargs))

    def _wait_for_a_permit(self):
        with self._changed:
            while not self._permits:
                self._is_held = True
                self._changed.wait()
            self._permits -= 1
        if self._fault:
            raise RuntimeError(self._fault)

    def _spin(self, name):
        if self._slow == name and not self._is_spinning:
            self._is_spinning = True
            while self._slow == name:
                pass
            self._is_spinning = False

    def _scripted(self, params):
        if not self._script:
            return params
        return dataclasses.replace(params, json_schema=None, **self._script)


def _obey(controls):
    with open(0, closefd=False) as commands:  # Python could not close sys.stdin in mid-read
        for line in commands:
            name, *arguments = json.loads(line)
            print(json.dumps(getattr(controls, name)(*arguments)), flush=True)


if __name__ == "__main__":
    threading.Thread(target=_obey, args=[Controls()], daemon=True).start()
    sys.exit(main())
