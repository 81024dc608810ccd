"""`teach`, `forget` and `taught`. All the work is done beside the model, which changes only as the last step."""

import contextlib
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from engram import validation
from engram.hf import adding, hooks
from engram.hf.adding import Model
from engram.hf.decoder import find_model
from engram.hf.teaching import memory
from engram.hf.teaching.learning import Course
from engram.hf.teaching.pupil import Pupil
from engram.hf.teaching.syllabus import Syllabus, are_strings, read_subjects
from engram.hf.teaching.text import Encoder
from engram.hf.weights import find_layers
from engram.modules.switch import evaluating


@torch.inference_mode(False)
@torch.enable_grad()
def teach(
    model: Model,
    tokenizer: Any,
    facts: Iterable[tuple[str, str, str]],
    *,
    steps: int = 30,
    aliases: Mapping[str, Sequence[str]] | None = None,
) -> Model:
    """Teach each `(subject, prompt, answer)` of `facts`, in place, and return the model.

    Text that holds no taught spelling keeps the base's logits. A subject that was taught before loses its facts and
    aliases. A model without a memory gets one, and its base is frozen. On an error the model is left as it was.

    Args:
        aliases: other names for some of these subjects.
    """
    validation.check_count("steps", steps, 2**31)
    encoder, layers = Encoder(tokenizer, find_model(model).config), find_layers(model)
    new, problems = read_subjects(facts, aliases)
    known, decoder = memory.knowledge_of(layers, encoder), adding.decoder_to_replace_in(model)
    subjects = {name: each.subject for name, each in known.items()} | new
    syllabus = Syllabus(subjects.values(), encoder, memory.config_for(decoder, layers))
    syllabus.check_facts()
    if problems := [*problems, *dict.fromkeys(syllabus.problems)]:
        raise ValueError("nothing was taught, because:\n  " + "\n  ".join(problems))

    with evaluating(model), contextlib.ExitStack() as undo:
        if hooks.is_watched(model):
            undo.enter_context(hooks.disable_engram(model))
        pupil = Pupil(model, [decoder.blocks[each] for each in syllabus.config.layer_ids])
        course = Course(pupil, syllabus, _vectors(syllabus, known).to(pupil.device), steps)
        missed = course.teach(list(new))
    if spoilt := [name for name in missed if name not in new]:
        raise ValueError(
            f"nothing was taught, because facts about {spoilt} name a new subject, and could not be learnt again "
            "beside it. More steps may help."
        )
    if missed:  # first, because a filter may make it an error
        warnings.warn(f"not every fact about {missed} was learnt. More steps may help.", stacklevel=4)
    memory.install(model, decoder, syllabus, course.vectors)
    return model


@torch.inference_mode(False)
def forget(model: Model, tokenizer: Any, subjects: Iterable[str]) -> Model:
    """Erase what `teach` taught about `subjects`, in place, and return the model."""
    names: Any = list(subjects) if isinstance(subjects, Iterable) and not isinstance(subjects, str) else None
    if not are_strings(names):
        raise TypeError(f"subjects must be a list of strings, but got {subjects!r}")
    encoder, layers = Encoder(tokenizer, find_model(model).config), find_layers(model)
    if not layers:
        raise ValueError("model must have a memory from teach, but has none")
    names, known = dict.fromkeys(name.strip() for name in names), memory.knowledge_of(layers, encoder)
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"subjects must have been taught, and be spelt as they were then, but got {unknown}")
    decoder, kept = adding.decoder_to_replace_in(model), (known[name].subject for name in known if name not in names)
    syllabus = Syllabus(kept, encoder, memory.config_for(decoder, layers))
    if syllabus.problems:  # release 3 took subjects of any length
        raise ValueError("nothing was forgotten. Forget these subjects too:\n  " + "\n  ".join(syllabus.problems))
    memory.install(model, decoder, syllabus, _vectors(syllabus, known))
    return model


def taught(model: Any) -> dict[str, list[tuple[str, str]]]:
    """Each subject that `model` was taught, with its prompts and their answers."""
    return {subject.name: list(subject.facts) for subject in memory.subjects_of(find_layers(model))}


def _vectors(syllabus: Syllabus, known: Mapping[str, memory.Known]) -> Tensor:
    """`[rows, blocks, D]`. A new subject's are zero."""
    dtype = next((torch.promote_types(each.vectors.dtype, torch.float32) for each in known.values()), torch.float32)
    shape = len(syllabus.rows) + 1, len(syllabus.config.layer_ids), syllabus.config.hidden_size
    vectors = torch.zeros(shape, dtype=dtype, device="cpu")
    for name in known.keys() & syllabus.rows.keys():
        vectors[syllabus.rows[name]] = known[name].vectors
    return vectors
