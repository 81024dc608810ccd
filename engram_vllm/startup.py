"""Recognises a folder with a memory, and refuses what can't be served rightly. Only such a folder imports `engram`."""

import contextlib
import functools
import shlex
from collections.abc import Callable
from typing import Any

import transformers
import vllm
import vllm.config.model
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig
from vllm.lora.peft_helper import PEFTHelper
from vllm.transformers_utils.repo_utils import file_or_path_exists, get_hf_file_to_dict

# By vLLM's class that each extends. They are not `engram.hf`'s names, which vLLM would find in transformers.
ARCHITECTURES = {
    "TransformersForCausalLM": "EngramDecoderForCausalLM",
    "TransformersMoEForCausalLM": "EngramMoEDecoderForCausalLM",
}
# As in `engram.checkpoint.saved_memory`.
MODEL_TYPE, RECORD, ADAPTER_TYPE = "engram_gate", "added_engram", "ENGRAM_LORA"
OLDEST_VLLM, NEWEST_TRIED = (0, 32), (0, 36)

# Those that hand each of the checkpoint's tensors to the model.
_LOAD_FORMATS = "auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer"
_ATTENTION = {"attention", "full_attention", "sliding_attention"}
# Before 0.36, vLLM's Transformers back end leaves these out of the logits.
_HEAD_FACTORS = "logits_scaling", "logits_mup_width_multiplier", "output_multiplier"


class _WholeSave(PreTrainedConfig):
    """Stands in for `engram.hf`'s class until a folder needs that, so that no one has to trust the folder's code."""

    model_type = MODEL_TYPE

    @classmethod
    def from_dict(cls, *args: Any, **kwargs: Any) -> Any:
        from engram.hf.auto import EngramModelConfig

        return EngramModelConfig.from_dict(*args, **kwargs)


def install() -> None:
    if MODEL_TYPE not in CONFIG_MAPPING:
        AutoConfig.register(MODEL_TYPE, _WholeSave)
    for name, architecture in ARCHITECTURES.items():
        vllm.ModelRegistry.register_model(architecture, f"engram_vllm.model:{name}")
    # vLLM has no hook for a folder without a config.json, nor for a config that names one of its own models.
    vllm.config.model.get_config = _noticing_memories(vllm.config.model.get_config)
    PEFTHelper.from_dict = staticmethod(functools.partial(_adapter_without_memory, PEFTHelper.from_dict))


def is_untried() -> bool:
    """Such a vLLM may have changed what the plugin relies on, so more of that is checked."""
    return vllm.__version_tuple__[:2] > NEWEST_TRIED


def unexpected(cause: str) -> RuntimeError:
    return RuntimeError(
        f"vLLM {vllm.__version__} can't serve this model's Engram memory: {cause}. The newest vLLM that was tried "
        f"with this engram-gate is {'.'.join(map(str, NEWEST_TRIED))}."
    )


def _adapter_without_memory(from_dict: Callable[..., Any], fields: dict[str, Any]) -> Any:
    """vLLM would load a LoRA adapter, and pass over the memory that was saved beside it."""
    if fields.get("peft_type") == ADAPTER_TYPE or any("engram" in key.lower() for key in fields):
        raise ValueError(
            "this adapter was saved with an Engram memory, which vLLM would leave out. Load it with "
            "engram.hf.from_pretrained, call merge_and_unload and save_pretrained, and serve that folder."
        )
    return from_dict(fields)


def _noticing_memories(get_config: Callable[..., PreTrainedConfig]) -> Callable[..., PreTrainedConfig]:
    @functools.wraps(get_config)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> PreTrainedConfig:
        _refuse_memory_alone(str(model), args[1] if len(args) > 1 else kwargs.get("revision"))
        config = get_config(model, *args, **kwargs)
        return _as_served(config) if getattr(config, RECORD, None) else config

    return wrapper


def _refuse_memory_alone(model: str, revision: str | None) -> None:
    def holds(name: str) -> bool:
        with contextlib.suppress(Exception):  # vLLM reports a bad name itself
            return file_or_path_exists(model, name, revision)
        return False

    adapter = get_hf_file_to_dict("adapter_config.json", model, revision) if holds("adapter_config.json") else None
    if holds("engram.json") or (adapter and adapter.get("peft_type") == ADAPTER_TYPE):
        merge = ".merge_and_unload()" if adapter else ""
        code = f'import engram.hf, sys; engram.hf.from_pretrained(sys.argv[1]){merge}.save_pretrained("whole")'
        raise ValueError(
            f"{model} holds an Engram memory that was saved apart from its base, and vLLM needs a whole save. Make one "
            f"with\n    python -c {shlex.quote(code)} {shlex.quote(model)}\nand serve the folder `whole`. If that has "
            "no tokenizer, name the base's with --tokenizer."
        )


