"""What transformers' tokenizer classes impose on a tokenizer.json.

A named class keeps the file's vocabulary and merges, and brings its own steps around them. So the
same file gives other ids under another `tokenizer_class`. Steps are written as in that file.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

from ._families import FAMILIES

Json: TypeAlias = Mapping[str, Any]

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece writes one
_END = "<|endoftext|>"
_NFC = {"type": "NFC"}
_FROM_PIECES: list[Json] = [
    {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Combining marks count as letters.
_QWEN3_5_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class TokenizerClass:
    """Without `steps`, tokenizer.json is taken as it is."""

    steps: Callable[[Json], Json] | None = None  # from the settings in tokenizer_config.json
    is_byte_level: bool = False
    special_tokens: Mapping[str, str] = field(default_factory=dict)  # unless the folder has others
    drops_flags: bool = False  # of special tokens, such as lstrip

    def apply(self, pipeline: Json, settings: Json) -> dict[str, Any]:
        if self.steps is None:
            return dict(pipeline)
        vocabulary = {key: pipeline["model"][key] for key in ("vocab", "merges")}
        has_bytes = not self.is_byte_level
        model = {"type": "BPE", "byte_fallback": has_bytes, "fuse_unk": has_bytes, **vocabulary}
        return {**pipeline, "model": model, "normalizer": None, **self.steps(settings)}


def class_of(model_config: Json, settings: Json, pipeline: Json | None) -> TokenizerClass:
    name = settings.get("tokenizer_class") or model_config.get("tokenizer_class")
    family = FAMILIES.get(str(model_config.get("model_type")))
    if family and (not name or (family.imposes_tokenizer and "auto_map" not in settings)):
        name = family.tokenizer_class
    found = _CLASSES.get(str(name).removesuffix("Fast"), TokenizerClass())
    if pipeline is None:
        return found
    # A class's steps would make nonsense of a vocabulary of another kind.
    model = pipeline.get("model")
    is_bpe = isinstance(model, dict) and {"vocab", "merges"} <= model.keys()
    is_byte_level = "ByteLevel" in repr([pipeline.get("pre_tokenizer"), pipeline.get("decoder")])
    return found if is_bpe and is_byte_level == found.is_byte_level else TokenizerClass()


def _byte_level(add_prefix_space: object, use_regex: bool = True) -> Json:
    flags = {"add_prefix_space": bool(add_prefix_space), "use_regex": use_regex}
    return {"type": "ByteLevel", "trim_offsets": True, **flags}


def _gpt2(settings: Json) -> Json:
    step = _byte_level(settings.get("add_prefix_space"))
    return {"pre_tokenizer": step, "decoder": step}


def _gpt_neox(settings: Json) -> Json:
    return {**_gpt2(settings), "normalizer": _NFC, "post_processor": None}


def _qwen(words: str, settings: Json) -> Json:
    split = {"type": "Split", "pattern": {"Regex": words}, "behavior": "Isolated"}
    step = _byte_level(settings.get("add_prefix_space"), use_regex=False)
    both = {"type": "Sequence", "pretokenizers": [{**split, "invert": False}, step]}
    return {"normalizer": _NFC, "pre_tokenizer": both, "decoder": step}


def _llama(settings: Json) -> Json:
    """A space goes before the text, and with `legacy` after each special token too."""
    adds_space = settings.get("add_prefix_space") in (None, True)
    scheme = "never" if not adds_space else "always" if settings.get("legacy") else "first"
    decoders = list(_FROM_PIECES)
    if adds_space:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    spaces = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False}
    return {"pre_tokenizer": spaces, "decoder": {"type": "Sequence", "decoders": decoders}}


def _code_llama(settings: Json) -> Json:
    return _llama({**settings, "legacy": False})


def _gemma(settings: Json) -> Json:
    return {
        "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
        "pre_tokenizer": None,
        "decoder": {"type": "Sequence", "decoders": _FROM_PIECES},
    }


_GEMMA_TOKENS = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}
_GPT2_TOKENS = {"bos_token": _END, "eos_token": _END, "unk_token": _END}
_LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_QWEN_TOKENS = {"eos_token": _END, "unk_token": _END, "pad_token": _END}
_CLASSES = {
    "GPT2Tokenizer": TokenizerClass(_gpt2, True, _GPT2_TOKENS),
    "GPTNeoXTokenizer": TokenizerClass(
        _gpt_neox, True, _GPT2_TOKENS | {"pad_token": "<|padding|>"}
    ),
    "Qwen2Tokenizer": TokenizerClass(
        partial(_qwen, _QWEN_WORDS), True, _QWEN_TOKENS, drops_flags=True
    ),
    "Qwen3_5Tokenizer": TokenizerClass(partial(_qwen, _QWEN3_5_WORDS), True, _QWEN_TOKENS),
    "LlamaTokenizer": TokenizerClass(_llama, False, _LLAMA_TOKENS),
    "GemmaTokenizer": TokenizerClass(_gemma, False, _GEMMA_TOKENS),
    "CodeLlamaTokenizer": TokenizerClass(_code_llama, False, _LLAMA_TOKENS),
}
