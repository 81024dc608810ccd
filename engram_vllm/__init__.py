"""The vLLM plugin. Every process of every vLLM server imports it, so it stands outside `engram`, which is slower."""

import logging


def register() -> None:
    """The entry point in `vllm.general_plugins`."""
    try:
        from engram_vllm.startup import install

        install()
    except Exception as error:  # vLLM would not start. Without the plugin it still refuses a model with a memory.
        logging.getLogger(__name__).warning("This vLLM can't serve models with an Engram memory: %r", error)
