"""Puts a tokenizer together from the files that speak of it, as transformers 5 does."""

from __future__ import annotations

import json
import reprlib
from dataclasses import dataclass
from typing import Any

from tokenizers import AddedToken, Tokenizer

from .._lazy import LazyProperty
from ._tokenizer_classes import Json, TokenizerClass, class_of

# Tokens that the vocabulary lacks get their ids in this order.
_ROLES = ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
_STANDARD_NAMES = tuple(f"{role}_token" for role in _ROLES)
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class TokenizerFiles:
    """`add_bos_token` and `add_eos_token` are not read: tokenizer.json says what is added."""

    model_config: Json  # config.json
    pipeline: Json | None  # tokenizer.json
    settings: Json  # tokenizer_config.json
    special_tokens_map: Json
    added_tokens: Json

    def build(self) -> Any:
        if self.pipeline is None:
            return None
        pipeline = self._class.apply(self.pipeline, self.settings)
        # Fine-tuning scripts often save these switched on, and they would cut or pad prompts.
        pipeline |= {"truncation": None, "padding": None}
        if self._class.steps:
            pipeline["added_tokens"] = []
        try:
            tokenizer = Tokenizer.from_str(json.dumps(pipeline))
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"tokenizer.json: {error}") from None
        tokenizer.add_tokens(self._tokens_to_add(tokenizer))
        tokenizer.encode_special_tokens = bool(self.settings.get("split_special_tokens"))
        return tokenizer

    def special_tokens(self) -> dict[str, str]:
        """Those that have a name, such as `bos_token`."""
        return {name: token.content for name, token in self._named_tokens().items()}

    def chat_templates(self) -> dict[str, str]:
        given = self.settings.get("chat_template") or {}
        named = {"default": given} if isinstance(given, str) else given
        if isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
            named = {str(entry.get("name")): entry.get("template") for entry in given}
        if not isinstance(named, dict) or not all(isinstance(t, str) for t in named.values()):
            raise _fault("chat_template", "text, or a list of names and templates", given)
        return named

    @LazyProperty
    def _class(self) -> TokenizerClass:
        return class_of(self.model_config, self.settings, self.pipeline)

    def _tokens_to_add(self, tokenizer: Any) -> list[Any]:
        present = {t.content: repr(t) for t in tokenizer.get_added_tokens_decoder().values()}
        named = self._named_tokens().values()
        special = [*named, *self._unnamed_tokens()]
        numbered = self._numbered_tokens({token.content for token in special})
        new = {t.content: t for t in numbered if present.get(t.content) != repr(t)}
        for token in special:
            if token.content not in present:
                new.setdefault(token.content, token)
        for token in named:
            if token.content in new:
                new[token.content].special = True
        if self._class.drops_flags:
            new |= {token.content: AddedToken(token.content, special=True) for token in special}
        return list(new.values())

    def _numbered_tokens(self, special: set[str]) -> list[Any]:
        """Added tokens in the order of their ids. Where files disagree, the newer form wins."""
        tokens = {}
        for content, index in self.added_tokens.items():
            if type(index) is not int:
                raise _fault(f"the id of {content!r} in added_tokens.json", "an int", index)
            tokens[index] = AddedToken(content, special=content in special)

        saved = (self.pipeline or {}).get("added_tokens") or []
        if not isinstance(saved, list) or not all(
            isinstance(entry, dict) and type(entry.get("id")) is int for entry in saved
        ):
            raise _fault("added_tokens in tokenizer.json", "a list of tokens with ids", saved)
        tokens |= {entry["id"]: _token(entry, "a token in tokenizer.json") for entry in saved}

        by_id = self.settings.get("added_tokens_decoder") or {}
        if not isinstance(by_id, dict) or not all(index.isdecimal() for index in by_id):
            raise _fault("added_tokens_decoder", "an object with ids as its keys", by_id)
        tokens |= {
            int(i): _token(entry, f"added_tokens_decoder[{i}]") for i, entry in by_id.items()
        }
        return [tokens[index] for index in sorted(tokens)]

    def _named_tokens(self) -> dict[str, Any]:
        given = {**dict.fromkeys(_STANDARD_NAMES), **self._class.special_tokens}
        for source in self.settings, self.special_tokens_map:
            for name, value in source.items():
                # Other names that end so are switches, such as add_bos_token.
                is_token = name.endswith("_token") and isinstance(value, str | dict)
                if is_token or name in _STANDARD_NAMES:
                    given[name] = value
            if isinstance(extra := source.get("extra_special_tokens"), dict):
                given |= extra
        return {name: _token(value, name, special=True) for name, value in given.items() if value}

    def _unnamed_tokens(self) -> list[Any]:
        tokens = []
        for source in self.settings, self.special_tokens_map:
            name = "extra_special_tokens"
            if not source.get(name):
                name = "additional_special_tokens"
            listed = source.get(name) or []
            if not isinstance(listed, list | dict):
                raise _fault(name, "a list of tokens", listed)
            if isinstance(listed, list):
                tokens += [_token(value, f"a token in {name}", special=True) for value in listed]
        return tokens


def _token(value: object, name: str, special: bool = False) -> Any:
    entry = value if isinstance(value, dict) else {"content": value}
    flags = {flag: entry[flag] for flag in _FLAGS if flag in entry}
    if special:
        flags["special"] = True
    content = entry.get("content")
    if not isinstance(content, str) or not all(isinstance(flag, bool) for flag in flags.values()):
        raise _fault(
            name, 'text, or an object with text as "content" and true or false flags', value
        )
    return AddedToken(content, **flags)


def _fault(name: str, wanted: str, value: object) -> ValueError:
    return ValueError(f"{name} must be {wanted}, got {reprlib.repr(value)}")
