"""attnd in vLLM: the attention backend `CUSTOM`, and the KV connector `AttndConnector`.

vLLM imports this module in every process, whichever backend is chosen, so it imports little.
"""

import contextlib
from importlib.metadata import version
from typing import Any

SUPPORTED_VLLM = "0.35"


def register() -> None:
    """The entry point under vllm.general_plugins.

    The name is CUSTOM because a spawned engine reads its settings before it loads plugins.
    """
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if not AttentionBackendEnum.CUSTOM.is_overridden():
        register_backend(AttentionBackendEnum.CUSTOM, f"{__name__}.Backend")
    with contextlib.suppress(ValueError):  # it is registered already
        KVConnectorFactory.register_connector("AttndConnector", __name__, "AttndConnector")


def __getattr__(name: str) -> Any:
    """`Backend` is the class for the model being built, since vLLM wants another one for MLA."""
    if name not in ("Backend", "AttndConnector"):
        raise AttributeError(f"module {__name__} has no attribute {name}")
    if not (installed := version("vllm")).startswith(f"{SUPPORTED_VLLM}."):
        raise RuntimeError(
            f"attnd supports vLLM {SUPPORTED_VLLM}, and this is vLLM {installed}; "
            f"install 'vllm=={SUPPORTED_VLLM}.*', or choose another "
            + ("attention backend" if name == "Backend" else "KV connector")
        )
    if name == "AttndConnector":
        from ._connector.hooks import AttndConnector

        return AttndConnector
    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    if config and config.model_config and config.model_config.use_mla:
        from ._mla import MlaBackend

        return MlaBackend
    from ._gqa import GqaBackend

    return GqaBackend
