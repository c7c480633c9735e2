"""Checkpoints in transformers' format: their models, tokenizers and chat templates."""

try:
    from ._chat_template import ChatTemplate
    from ._checkpoint import Checkpoint
    from ._loading import open_model, spec_of
    from ._saving import save
except ModuleNotFoundError as error:
    raise ImportError(
        f"checkpoints need {error.name}. In the source folder of fastdeploy-ops run: "
        "pip install '.[models]'"
    ) from error

__all__ = ["ChatTemplate", "Checkpoint", "open_model", "save", "spec_of"]