def _as_served(config: PreTrainedConfig) -> PreTrainedConfig:
    """The base's own config, so that vLLM treats the model as it would the base, but with our class."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig
    from vllm.transformers_utils.model_arch_config_convertor import (
        MODEL_ARCH_CONFIG_CONVERTORS,
        ModelArchConfigConvertorBase,
    )

    from engram.checkpoint.saved_memory import base_fields

    class Checks(VerifyAndUpdateConfig):
        verify_and_update_config = staticmethod(check_flags)

    if vllm.__version_tuple__[:2] < OLDEST_VLLM:
        raise ValueError(f"a model with an Engram memory needs vLLM 0.32 or later, but this is {vllm.__version__}")
    record, fields = getattr(config, RECORD), base_fields(config.to_dict())
    name = record.get("base_class")
    if name is None or name != MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(fields["model_type"]):
        raise _unfit(name or "a custom model", "is not one of transformers' own models of text alone")
    base = AutoConfig.for_model(**fields | {RECORD: record})
    _check_base(getattr(transformers, name), base)
    reader = MODEL_ARCH_CONFIG_CONVERTORS.get(base.model_type, ModelArchConfigConvertorBase)(base, base)
    architecture = ARCHITECTURES[f"Transformers{'MoE' if reader.get_num_experts() else ''}ForCausalLM"]
    base.architectures = [architecture, name]  # vLLM runs the first, and renames the head's weights by the second
    MODELS_CONFIG_MAP[architecture] = Checks
    for backend in ARCHITECTURES:  # what --model-impl transformers leads to
        MODELS_CONFIG_MAP.setdefault(backend, Checks)
    return base


def _check_base(kind: Any, config: PreTrainedConfig) -> None:
    others = set(getattr(config, "layer_types", None) or ()) - _ATTENTION
    factors = [name for name in _HEAD_FACTORS if getattr(config, name, 1) != 1]
    if config.get_text_config() is not config:
        raise _unfit(kind.__name__, "takes more than text, and gets no ids from vLLM")
    if kind._is_stateful or others:
        raise _unfit(
            kind.__name__, f"has {', '.join(sorted(others)) or 'recurrent'} layers, whose state we can't follow"
        )
    if factors and vllm.__version_tuple__[:2] < (0, 36):
        raise _unfit(kind.__name__, f"needs vLLM 0.36 for its {factors[0]}")


def _unfit(base: str, cause: str) -> ValueError:
    return ValueError(
        f"vLLM can't serve an Engram memory on {base}, which {cause}. Serve it with `transformers serve "
        "--trust-remote-code`."
    )


def check_flags(config: Any) -> None:
    """Raise for each setting of a `VllmConfig` under which the memory would miss tokens or lose its state."""
    model, parallel, draft = config.model_config, config.parallel_config, config.speculative_config
    if not hasattr(model.hf_config, RECORD):
        return
    transfer = config.kv_transfer_config
    refused = {
        "vLLM's own class for the model. Drop --model-impl": model.model_impl == "transformers",
        "pipeline parallelism. Use --tensor-parallel-size in place of --pipeline-parallel-size": (
            parallel.pipeline_parallel_size > 1
        ),
        "context parallelism. Drop --decode-context-parallel-size and --prefill-context-parallel-size": (
            parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1
        ),
        "micro-batches. Drop --enable-dbo and --ubatch-size": parallel.use_ubatching,
        "prompt embeddings, which have no ids to look up. Drop --enable-prompt-embeds": model.enable_prompt_embeds,
        "KV transfer, which leaves the memory's state behind. Drop --kv-transfer-config": (
            transfer is not None and transfer.kv_connector is not None
        ),
        "KV offload, which leaves the memory's state behind. Drop --kv-offloading-size": (
            config.cache_config.kv_offloading_size is not None
        ),
        "sleep mode, which may discard the memory's hash. Drop --enable-sleep-mode": model.enable_sleep_mode,
        "pooling. Use --runner generate, and drop --convert": model.runner_type != "generate",
        "a draft model. In --speculative-config, use the method ngram, ngram_gpu or suffix": (
            draft is not None and draft.method not in ("ngram", "ngram_gpu", "suffix")
        ),
        "stock torch.compile. In --compilation-config, drop mode 1": config.compilation_config.mode == 1,
        f"a loader that may pass the memory by. Drop --load-format, or make it one of {', '.join(_LOAD_FORMATS)}": (
            config.load_config.load_format not in _LOAD_FORMATS
        ),
    }
    if problems := [f"A model with an Engram memory can't be served with {why}." for why in refused if refused[why]]:
        raise ValueError("\n".join(problems))
