import copy

import pytest
import torch
import transformers

from engram.hf import fuse, fusing
from tests.hf.models import assert_same, base_model, gradients, left_padded, scramble, tokens

pytestmark = pytest.mark.slow

GRADIENT_TOLERANCE = 1e-3  # of a parameter's gradient, relative to its norm


@pytest.fixture(params=["qwen4_exp_text", "qwen4_moe_text"])
def pair(request):
    """A plain model whose norms and convolution are not at their starting zeros, and a fused copy."""
    plain = base_model(request.param)
    scramble(*(block.ple for block in plain.model.layers[:2]))
    return plain, fuse(copy.deepcopy(plain))


def batches():
    ids = tokens(2, 20)
    ids[1, 6] = 1  # EOS cuts the n-grams
    return [{"input_ids": ids}, left_padded(ids)]


def test_logits_and_gradients(pair, spy):
    for batch in batches():
        results = []
        for model in pair:
            model.zero_grad()
            output = model(**batch, labels=batch["input_ids"], use_cache=False)
            output.loss.backward()
            results.append((output.logits, gradients(model)))
        assert_same(*results)
    kernels = {type(spec).__name__.removesuffix("Spec") for spec, *_ in spy.launches}
    assert {"Score", "Mix", "MixBackward", "ScoreBackward", "Reduce"} <= kernels


def test_packed_sequences_stay_apart(pair):
    """Of the layer alone: on a CPU, transformers' own convolutions refuse `seq_idx`."""
    plain, fused = (model.model.layers[1].ple for model in pair)
    ids, hidden = tokens(1, 20), torch.randn(1, 20, plain.hc_count * plain.hidden_size)
    alone = [plain(hidden[:, part], ids[:, part], None) for part in (slice(8), slice(8, None))]
    assert_same(fused(hidden, ids, None, seq_idx=(torch.arange(20) >= 8).int()[None]), torch.cat(alone, 1))


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"num_beams": 2}, {"use_cache": False}])
def test_generation(pair, options):
    results = []
    for model in pair:
        torch.manual_seed(0)
        settings = {"min_new_tokens": 6, "max_new_tokens": 6, "return_dict_in_generate": True, "output_logits": True}
        output = model.generate(**left_padded(tokens(2, 5)), **settings, **options)
        results.append((output.sequences, output.logits))
    assert_same(*results)


def test_drafted_tokens(pair):
    ids = tokens(1, 4).repeat(1, 3)
    assert_same(*(model.generate(ids, max_new_tokens=6, prompt_lookup_num_tokens=3) for model in pair))


@torch.no_grad()
def test_caches_are_interchangeable(pair):
    ids = tokens(2, 20)
    expected = pair[0](ids).logits[:, 12:]
    for first, second in (pair, pair[::-1]):
        assert_same(second(ids[:, 12:], cache=first(ids[:, :12]).cache).logits, expected)


def test_checkpointed_under_autocast(pair):
    results = []
    for model in pair:
        model.train().activation_checkpointing_enable()
        with torch.autocast("cpu", torch.bfloat16):
            model(tokens(), labels=tokens()).loss.backward()
        results.append(torch.cat([grad.flatten() for name, grad in gradients(model).items() if ".ple." in name]))
    assert (results[0] - results[1]).norm() < 0.05 * results[0].norm()


def gradient_error(pair, steps):
    """Train the plain model, and at each step compare both models' gradients at its weights.

    Two separate runs would not do: a change of one ulp sends them apart.
    """
    plain, fused = (model.train() for model in pair)
    optimizer, losses, errors = torch.optim.AdamW(plain.parameters(), lr=3e-3, fused=True), [], []
    for step in range(steps):
        fused.load_state_dict(plain.state_dict())
        ids = tokens(2, 16, seed=step % 4)
        for model in (fused, plain):
            model.zero_grad()
            loss = model(ids, labels=ids, use_cache=False).loss
            loss.backward()
        actual, expected = gradients(fused), gradients(plain)
        names = [name for name in expected if ".ple." in name or "embed_tokens" in name]
        errors.append(torch.stack([(actual[name] - expected[name]).norm() / expected[name].norm() for name in names]))
        losses.append(loss.item())
        optimizer.step()
    # Not the worst step: the gate's root is so steep near 0 that a token which lands there magnifies rounding.
    return losses, torch.stack(errors).quantile(0.9, dim=0).max()


