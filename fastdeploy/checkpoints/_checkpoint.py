"""The files of a checkpoint in transformers' format."""

from __future__ import annotations

import json
import os
import re
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors  # noqa: F401

from .. import _input_limits as limits
from .._lazy import LazyProperty
from .._tensor_files import TensorFiles
from .._text_files import read_text
from ._chat_template import ChatTemplate
from ._configs import text_model_of
from ._control_tokens import ControlTokens
from ._tokenizer import TokenizerFiles

CONFIG, TOKENIZER = "config.json", "tokenizer.json"
WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_GENERATION, _ADAPTER = "generation_config.json", "adapter_config.json"
_TEMPLATE, _NAMED_TEMPLATES = "chat_template.jinja", "additional_chat_templates"
# With the tokenizer and the named templates, these say how text becomes ids and where it ends.
_TEXT_FILES = (
    _GENERATION,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    _TEMPLATE,
    f"{_NAMED_TEMPLATES}/tool_use.jinja",
)


class Checkpoint:
    """A folder, or a hub model. Weights are fetched only once they are asked for.

    Args:
        model: A folder in transformers' format, or a model's name on the Hugging Face hub.
        revision: A branch, tag or commit on the hub.
        needs: The file that it must have. One that only supplies a tokenizer needs no config.
    """

    def __init__(
        self, model: str | os.PathLike[str], revision: str | None = None, needs: str = CONFIG
    ) -> None:
        if revision is not None and not isinstance(revision, str):
            raise TypeError(f"revision must be text or None, got {revision!r}")
        if revision == "":
            raise ValueError("revision must name a branch, a tag or a commit, got ''")
        self.name = os.fspath(model)
        self.folder = Path(self.name).expanduser()
        self._snapshot = None
        if not (self.name and self.folder.is_dir()):
            if self.folder.is_file():
                raise NotADirectoryError(f"{self.name} is a file: give the model's folder")
            if not isinstance(model, str) or model.startswith((".", "~", "/")) or not model:
                raise FileNotFoundError(f"there is no model folder {self.name!r}")
            from ._hub import Snapshot  # its library is slow to import

            self._snapshot = Snapshot(self.name, revision, needs)
            self.folder = self._snapshot.folder
            for file in CONFIG, TOKENIZER, *_TEXT_FILES:
                self._snapshot.fetch(file)
        elif revision is not None:
            raise ValueError(
                f"revision {revision!r} is for a model on the hub, but {self.name} is a folder"
            )
        if needs == CONFIG and self._fetch(_ADAPTER):
            raise ValueError(
                f"{self.name} has an {_ADAPTER}, and adapters are not supported. Save the model "
                "with its adapter merged in, by PEFT's merge_and_unload, in a folder of its own"
            )
        self._path(needs)
        self.config = text_model_of(self._optional_json(CONFIG))

    @LazyProperty
    def tokenizer(self) -> Any:
        """A `tokenizers.Tokenizer`, or None if there is no tokenizer.json."""
        files = self._tokenizer_files
        with self._naming_faults():
            return files.build()

    def chat_template(self) -> ChatTemplate:
        """There is always one, since `render` can be given a template that the checkpoint lacks."""
        files = self._tokenizer_files
        paths = {path.stem: path for path in self._named_templates()}
        if self._has(_TEMPLATE):
            paths.setdefault("default", self._path(_TEMPLATE))
        sources = {name: read_text(path, limits.TEMPLATE) for name, path in paths.items()}
        with self._naming_faults():
            known = sources or files.chat_templates()
            return ChatTemplate(known, files.special_tokens(), self._fetch_template)

    def text_files(self) -> set[Path]:
        """Those that a copy of its tokenizer needs, besides tokenizer.json."""
        return {self._path(file) for file in _TEXT_FILES if self._has(file)} | {
            *self._named_templates()
        }

    @LazyProperty
    def control_tokens(self) -> ControlTokens:
        return ControlTokens(self.tokenizer)

    def generation_config(self) -> dict[str, Any]:
        if self._has(_GENERATION):
            return self._json(_GENERATION)
        # Older releases of transformers kept these in the model's config, with their defaults too.
        defaults = {"do_sample": False, "top_k": 50, "max_length": 20}
        return {name: value for name, value in self.config.items() if defaults.get(name) != value}

    def eos_token_ids(self) -> tuple[int, ...]:
        """The generation config's, or else the model's, or else the tokenizer's."""
        has_own = self._optional_json(_GENERATION).get("eos_token_id") is not None
        first, second, *last = self._end_ids()
        return (first if has_own else second) or next(iter(last), ())

    def all_end_ids(self) -> set[int]:
        return {token for ids in self._end_ids() for token in ids}

    def older_quantization_config(self) -> dict[str, Any] | None:
        """AutoGPTQ and AutoAWQ once kept it in a file of its own."""
        for file, method in ("quantize_config.json", "gptq"), ("quant_config.json", "awq"):
            if self._fetch(file):
                return {"quant_method": method} | self._json(file)
        return None

    def tensors(self) -> TensorFiles:
        chosen = self.config.get("transformers_weights")
        if chosen is None:
            has_whole = self._fetch(WEIGHTS) and (self.folder / WEIGHTS).exists()
            chosen = _INDEX if not has_whole and self._fetch(_INDEX) else WEIGHTS
        elif not (
            _is_name(chosen) and chosen.endswith((".safetensors", ".safetensors.index.json"))
        ):
            raise ValueError(
                f"transformers_weights in {self.folder / CONFIG} must name a safetensors file or "
                f"index beside it, got {reprlib.repr(chosen)}"
            )
        files = [chosen]
        if chosen.endswith(".json"):
            self._fetch(chosen)
            places = self._json(chosen).get("weight_map")
            if not (places and isinstance(places, dict) and all(map(_is_name, places.values()))):
                raise ValueError(
                    f"the weight_map of {self.folder / chosen} must name files beside it, "
                    f"got {reprlib.repr(places)}"
                )
            files = sorted(set(places.values()))
        for file in files:
            self._fetch(file)
        return TensorFiles([self._path(file) for file in files])

    def _end_ids(self) -> Iterator[tuple[int, ...]]:
        # Some configs say "none" by -1, or keep a default that their vocabulary is too small for.
        # Such an id is never drawn.
        size = self.config.get("vocab_size")
        for file, config in (_GENERATION, self._optional_json(_GENERATION)), (CONFIG, self.config):
            given = config.get("eos_token_id")
            ids = () if given is None else tuple(given) if isinstance(given, list) else (given,)
            if not all(type(token) is int for token in ids):
                raise ValueError(
                    f"eos_token_id in {self.folder / file} must be an id or a list of ids, "
                    f"got {reprlib.repr(given)}"
                )
            yield tuple(i for i in ids if i >= 0 and (not isinstance(size, int) or i < size))
        if self.tokenizer and (name := self._tokenizer_files.special_tokens().get("eos_token")):
            yield (self.tokenizer.token_to_id(name),)

    @LazyProperty
    def _tokenizer_files(self) -> TokenizerFiles:
        settings = self._optional_json("tokenizer_config.json")
        # added_tokens_decoder took the place of two older files, which may be stale beside it.
        is_old = "added_tokens_decoder" not in settings
        return TokenizerFiles(
            model_config=self.config,
            pipeline=self._json(TOKENIZER) if self._has(TOKENIZER) else None,
            settings=settings,
            special_tokens_map=self._optional_json("special_tokens_map.json") if is_old else {},
            added_tokens=self._optional_json("added_tokens.json") if is_old else {},
        )

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"cannot read the tokenizer of {self.name}: {error}") from None

    def _named_templates(self) -> Iterator[Path]:
        return self.folder.glob(f"{_NAMED_TEMPLATES}/*.jinja")

    def _fetch_template(self, name: str) -> str | None:
        file = f"{_NAMED_TEMPLATES}/{name}.jinja"
        is_name = re.fullmatch(r"[\w.-]{1,100}", name)
        return (
            read_text(self._path(file), limits.TEMPLATE) if is_name and self._fetch(file) else None
        )

    def _fetch(self, file: str) -> bool:
        if self._snapshot:
            self._snapshot.fetch(file)
        return self._has(file)

    def _has(self, file: str) -> bool:
        """A broken link counts, so that it is reported and not passed over."""
        return os.path.lexists(self.folder / file)

    def _path(self, file: str) -> Path:
        path = self.folder / file
        if not path.is_file():
            why = " (it is a broken link)" if path.is_symlink() else ""
            if file == WEIGHTS and not why:
                why = ": weights are read from safetensors files only"
            raise FileNotFoundError(f"{self.name} has no {file}{why}")
        return path

    def _optional_json(self, file: str) -> dict[str, Any]:
        return self._json(file) if self._has(file) else {}

    def _json(self, file: str) -> dict[str, Any]:
        path = self._path(file)
        try:
            content = json.loads(path.read_bytes(), object_hook=_untag_float)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
        return content


def _is_name(file: object) -> bool:
    return isinstance(file, str) and file not in ("", "..") and Path(file).name == file


def _untag_float(entry: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    is_tagged = entry.keys() == {"__float__"} and isinstance(entry["__float__"], str)
    return float(entry["__float__"]) if is_tagged else entry
