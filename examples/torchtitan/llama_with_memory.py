"""A Llama with an n-gram memory, for torchtitan 0.3.0's own trainer. See docs/training.md.

PYTHONPATH=examples/torchtitan torchrun --nproc-per-node 8 -m torchtitan.train \
    --module llama_with_memory --config llama3_8b --hf_assets_path assets/hf/Llama-3.1-8B
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torchtitan.components.optimizer import OptimizersContainer, ParamGroupConfig
from torchtitan.distributed import ParallelDims
from torchtitan.models.llama3 import Llama3Model, config_registry, parallelize_llama
from torchtitan.models.llama3.model import Llama3TransformerBlock
from torchtitan.protocols.module import Module
from torchtitan.trainer import Trainer

from engram import Engram, EngramConfig
from engram.distributed import ignore_tables_in_fsdp, shard_table
from engram.optim import RowAdam, for_clipping, table_parameters


class MemoryBlock(Llama3TransformerBlock):
    """The memory is inside the block, so it is checkpointed, compiled and gathered with it."""

    @dataclass(kw_only=True, slots=True)
    class Config(Llama3TransformerBlock.Config):
        memory: EngramConfig
        layer_id: int

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.memory = Engram(config.memory, config.layer_id)

    def reset_parameters(self) -> None:
        """The trainer builds on `meta`, and then calls this. It also restores the hash's constants."""
        self.memory.reset_parameters()

    def forward(self, x: Tensor, attention_masks: Any, positions: Tensor | None, tokens: Tensor) -> Tensor:
        documents = None if positions is None else (positions == 0).cumsum(1)  # positions restart in each
        return super().forward(self.memory(x, tokens, seq_idx=documents), attention_masks, positions)


class LlamaWithMemory(Llama3Model):
    @dataclass(kw_only=True, slots=True)
    class Config(Llama3Model.Config):
        def update_from_config(self, *, config: Trainer.Config, **kwargs: Any) -> None:
            split, training = config.parallelism, config.training
            if max(split.tensor_parallel_degree, split.context_parallel_degree, split.pipeline_parallel_degree) > 1:
                raise ValueError("this example splits the batch alone: leave the other parallel degrees at 1")
            if (
                split.spmd_backend != "partial_dtensor"
                or not training.disable_cuda_graphs
                or training.enable_cpu_offload
            ):
                raise ValueError("a sharded table needs partial_dtensor, disable_cuda_graphs and no CPU offload")
            Llama3Model.Config.update_from_config(self, config=config, **kwargs)

        def get_nparams_and_flops(self, model: nn.Module, seq_len: int) -> tuple[int, int]:
            """A table is read, not multiplied."""
            weights, flops = Llama3Model.Config.get_nparams_and_flops(self, model, seq_len)
            return weights, flops - 6 * sum(table.numel() for table in table_parameters(model))

    def forward(self, tokens: Tensor, positions: Tensor | None = None, attention_masks: Any = None) -> Tensor:
        hidden = self.tok_embeddings(tokens)
        for block in self.layers.values():
            hidden = block(hidden, attention_masks, positions, *([tokens] if hasattr(block, "memory") else []))
        return self.norm(hidden) if self._skip_lm_head else self.lm_head(self.norm(hidden))

    def verify_module_protocol(self) -> None:
        """A memory's parts are plain modules, which their block initialises."""
        plain = [name for name, part in self.named_modules() if not isinstance(part, Module) and ".memory" not in name]
        if plain:
            raise RuntimeError(f"these modules don't follow torchtitan's Module protocol: {plain}")

    def parameters(self, recurse: bool = True) -> Iterator[Any]:
        """The trainer hands these to PyTorch's clipping, which takes no sparse gradient."""
        return for_clipping(super().parameters(recurse))

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.layers.zero_grad(set_to_none)  # the tables themselves, not their stand-ins
        super().zero_grad(set_to_none)


class Optimizers(OptimizersContainer):
    @dataclass(kw_only=True, slots=True)
    class Config(OptimizersContainer.Config):
        pass

    @staticmethod
    def _resolve_optimizer_factory(name: str) -> Callable[..., Optimizer]:
        return RowAdam if name == "RowAdam" else OptimizersContainer._resolve_optimizer_factory(name)


def parallelize(model: LlamaWithMemory, *, parallel_dims: ParallelDims, **options: Any) -> nn.Module:
    mesh = parallel_dims.get_mesh(["dp_replicate", "fsdp"] if parallel_dims.dp_replicate_enabled else ["fsdp"])
    for block in model.layers.values():
        if isinstance(block, MemoryBlock):
            shard_table(block.memory, mesh, reduce="sum")  # the loss is already divided by all ranks' tokens
    ignore_tables_in_fsdp(model)
    return parallelize_llama(model, parallel_dims=parallel_dims, **options)


def with_memory(job: Trainer.Config, **memory_options: Any) -> Trainer.Config:
    """Add a memory to the job of any Llama. The options are `EngramConfig`'s."""
    llama = _extended(job.model_spec.model, LlamaWithMemory.Config)
    memory = EngramConfig(llama.dim, llama.vocab_size, sparse=True, **memory_options)
    for layer_id in memory.layer_ids:
        llama.layers[layer_id] = _extended(llama.layers[layer_id], MemoryBlock.Config, memory=memory, layer_id=layer_id)
    # Hugging Face's Llama has no place for the memory, so there is no adapter to its format.
    job.model_spec = replace(job.model_spec, model=llama, parallelize_fn=parallelize, state_dict_adapter=None)

    groups = job.optimizer.param_groups
    options = {"lr": 5 * groups[-1].optimizer_kwargs["lr"], "betas": (0.9, 0.95)}  # and RowAdam has no decay
    groups.insert(0, ParamGroupConfig(pattern=r"\.memory\.table\.", optimizer_name="RowAdam", optimizer_kwargs=options))
    job.optimizer = _extended(job.optimizer, Optimizers.Config)
    job.parallelism.spmd_backend = "partial_dtensor"
    job.training.disable_cuda_graphs = True  # the sizes of a lookup's messages depend on the ids
    return job


def _extended(config: Any, subclass: type, **more: Any) -> Any:
    return subclass(**{field.name: getattr(config, field.name) for field in fields(config)}, **more)


def llama3_debugmodel() -> Trainer.Config:
    return with_memory(config_registry.llama3_debugmodel(), layer_ids=(1,), rows_per_head=10_000)


def llama3_8b() -> Trainer.Config:
    return with_memory(config_registry.llama3_8b(), layer_ids=(1, 14), rows_per_head=2_000_000)
