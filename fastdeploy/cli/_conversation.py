"""The messages of a chat so far, and the model's next one."""

from __future__ import annotations

from ..engine import LLM
from ._output import Output
from ._prompt_files import Entry
from ._requests import RequestMaker, stream
from ._terminal import tell


class Conversation:
    def __init__(
        self, llm: LLM, maker: RequestMaker, start: list[dict[str, str]], output: Output
    ) -> None:
        self._llm, self._maker, self._output = llm, maker, output
        self._start = self._messages = start

    def clear(self) -> None:
        self._messages = self._start

    def reply(self, text: str, name: str) -> None:
        """Streams the answer. A turn is kept if any of its answer was written."""
        messages = [*self._messages, {"role": "user", "content": text}]
        request = self._maker.make(Entry(f"the conversation up to {name}", messages, is_chat=True))
        answer, result = "", None
        try:
            with stream(self._llm, [request]) as news:
                for item in news:
                    answer, result = answer + item.text, item.result
                    self._output.write(item.text)
        finally:
            if answer or (result and not result.outputs.error):
                self._messages = [*messages, {"role": "assistant", "content": answer}]
                self._output.write("\n")
        if result and (why := request.failure(result)):
            raise RuntimeError(why)
        if result and result.outputs.finish_reason == "length":
            tell(f"note: the reply was cut off by {request.unasked_cut(result) or '--max-tokens'}")
