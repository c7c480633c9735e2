"""Fetches a model's files by name. A mirror of the hub may serve them and yet not list them."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, LocalEntryNotFoundError
from huggingface_hub.utils import tqdm as hub_tqdm


class _LateBar(hub_tqdm):
    """Shows nothing for files that come quickly."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 1})


class Snapshot:
    """One commit of a model, in `folder`. A branch might move before the weights are read.

    Args:
        first: A file that it must have. Only that one costs a request once all are cached.
    """

    def __init__(self, name: str, revision: str | None, first: str) -> None:
        self._name, self._revision, self._is_offline = name, revision, False
        try:
            self.folder = Path(self._download(first, revision)).parent
        except Exception as error:  # the hub's errors, and those of whichever client it uses
            raise self._failure(error) from error

    def fetch(self, file: str) -> None:
        """Puts the file in `folder`, if the model has it."""
        commit = self.folder.name
        # The cache also remembers which files a commit lacks.
        if self._is_offline or huggingface_hub.try_to_load_from_cache(
            self._name, file, revision=commit
        ):
            return
        try:
            self._download(file, commit)
        except LocalEntryNotFoundError as error:
            # The client takes a mirror's 404 for an outage, unless it has the hub's own header.
            if (
                isinstance(cause := error.__cause__, HfHubHTTPError)
                and cause.response.status_code == 404
            ):
                return
            # Weights are fetched last, so a cache that has them has all else that there is.
            self._is_offline = any(self.folder.glob("*.safetensors"))
            if not self._is_offline:
                raise self._failure(error) from error
        except EntryNotFoundError:
            pass
        except Exception as error:
            raise self._failure(error) from error

    def _download(self, file: str, revision: str | None) -> str:
        return huggingface_hub.hf_hub_download(
            self._name, file, revision=revision, tqdm_class=_LateBar
        )

    def _failure(self, error: Exception) -> OSError:
        what = f"its revision {self._revision!r}" if self._revision else "it"
        return OSError(
            f"{self._name!r} is not a folder, and the hub did not supply {what}: {error}"
        )
