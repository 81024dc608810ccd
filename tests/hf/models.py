"""Tiny random models, and what the tests do with them."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from engram import Engram, EngramConfig
from engram.hf import add_engram

WIDTH, VOCAB, BLOCKS = 32, 64, 3
FAMILIES = ["gpt2", "llama", "qwen3"]

_COMMON = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "num_hidden_layers": BLOCKS,
    "num_attention_heads": 2,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
    "initializer_range": 0.1,
}
_LLAMA_LIKE = {"intermediate_size": 48, "num_key_value_heads": 1, "head_dim": 16}
_SETTINGS = {
    "gpt2": {"n_positions": 128, "resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": WIDTH, "dropout": 0.0},
    "bloom": {},
    "bert": {"intermediate_size": 48},
}
_QWEN4 = _LLAMA_LIKE | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "indexed_attention"],
    "eos_token_id": 1,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "hc_count": 2,
    "hc_lowrank": 4,
    "ple_layer_ids": [1, 2],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 50,
    "indexer_n_heads": 1,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 16,
    "indexer_budget": 64,
    "indexer_compress_ratio": 2,
}
_SETTINGS |= {"qwen4_exp_text": _QWEN4, "qwen4_moe_text": _QWEN4}


def base_model(family="llama", **overrides):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_COMMON | _SETTINGS.get(family, _LLAMA_LIKE) | overrides)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def memory_config(**overrides):
    settings = {"hidden_size": WIDTH, "vocab_size": VOCAB, "layer_ids": (0, 2)}
    return EngramConfig(**settings | {"heads_per_ngram": 2, "head_dim": 4, "rows_per_head": 50} | overrides)


def layers_of(model):
    return [module for module in model.modules() if isinstance(module, Engram)]


@torch.no_grad()
def scramble(*modules):
    """As if trained: a new memory is the identity, and would pass any test."""
    generator = torch.Generator().manual_seed(1)
    for module in modules:
        for parameter in module.parameters():
            parameter.copy_(0.5 * torch.randn(parameter.shape, generator=generator))


def trained_model(family="llama", base=None, **overrides):
    model = add_engram(base_model(family) if base is None else base, memory_config(**overrides))
    scramble(*layers_of(model))
    return model


def tokens(batch=2, length=14, seed=0):
    return torch.randint(2, VOCAB, (batch, length), generator=torch.Generator().manual_seed(seed))


def left_padded(ids, count=3):
    mask = torch.ones_like(ids)
    mask[0, :count] = 0
    return {"input_ids": ids, "attention_mask": mask}


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def letter_tokenizer(size=VOCAB):
    """`a` and `A` are ids 1 and 2, `b` and `B` 3 and 4, and so on."""
    letters = [form for letter in "abcdefghijklmnopqrstuvwxyz" for form in (letter, letter.upper())]
    vocabulary = ["?", *letters, *" \n.,:$0123456789"][:size]
    backend = Tokenizer(models.WordLevel({token: i for i, token in enumerate(vocabulary)}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.FixedLength(1)
    backend.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="?")


def llava():
    vision = transformers.CLIPVisionConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=4, patch_size=2
    )
    config = transformers.LlavaConfig(vision_config=vision, text_config=base_model().config, image_token_index=1)
    return transformers.LlavaForConditionalGeneration(config).eval()
