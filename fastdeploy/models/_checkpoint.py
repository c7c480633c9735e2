"""The files of a checkpoint in transformers' format."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

from ..layers.tensor_files import TensorFiles

try:
    import huggingface_hub
    import safetensors  # noqa: F401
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

    def tensors(self) -> TensorFiles:
        files = [_WEIGHTS]
        if (self.folder / _INDEX).exists() and not (self.folder / _WEIGHTS).exists():
            files = sorted(set(self._json(_INDEX).get("weight_map", {}).values()))
            if not files or any(Path(file).name != file for file in files):
                raise ValueError(
                    f"the weight_map of {self.folder / _INDEX} must name files beside it"
                )
        if self._is_on_hub:
            self._fetch(files)
        return TensorFiles([self._path(file) for file in files])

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


def progress_bar(total: int) -> Any:
    """Counts numbers read. It appears only on a terminal, once loading proves slow."""
    style = {"unit": " weights", "unit_scale": True, "leave": False}
    return tqdm(desc="Loading", total=total, delay=2, disable=None, **style)
