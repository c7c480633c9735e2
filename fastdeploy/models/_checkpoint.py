"""The files of a checkpoint in transformers' format."""

from __future__ import annotations

import json
import math
import os
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (it teaches NumPy bfloat16, which safetensors asks for by name)
import numpy as np
from numpy.typing import NDArray

try:
    import huggingface_hub
    import safetensors
    import tokenizers
    from tqdm import tqdm
except ModuleNotFoundError as error:
    raise ImportError(
        f"checkpoints need {error.name}. In the source folder of fastdeploy-ops run: "
        "pip install '.[models]'"
    ) from error

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SMALL_FILES = ["config.json", "generation_config.json", "tokenizer.json"]


class Checkpoint:
    """A folder, or a hub model. Weights are fetched only once they are asked for."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        self.folder = Path(self.name).expanduser()
        self._is_on_hub = not (self.name and self.folder.is_dir())
        if self._is_on_hub:
            if self.folder.is_file():
                raise NotADirectoryError(f"{self.name} is a file: give the model's folder")
            if not isinstance(name, str) or name.startswith((".", "~", "/")) or not name:
                raise FileNotFoundError(f"there is no model folder {self.name!r}")
            self._fetch([*_SMALL_FILES, _INDEX])
        self.config = self._json("config.json")

    def tokenizer(self) -> Any:
        """None if there is no tokenizer.json."""
        path = self.folder / "tokenizer.json"
        if not os.path.lexists(path):
            return None
        try:
            tokenizer = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise ValueError(f"cannot read {path}: {error}") from None
        # Fine-tuning scripts often save these switched on, and they would cut or pad prompts.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def eos_token_ids(self) -> tuple[int, ...]:
        has_own = os.path.lexists(self.folder / "generation_config.json")
        ids = (self._json("generation_config.json") if has_own else {}).get("eos_token_id")
        ids = self.config.get("eos_token_id") if ids is None else ids
        return () if ids is None else tuple(ids) if isinstance(ids, list) else (ids,)

    def tensors(self) -> Tensors:
        files = [_WEIGHTS]
        if (self.folder / _INDEX).exists() and not (self.folder / _WEIGHTS).exists():
            files = sorted(set(self._json(_INDEX).get("weight_map", {}).values()))
            if not files or any(Path(file).name != file for file in files):
                raise ValueError(
                    f"the weight_map of {self.folder / _INDEX} must name files beside it"
                )
        if self._is_on_hub:
            self._fetch(files)
        return Tensors([self._path(file) for file in files])

    def _fetch(self, files: list[str]) -> None:
        try:
            self.folder = Path(huggingface_hub.snapshot_download(self.name, allow_patterns=files))
        except Exception as error:  # the hub's errors, and those of whichever client it uses
            raise OSError(
                f"{self.name!r} is not a folder, and the hub did not supply it: {error}"
            ) from error

    def _path(self, file: str) -> Path:
        path = self.folder / file
        if not path.is_file():
            why = " (it is a broken link)" if path.is_symlink() else ""
            if file == _WEIGHTS and not why:
                why = ": weights are read from safetensors files only"
            raise FileNotFoundError(f"{self.name} has no {file}{why}")
        return path

    def _json(self, file: str) -> dict[str, Any]:
        path = self._path(file)
        try:
            content = json.loads(path.read_bytes(), object_hook=_untag_float)
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object, got {type(content).__name__}")
        return content


def _untag_float(entry: dict[str, Any]) -> Any:
    """transformers writes infinity as {"__float__": "Infinity"}."""
    return float(entry["__float__"]) if entry.keys() == {"__float__"} else entry


class Tensors:
    """The tensors of some safetensors files. Shapes are read at once, data on demand."""

    def __init__(self, paths: list[Path]) -> None:
        self.shapes: dict[str, list[int]] = {}
        self.dtypes: dict[str, str] = {}
        self._paths: dict[str, Path] = {}
        for path in paths:
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118  (it cannot be iterated)
                    if name in self._paths:
                        raise ValueError(f"{name} is in both {self._paths[name]} and {path}")
                    entry = file.get_slice(name)
                    self.shapes[name], self.dtypes[name] = entry.get_shape(), entry.get_dtype()
                    self._paths[name] = path

    def read(self, name: str) -> NDArray[np.float32]:
        if self.dtypes[name] not in ("F16", "BF16", "F32", "F64"):
            raise ValueError(f"{name} must be a float of 16 bits or more, got {self.dtypes[name]}")
        # Closing the file unmaps it, so a model is never resident twice.
        with _open(self._paths[name]) as file:
            return file.get_tensor(name).astype(np.float32, copy=False)

    def progress_bar(self) -> Any:
        """Counts numbers read. It appears only on a terminal, once loading proves slow."""
        total = sum(map(math.prod, self.shapes.values()))
        style = {"unit": " weights", "unit_scale": True, "leave": False}
        return tqdm(desc="Loading", total=total, delay=2, disable=None, **style)


def _open(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "numpy")
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut off or damaged: {error}") from None
