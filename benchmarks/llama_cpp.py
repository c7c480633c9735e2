"""llama.cpp as a peer, from the folder that scripts/build_llama made."""

from __future__ import annotations

import ctypes
import functools
import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

_FILE_TYPES = {"Q4_0": 2, "Q8_0": 7, "Q4_K_M": 15}


@functools.cache
def shim(prefix: Path, source: str) -> ctypes.CDLL:
    """A file beside this one, compiled against the library."""
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "shim.so")
        flags = ["-O3", "-march=native", "-shared", "-fPIC", f"-I{prefix}/include"]
        linking = [f"-L{prefix}/bin", f"-Wl,-rpath,{prefix}/bin", "-lllama"]
        path = Path(__file__).with_name(source)
        subprocess.run(["c++", *flags, path, "-o", library, *linking], check=True)
        return ctypes.CDLL(str(library))


def write_gguf(checkpoint: Path, path: Path, dtype: str, with_tokenizer: bool = False) -> None:
    """A checkpoint in "float16" or "bfloat16". Only llama-server needs the tokenizer."""
    import gguf

    from fastdeploy._tensor_files import TensorFiles

    config = json.loads((checkpoint / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    kind = config["model_type"]  # it has the same names for the three that we time
    writer = gguf.GGUFWriter(path, kind)
    writer.add_tokenizer_model("gpt2" if with_tokenizer else "none")
    if with_tokenizer:
        _add_smollm_tokenizer(writer, checkpoint)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(size := config.get("head_dim") or config["hidden_size"] // heads)
    writer.add_value_length(size)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[kind.upper()], config["num_hidden_layers"])
    files = TensorFiles(checkpoint.glob("*.safetensors"))
    for name in files.shapes:
        tensor, theirs = files.read(name), names.get_name(name, try_suffixes=[".weight"])
        count = {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2])
        if count and kind == "llama":
            # It turns neighbouring channels together, where transformers pairs the two halves.
            tensor = (
                tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
            )
        if tensor.ndim == 1:
            writer.add_tensor(theirs, tensor.astype(np.float32))
        else:
            form = gguf.GGMLQuantizationType["F16" if dtype == "float16" else "BF16"]
            writer.add_tensor(theirs, tensor.astype(dtype).view(np.uint8), raw_dtype=form)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _add_smollm_tokenizer(writer: Any, checkpoint: Path) -> None:
    import gguf

    pipeline = json.loads((checkpoint / "tokenizer.json").read_bytes())
    ids, added = pipeline["model"]["vocab"], {token["id"] for token in pipeline["added_tokens"]}
    kinds = gguf.TokenType.NORMAL, gguf.TokenType.CONTROL
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(ids, key=ids.get))
    writer.add_token_types([kinds[number in added] for number in range(len(ids))])
    gguf.SpecialVocab(checkpoint, load_merges=True).add_to_gguf(writer)


def gguf_of(prefix: Path, checkpoint: Path, form: str, stem: Path) -> Path:
    """The checkpoint in a dtype, or in a format of its own quantizer's. It is written once."""
    if (path := stem.with_name(f"{stem.name}-{form}.gguf")).exists():
        return path
    draft = path.with_suffix(".part")
    if form in _FILE_TYPES:
        source = gguf_of(prefix, checkpoint, "bfloat16", stem)
        quantize = shim(prefix.resolve(), "llama_model.cc").quantize
        if quantize(bytes(source), bytes(draft), _FILE_TYPES[form]):
            raise RuntimeError(f"llama.cpp cannot quantize {source}")
    else:
        write_gguf(checkpoint, draft, form)
    return draft.rename(path)


class Model:
    def __init__(self, prefix: Path, path: Path) -> None:
        self._library = library = shim(prefix.resolve(), "llama_model.cc")
        library.load_model.restype = library.open_context.restype = ctypes.c_void_p
        self._model = ctypes.c_void_p(library.load_model(bytes(path)))
        if not self._model:
            raise RuntimeError(f"llama.cpp cannot load {path}")

    def steps(self, prompts: list[list[int]], *, threads: int, flash: bool) -> Iterator[list[int]]:
        """Nothing, once it is set up. Then each step's greedy tokens, for up to 256 steps."""
        ids, past = np.array(prompts, np.int32), 0
        sizes = len(ids), ids.shape[1] + 256, threads, flash
        context = ctypes.c_void_p(self._library.open_context(self._model, *sizes))
        try:
            yield []
            while True:
                new = np.empty((len(ids), 1), np.int32)
                if self._library.feed(context, ids.ctypes, *ids.shape, past, new.ctypes):
                    raise RuntimeError("llama_decode failed")
                ids, past = new, past + ids.shape[1]
                yield new.ravel().tolist()
        finally:
            self._library.llama_free(context)

    def logits(self, ids: list[int], vocab_size: int) -> NDArray[np.float32]:
        """After each token."""
        context = ctypes.c_void_p(self._library.open_context(self._model, 1, len(ids), 1, False))
        given, logits = np.array(ids, np.int32), np.empty((len(ids), vocab_size), np.float32)
        try:
            if self._library.score(context, given.ctypes, len(ids), logits.ctypes):
                raise RuntimeError("llama_decode failed")
        finally:
            self._library.llama_free(context)
        return logits