def test_gradients_agree_all_along_a_run(pair, spy):
    losses, error = gradient_error(pair, 50)
    assert spy.launches
    assert losses[-1] < losses[0] - 1
    assert error < GRADIENT_TOLERANCE


@pytest.mark.parametrize("name", ["weight_hidden", "norm_weight"])
def test_a_gradient_that_is_one_percent_off_shows(pair, name, monkeypatch):
    right = fusing.mixer

    def wrong(inputs, options):
        weight = getattr(inputs, name)
        return right(inputs._replace(**{name: weight + 0.01 * (weight - weight.detach())}), options)

    monkeypatch.setattr(fusing, "mixer", wrong)
    assert gradient_error(pair, 2)[1] > GRADIENT_TOLERANCE


def test_the_result_loads_in_plain_transformers(pair, tmp_path):
    plain, _ = pair
    before = dict(plain.named_parameters())
    plain.save_pretrained(tmp_path / "plain")
    fused = fuse(fuse(plain))
    assert fused is plain
    assert [(name, id(each)) for name, each in fused.named_parameters()] == [(k, id(v)) for k, v in before.items()]
    fused.save_pretrained(tmp_path / "fused")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "fused" / name).read_bytes() == (tmp_path / "plain" / name).read_bytes()
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fused")
    assert_same(loaded(tokens()).logits, fused(tokens()).logits)


def test_under_accelerates_device_hooks(pair, spy):
    from accelerate.hooks import attach_align_device_hook, attach_execution_device_hook

    plain, fused = pair
    offloaded = copy.deepcopy(plain)
    attach_execution_device_hook(plain, "cpu")
    logits = fuse(plain)(tokens()).logits
    assert spy.launches
    assert torch.equal(logits, fused(tokens()).logits)
    attach_align_device_hook(offloaded, "cpu", offload=True)
    with pytest.raises(ValueError, match="offloaded"):
        fuse(offloaded)


@pytest.mark.parametrize("norms", [["norm_query"], ["norm_query", "norm_key", "norm_conv"]])
def test_a_wrapped_norm_is_not_passed_by(pair, norms):
    from peft import LNTuningConfig, get_peft_model

    results = []
    for model in pair:
        model = get_peft_model(model, LNTuningConfig(target_modules=norms))
        scramble(torch.nn.ParameterList(each for each in model.parameters() if each.requires_grad))
        output = model(tokens(), labels=tokens(), use_cache=False)
        output.loss.backward()
        results.append((output.logits, gradients(model)))
    assert all(grad.any() for grad in results[1][1].values())
    assert_same(*results)


@pytest.mark.parametrize("change", ["hook", "bias", "offload"])
def test_nor_is_a_part_that_changed_after_fuse(pair, change):
    from accelerate import cpu_offload

    for model in pair:
        layer = model.model.layers[1].ple
        if change == "hook":
            layer.norm_key.register_forward_hook(lambda module, args, out: -out)
        elif change == "bias":
            layer.conv1d.bias = torch.nn.Parameter(torch.ones(layer.conv1d.out_channels))
        else:
            cpu_offload(layer.norm_conv, "cpu")
    assert_same(*(model(tokens()).logits for model in pair))


def test_refusals():
    for model in (base_model(), base_model("qwen4_exp_text", ple_layer_ids=[])):
        with pytest.raises(ValueError, match="must have PLE layers"):
            fuse(model)
    with pytest.raises(TypeError, match="must be a transformers model"):
        fuse("qwen")
    with pytest.raises(ValueError, match="ple_conv_kernel_size"):
        fuse(base_model("qwen4_exp_text", ple_conv_kernel_size=9))

    model = base_model("qwen4_exp_text")
    first, second = (block.ple for block in model.model.layers[:2])
    kind = type(first)
    second.__class__ = type("OwnPLE", (kind,), {})
    with pytest.raises(ValueError, match="OwnPLE"):
        fuse(model)
    assert type(first) is kind
