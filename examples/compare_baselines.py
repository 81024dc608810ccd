"""Ask what the memory of train_transformer.py is worth: beside a model with as many parameters, and without its gate.

python examples/compare_baselines.py [--steps 400] [--seeds 2]
"""

import itertools

import torch
import train_transformer as demo
from compare_optimizers import parse_options, row_of
from torch import Tensor


def with_as_many_parameters() -> demo.Transformer:
    """The narrowest model without memory that has at least as many parameters as the one with it."""
    with torch.device("meta"):
        wanted = demo.count_parameters(demo.Transformer(demo.MEMORY))
        widths = itertools.count(demo.WIDTH, demo.HEADS)
        width = next(each for each in widths if demo.count_parameters(demo.Transformer(None, each)) >= wanted)
    return demo.Transformer(None, width)


def with_an_open_gate() -> demo.Transformer:
    """The gate's output, `g · v`, is replaced by the value `v`, which follows the keys in its second argument."""
    model = demo.Transformer(demo.MEMORY)
    model.memory.gate.register_forward_hook(lambda gate, inputs, output: inputs[1][:, :, None, -demo.WIDTH :].clone())
    return model


MODELS = {
    "without memory": lambda: demo.Transformer(None),
    "without memory, wider": with_as_many_parameters,
    "with memory, gate held open": with_an_open_gate,
    "with memory": lambda: demo.Transformer(demo.MEMORY),
}


def run(name: str, text: Tensor, steps: int, seed: int) -> tuple[float, int]:
    """The validation loss, and the number of parameters."""
    torch.manual_seed(seed)
    model = MODELS[name]().to(text.device)
    training_text, validation_text = demo.split_text(text)
    demo.train(model, training_text, steps, name, seed)
    return demo.validation_loss(model, validation_text), demo.count_parameters(model)


def main() -> None:
    args = parse_options(__doc__, seeds=2)
    text = demo.read_text(None).to(torch.accelerator.current_accelerator(check_available=True))
    lines = ["| model | validation loss for each seed | mean | parameters |", "| --- | --- | ---: | ---: |"]
    lines += [row_of(name, [run(name, text, args.steps, seed) for seed in range(args.seeds)]) for name in MODELS]
    print("\n".join(lines))


if __name__ == "__main__":
    main()
