"""llama.cpp as a peer, from the folder that scripts/build_llama made."""

from __future__ import annotations

import ctypes
import functools
import json
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np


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


def write_gguf(checkpoint: Path, path: Path, dtype: str) -> None:
    """A Llama checkpoint in "float16" or "bfloat16", with no tokenizer."""
    import gguf

    from fastdeploy._tensor_files import TensorFiles

    config = json.loads((checkpoint / "config.json").read_text())
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    files = TensorFiles(checkpoint.glob("*.safetensors"))
    for name in files.shapes:
        tensor, theirs = files.read(name), names.get_name(name, try_suffixes=[".weight"])
        if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
            # It turns neighbouring channels together, where transformers pairs the two halves.
            tensor = (
                tensor.reshape(count, 2, -1, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
            )
        if tensor.ndim == 1:
            writer.add_tensor(theirs, tensor.astype(np.float32))
        else:
            kind = gguf.GGMLQuantizationType["F16" if dtype == "float16" else "BF16"]
            writer.add_tensor(theirs, tensor.astype(dtype).view(np.uint8), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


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
