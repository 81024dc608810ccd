"""What release 3 saved still opens.

Release 3 itself wrote `fixtures/release_3`; only the paths in it were made relative. Never write those files again.
"""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from engram import Engram
from engram.offload import quantize_table
from engram.optim import RowAdam
from tests.oracle import assert_close

SAVED = Path(__file__).parent / "fixtures" / "release_3"
FORMATS = "mxfp4", "int8", "int8_bf16", "row_fp8", "row_fp8_bf16", "block_int8"
WHOLE = "whole", "whole_quantized", "classifier"
ADAPTERS = "lora", "modules_to_save", "all_linear", "named", "add_adapter", "ia3"


@pytest.fixture
def values(monkeypatch):
    monkeypatch.chdir(SAVED / "hf")  # the folders name their base relative to this
    return load_file(SAVED / "values.safetensors")


def assert_logits(model, ids, expected, tolerance=1e-4):
    torch.testing.assert_close(model.eval()(ids).logits, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("format", FORMATS)
def test_a_quantised_layer_opens_from_its_pickle_and_its_state_dict(values, format):
    pickled = torch.load(SAVED / "layers.pt", weights_only=False)[format]
    built, state = quantize_table(Engram(pickled.config, 1), format), load_file(SAVED / "layers.safetensors")
    built.load_state_dict({key.partition(".")[2]: each for key, each in state.items() if key.startswith(f"{format}.")})
    for layer in pickled, built:
        assert_close(layer(values["hidden"], values["ids"]), values[format])


def test_row_adam_resumes_with_no_first_moment(values):
    table = torch.nn.Parameter(values["table_before"])
    optimizer = RowAdam([table], betas=(0.0, 0.9), row_wise=True)
    optimizer.load_state_dict(torch.load(SAVED / "row_adam.pt", weights_only=True))
    table.grad = torch.sparse_coo_tensor(values["rows"][None], values["row_grads"], table.shape, check_invariants=True)
    optimizer.step()
    assert_close(table, values["table_after"])
    assert "exp_avg" not in optimizer.state[table]


@pytest.mark.slow
@pytest.mark.parametrize("name", WHOLE + ADAPTERS)
def test_a_hugging_face_folder_gives_its_logits(values, name):
    from engram.hf import from_pretrained

    assert_logits(from_pretrained(name), values["ids"], values[f"hf_{name}"])


@pytest.mark.slow
def test_a_whole_save_keeps_its_dtypes_and_what_trained(values):
    from engram.hf import from_pretrained

    narrow = from_pretrained("whole_bf16")
    assert {(".engram." in name, each.dtype) for name, each in narrow.named_parameters()} == {
        (False, torch.bfloat16),
        (True, torch.float32),
    }
    assert_logits(narrow, values["ids"], values["hf_whole_bf16"], 2e-2)  # CPUs differ in their bf16 products
    frozen = [name for name, each in from_pretrained("whole").named_parameters() if not each.requires_grad]
    assert frozen == ["model.embed_tokens.weight"]


@pytest.mark.slow
def test_a_taught_memory_answers_and_is_converted(values):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    from engram.hf import forget, from_pretrained, taught, teach

    model, ids, tokenizer = from_pretrained("taught"), values["taught_ids"], AutoTokenizer.from_pretrained("taught")
    assert_logits(model, ids, values["hf_taught"])
    assert taught(model) == {"Zorv": [], "Keltiboran": []}
    with pytest.warns(UserWarning, match="not every fact"):
        teach(model, tokenizer, [("Vux", "Vux is", "too long for one step")], steps=1)
    assert list(taught(model)) == ["Zorv", "Keltiboran", "Vux"]
    assert_logits(model, ids, values["hf_taught"])
    assert_logits(forget(from_pretrained("taught"), tokenizer, []), ids, values["hf_taught"])
    model = forget(from_pretrained("taught"), tokenizer, ["Zorv", "Keltiboran"])
    assert torch.equal(model(ids).logits, AutoModelForCausalLM.from_pretrained("taught_base")(ids).logits)

    model = from_pretrained("taught")
    model.model.layers[1].engram.table.weight.data.mul_(0.9)
    with pytest.raises(ValueError, match="list of subjects was damaged"):
        forget(model, tokenizer, ["Zorv"])


@pytest.mark.slow
def test_taught_subjects_that_end_alike_are_converted_to_be_read_where_they_were(values, tmp_path):
    from transformers import AutoTokenizer

    from engram.hf import forget, from_pretrained

    tokenizer, saved = AutoTokenizer.from_pretrained("taught"), load_file("taught_alike/values.safetensors")
    model = forget(from_pretrained("taught_alike"), tokenizer, [])
    assert all(subject.unread for subject in model.model.layers[1].engram.config.subjects)
    model.save_pretrained(tmp_path)
    for each in model, forget(from_pretrained(tmp_path), tokenizer, []):
        assert_logits(each, saved["ids"], saved["logits"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["trainer", "trainer_lora"])
def test_a_prepared_trainer_resumes(values, tmp_path, name):
    from transformers import Trainer, TrainingArguments

    from engram.hf import from_pretrained, prepare_trainer

    model, checkpoint = from_pretrained(name, is_trainable=True), shutil.copytree(name, tmp_path / "checkpoint")
    settings = {"max_steps": 4, "learning_rate": 0.01, "weight_decay": 0.5, "adam_epsilon": 1e-3}
    args = TrainingArguments(tmp_path, use_cpu=True, report_to=[], save_strategy="no", **settings)
    trainer = Trainer(model, args, train_dataset=[{"input_ids": ids, "labels": ids} for ids in values["ids"]])
    prepare_trainer(trainer)
    if name == "trainer_lora":
        with pytest.raises(ValueError, match=r"from_pretrained\(folder\).save_pretrained\(folder\)"):
            trainer.train(str(checkpoint))
        from_pretrained(checkpoint).save_pretrained(checkpoint)
    trainer.train(str(checkpoint))
    assert_logits(model, values["ids"], values[f"hf_{name}_finished"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_can_be_saved_again(values, tmp_path, name):
    from engram.hf import from_pretrained

    model = from_pretrained(name)
    if name == "ia3":
        with pytest.raises(ValueError, match=r"IA3 would lack the Engram memory.*merge_and_unload"):
            model.save_pretrained(tmp_path)
        model = model.merge_and_unload()
    model.save_pretrained(tmp_path)
    again = from_pretrained(tmp_path / "second" if name == "named" else tmp_path)
    assert_logits(again, values["ids"], values[f"hf_{name}"])


@pytest.mark.slow
def test_an_adapter_that_was_not_active_opens_with_the_memory_too(values):
    from engram.hf import from_pretrained

    first, second = (from_pretrained("named", adapter_name=name).state_dict() for name in ("first", "second"))
    key = "base_model.model.model.layers.1.{}.weight"
    table = key.format("engram.lora_memory.{}.table")
    assert torch.equal(first[table.format("first")], second[table.format("second")])
    saved = load_file("named/first/adapter_model.safetensors")[key.format("self_attn.q_proj.lora_B")]
    assert torch.equal(first[key.format("self_attn.q_proj.lora_B.first")], saved)
