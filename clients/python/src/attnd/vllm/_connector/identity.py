"""A digest of all that decides what a block's bytes mean. Engines share blocks only if it is equal."""

import hashlib
import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".gguf")


def _weight_files(model: Any, download_dir: str | None) -> list[Path]:
    import huggingface_hub

    place = Path(model.model_weights or model.model)
    if place.is_file():
        return [place]
    if not place.is_dir():
        try:
            place = Path(
                huggingface_hub.snapshot_download(
                    str(place),
                    revision=model.revision,
                    cache_dir=download_dir,
                    local_files_only=True,
                    ignore_patterns="*",
                )
            )
        except (OSError, ValueError):
            return []
    return sorted(path for path in place.rglob("*") if path.suffix in _WEIGHT_SUFFIXES)


def _stamp_weights(model: Any, load: Any) -> object:
    """A connector cannot reach the model itself. A file's change time cannot be set, so weights that are
    replaced under the same name and date still get another stamp."""
    if load.load_format == "dummy":
        return model.seed
    stats = [path.stat() for path in _weight_files(model, load.download_dir)]
    if not stats:
        raise ValueError(
            f"attnd's connector cannot find the weight files of {model.model}; "
            "set identity in kv_connector_extra_config to a name that changes whenever they do"
        )
    return [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


def _settings(model: Any) -> object:
    """vLLM derives mm_enable_mm_embeds from kv_role, and it bears only on media, which are not shared."""
    return model.compile_factors() | {"mm_enable_mm_embeds": None}


def digest(config: Any, identity: str, layout: object) -> str:
    """`identity`, if given, stands for the weights. `layout` describes this worker's share of a block."""
    models = [config.model_config]
    if config.speculative_config and config.speculative_config.draft_model_config:
        models.append(config.speculative_config.draft_model_config)
    factors = {
        "vllm": version("vllm"),
        "weights": identity or [_stamp_weights(model, config.load_config) for model in models],
        "models": [_settings(model) for model in models],
        "kv_dtype": config.cache_config.cache_dtype,
        "layout": layout,
    }
    return hashlib.sha256(json.dumps(factors, sort_keys=True, default=str).encode()).hexdigest()
