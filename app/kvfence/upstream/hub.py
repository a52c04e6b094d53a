"""A model's files, from a folder or from Hugging Face."""

from pathlib import Path

from kvfence.errors import ConfigError


def model_file(model: str, name: str) -> Path | None:
    """None if the model has no such file."""
    if not model:
        raise ConfigError("is empty; give a Hugging Face name or a folder")
    if Path(model).is_dir():
        path = Path(model, name)
        return path if path.is_file() else None
    if model.startswith(("/", ".", "~")):
        raise ConfigError("names a folder that does not exist")
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        # A start should not depend on the hub when an earlier one has left the answer on disk.
        cached = try_to_load_from_cache(model, name)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hf_hub_download(model, name))
    except errors.RemoteEntryNotFoundError:
        return None
    except Exception as error:
        fix = "check the name, set HF_TOKEN if the model is gated, or give a folder"
        raise ConfigError(
            f"is no folder, and cannot be fetched from Hugging Face ({type(error).__name__}); {fix}"
        ) from None
