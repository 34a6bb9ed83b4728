"""The vLLM integration. docs/serving.md describes how the API process and the worker divide the work."""

from typing import Any

from easylens.serving.families import FAMILIES


def register() -> None:
    """Register the lens's model architectures. Every vLLM process calls this entry point.

    It only adds architecture names, so a server that uses none of them is unchanged.
    """
    from vllm import ModelRegistry, __version__

    from easylens.serving.config_checks import is_supported_release

    architectures = [family.lens_architecture for family in FAMILIES.values()]
    for architecture in architectures:
        # vLLM caches a class's metadata on disk under this reference, and our classes change with vLLM's release.
        ModelRegistry.register_model(architecture, f"easylens.serving.models:{architecture}@{__version__}")
    if is_supported_release(__version__):  # in any other release, importing the model classes raises ModelError
        from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig

        members = {"verify_and_update_config": staticmethod(_prepare_server)}
        config_hook = type("LensConfig", (VerifyAndUpdateConfig,), members)
        MODELS_CONFIG_MAP.update(dict.fromkeys(architectures, config_hook))


def _prepare_server(vllm_config: Any) -> None:
    """Check the configuration and reserve the IPC socket. Runs in the first process, before it starts any other."""
    from easylens.serving.config_checks import check_config
    from easylens.serving.ipc import reserve_socket_path

    check_config(vllm_config)
    reserve_socket_path()
