"""`teach` and `forget`.

What a subject knows is one vector, added to the residual stream at the subject's last token. It is stored in the rows
of the n-gram that ends there, for each spelling. The table's spare rows, which no hash reaches, list who owns which.
"""

import copy
import dataclasses
import inspect
import itertools
import json
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from engram import validation
from engram.config import EngramConfig
from engram.hf.adding import Model, add_engram, remove_engram
from engram.hf.decoder import embedding_weight, find_cache, find_decoder, find_model
from engram.hf.history import EngramHistory, cache_problem
from engram.hf.hooks import find_state
from engram.hf.weights import find_layers
from engram.modules.layer import Engram, resident_table

_LAYOUT: Any = {"max_ngram": 5, "heads_per_ngram": 16, "head_dim": 32, "min_heads": 10, "conv_kernel_size": 0}
_FULLEST = 0.05  # of a head's rows. A stray n-gram then finds 10 of 16 written less than once in a billion times.
_ROWS_PER_SUBJECT, _FEWEST_ROWS = 80, 8192
_RATE = 0.5  # Adam's, relative to the size of the residual stream
_BATCH = 16  # facts, unless one subject has more
_NO_LABEL = -100

Tokens = tuple[int, ...]
Lessons = dict[str, list[tuple[Tokens, Tokens]]]  # each subject's prompts and answers
Owners = dict[str, list[int]]  # each subject's rows


@torch.inference_mode(False)
@torch.enable_grad()
def teach(model: Model, tokenizer: Any, facts: Iterable[tuple[str, str, str]], *, steps: int = 30) -> Model:
    """Teach each `(subject, prompt, answer)` of `facts`, in place, and return the model.

    Text without a taught subject's n-gram keeps the base's logits. A subject that was taught before loses what it knew.
    A model without a memory gets a table-only one, which freezes the base. On an error it knows what it knew before.
    """
    validation.check_count("steps", steps, 2**31)
    lessons = _read_lessons(facts, tokenizer, len(embedding_weight(find_model(model))))
    layers = find_layers(model)
    is_new = not any(resident_table(layer).weight.any() or layer.config.bias for layer in layers)
    known = {} if is_new else _read_owners(layers)
    ngrams = _own_ngrams(tokenizer, lessons, known)
    layer = _add_memory(model, layers, len(lessons)) if is_new else layers[0]
    owners = {subject: rows for subject, rows in known.items() if subject not in lessons}
    places = _claim_rows(layer, ngrams, owners)

    table, stale = layer.table.weight.detach(), [row for subject in lessons for row in known.get(subject, ())]
    touched = [*stale, *(row for subject in lessons for row in owners[subject])]
    before, modes = table[touched], {module: module.training for module in model.modules()}
    batches = list(_batches(lessons, ngrams))
    try:
        table[stale] = 0
        model.eval()
        with tqdm(desc="teaching", total=len(batches) * steps, leave=False, disable=None) as bar:
            for batch in batches:
                _learn(model, layer, batch, [places[subject] for subject in batch], steps, bar)
        # Only now, because a fact may name a subject of a later batch.
        missed = [subject for batch in batches for subject in _missed(model, batch)]
        _write_owners(layer, owners)
    except BaseException:
        table[touched] = before
        raise
    finally:
        for module, training in modes.items():
            module.training = training
    find_state(model).tokenizer = tokenizer  # which goes into every save
    if missed:
        warnings.warn(f"not every fact about {missed} was learnt. More steps may help.", stacklevel=4)
    return model


def forget(model: Model, tokenizer: Any, subjects: Iterable[str]) -> Model:
    """Erase what `teach` taught about `subjects`, in place, and return the model.

    The table lists each subject's rows, so the result doesn't depend on `tokenizer`.
    """
    names = list(subjects) if isinstance(subjects, Iterable) and not isinstance(subjects, str) else None
    if names is None or not all(isinstance(name, str) for name in names):
        raise TypeError(f"subjects must be a list of strings, but got {subjects!r}")
    names, layers = [name.strip() for name in names], find_layers(model)
    owners = _read_owners(layers)
    if unknown := [name for name in names if name not in owners]:
        raise ValueError(f"subjects must have been taught, and be spelt as they were then, but got {unknown}")
    layers[0].table.weight.detach()[[row for name in set(names) for row in owners.pop(name)]] = 0
    _write_owners(layers[0], owners)
    return model


def _read_lessons(facts: Any, tokenizer: Any, vocab_size: int) -> Lessons:
    if not hasattr(tokenizer, "encode") or not hasattr(tokenizer, "chat_template"):
        raise TypeError(f"tokenizer must be a transformers tokenizer, but got {type(tokenizer).__name__}")
    lessons: Lessons = {}
    answers: dict[str, str] = {}
    for fact in facts:
        if not (isinstance(fact, (tuple, list)) and len(fact) == 3 and all(isinstance(each, str) for each in fact)):
            raise TypeError(f"facts must each be three strings, (subject, prompt, answer), but got {fact!r}")
        subject, prompt, answer = fact[0].strip(), fact[1], fact[2].strip()
        if not (subject and answer):
            raise ValueError(f"facts must each have a subject and an answer, but got {fact!r}")
        if subject not in prompt:
            raise ValueError(f"the subject {subject!r} must stand in its prompt, but got {prompt!r}")
        if answers.setdefault(prompt, answer) != answer:
            raise ValueError(f"{prompt!r} must have one answer, but got {answers[prompt]!r} and {answer!r}")
        lesson = _encode(tokenizer, prompt, answer)
        if max(lesson[0] + lesson[1]) >= vocab_size:
            raise ValueError(f"tokenizer must be the model's, but gives {fact!r} ids beyond its {vocab_size} tokens")
        lessons.setdefault(subject, []).append(lesson)
    if not lessons:
        raise ValueError("facts must hold at least one (subject, prompt, answer), but got none")
    return lessons


def _encode(tokenizer: Any, prompt: str, answer: str) -> tuple[Tokens, Tokens]:
    """A chat's answer includes the end of its turn."""
    if is_chat := bool(tokenizer.chat_template):
        turns = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        prompt = tokenizer.apply_chat_template(turns[:1], add_generation_prompt=True, tokenize=False)
        whole = tokenizer.apply_chat_template(turns, tokenize=False).rstrip()
        answer = whole[len(prompt) :] if whole.startswith(prompt) else whole[whole.rfind(answer) :]
    elif not prompt[-1].isspace():
        answer = f" {answer}"
    ids = tuple(tokenizer.encode(prompt, add_special_tokens=not is_chat))
    start, whole = _tokens(tokenizer, prompt), _tokens(tokenizer, prompt + answer)
    return ids, whole[len(start) :] if whole[: len(start)] == start else _tokens(tokenizer, answer)


def _tokens(tokenizer: Any, text: str, after: str = "") -> Tokens:
    """Those of `text` where it follows `after`."""
    start, whole = (tokenizer.encode(each, add_special_tokens=False) for each in (after, after + text))
    return tuple(token for i, token in enumerate(whole) if whole[: i + 1] != start[: i + 1])


def _windows(tokens: Tokens, size: int) -> list[Tokens]:
    return [tokens[start : start + size] for start in range(len(tokens) - size + 1)]


def _own_ngrams(tokenizer: Any, lessons: Lessons, known: Owners) -> dict[str, list[Tokens]]:
    """For a subject's spellings, after a space and after a line break: the last n-gram that no other subject has."""
    longest = _LAYOUT["max_ngram"]
    spellings = {name: {_tokens(tokenizer, name, after) for after in ("a ", "a\n")} for name in (*known, *lessons)}
    holders: dict[Tokens, set[str]] = {}
    for name, forms in spellings.items():
        for ngram in (each for form in forms for size in range(2, longest + 1) for each in _windows(form, size)):
            holders.setdefault(ngram, set()).add(name)

    found: dict[str, list[Tokens]] = {}
    for subject in lessons:
        for form in sorted(spellings[subject]):
            if len(form) < 2:
                raise ValueError(f"the subject {subject!r} must have two tokens or more. Add a word next to it.")
            windows = _windows(form, min(len(form), longest))
            if not (own := [each for each in windows if holders[each] == {subject}]):
                others = sorted(holders[windows[-1]] - {subject})
                raise ValueError(f"the subject {subject!r} has no n-gram of its own: it shares them with {others}")
            found.setdefault(subject, []).append(own[-1])
        for prompt, _ in lessons[subject]:
            if not _tokens_after(prompt, found[subject]):
                raise ValueError(
                    f"the subject {subject!r} must stand in its prompt as whole tokens, but merges with its neighbours "
                    f"in {tokenizer.decode(prompt)!r}. Use whole words, with no punctuation at either end."
                )
    return found


def _tokens_after(tokens: Tokens, ngrams: list[Tokens]) -> int:
    """How many of `tokens` are left when the first of `ngrams` ends, its last one included. 0 if they hold none."""
    ends = (end for end in range(len(tokens)) for each in ngrams if tokens[: end + 1][-len(each) :] == each)
    return len(tokens) - next(ends, len(tokens))


def _add_memory(model: nn.Module, empty: list[Engram], subjects: int) -> Engram:
    """In place of an empty one, whose first block and size it keeps."""
    decoder = find_decoder(remove_engram(model) if empty else model)
    block = empty[0].layer_id if empty else len(decoder.blocks) // 3
    rows = max(_ROWS_PER_SUBJECT * subjects, empty[0].config.rows_per_head if empty else _FEWEST_ROWS)
    *streams, width = decoder.token_shape
    config = EngramConfig(width, decoder.vocab_size, math.prod(streams), (block,), rows_per_head=rows, **_LAYOUT)
    with_spare_rows = Engram(config, block, device="meta").hasher.rows + rows
    add_engram(model, dataclasses.replace(config, rows_multiple=with_spare_rows, sparse=True), table_only=True)
    (layer,) = find_layers(model)
    # Keys of zero hold the gate still, and with one matrix for all orders a vector means the same in each spelling.
    values = torch.empty(width, config.heads_per_ngram * config.head_dim, dtype=torch.float32, device="cpu")
    nn.init.orthogonal_(values, generator=torch.Generator().manual_seed(0))
    layer.projection.weight.detach().zero_()[-width:] = values.repeat(1, config.max_ngram - 1)
    return layer


def _read_owners(layers: list[Engram]) -> Owners:
    if len(layers) != 1 or any(getattr(layers[0].config, key) != value for key, value in _LAYOUT.items()):
        found = "another. Call remove_engram first." if layers else "none"
        raise ValueError(f"model must have a memory from teach, but has {found}")
    codes = 256 * resident_table(layers[0]).weight.detach()[layers[0].hasher.rows :].flatten()
    try:
        return json.loads(bytes(codes[codes != 0].byte().tolist()) or "{}")
    except ValueError:
        raise ValueError("the table's list of subjects was damaged, as by weight decay or averaging") from None


def _write_owners(layer: Engram, owners: Owners) -> None:
    """As JSON in ASCII, in 256ths: any float of 16 bits holds those, and they don't set a quantised table's scale."""
    text = json.dumps(owners).encode() if owners else b""
    layer.table.weight.detach()[layer.hasher.rows :].view(-1).zero_()[: len(text)] = torch.tensor(list(text)) / 256


def _claim_rows(layer: Engram, ngrams: dict[str, list[Tokens]], owners: Owners) -> dict[str, dict[int, int]]:
    """Add the subjects to `owners`. Returns each one's rows, with the head of each. A row that is taken stays so."""
    config, places = layer.config, {}
    taken, has_room = {row for rows in owners.values() for row in rows}, True
    for subject, own in ngrams.items():
        heads: dict[int, int] = {}
        for ngram in own:
            read = layer.hash(torch.tensor([ngram], device=layer.table.weight.device))[0, -1]
            rows = read.view(-1, config.heads_per_ngram)[len(ngram) - 2].tolist()
            free = {row: head for head, row in enumerate(rows) if row not in taken}
            heads, has_room = heads | free, has_room and len(free) >= config.min_heads
        places[subject], owners[subject] = heads, list(heads)
        taken.update(heads)
    load = torch.bucketize(torch.tensor(list(taken)), layer.hasher.offsets.cpu(), right=True).bincount().max()
    spare = layer.table.weight[layer.hasher.rows :].numel()
    if not has_room or load > _FULLEST * config.rows_per_head or len(json.dumps(owners)) > spare:
        raise ValueError(
            f"the memory has no room for {len(owners)} subjects. Forget some, or call remove_engram and teach all in "
            "one call, which sizes the table for them."
        )
    return places


def _batches(lessons: Lessons, ngrams: dict[str, list[Tokens]]) -> Iterator[Lessons]:
    """A step runs the tokens from the subject on, so subjects with as many of those go together."""

    def cost(subject: str) -> int:
        return max(_tokens_after(prompt + answer, ngrams[subject]) for prompt, answer in lessons[subject])

    batch: Lessons = {}
    for subject in sorted(lessons, key=cost):
        if batch and sum(map(len, batch.values())) + len(lessons[subject]) > _BATCH:
            yield batch
            batch = {}
        batch[subject] = lessons[subject]
    yield batch


def _learn(model: Any, layer: Engram, batch: Lessons, places: list[dict[int, int]], steps: int, bar: tqdm) -> None:
    """Train the subjects' vectors apart from the table, so that nothing of its size is needed, and then write them."""
    table, heads = layer.table.weight.detach(), layer.config.heads_per_ngram
    ids, mask, labels = _padded(model, batch)
    pupils = torch.tensor([i for i, each in enumerate(batch.values()) for _ in each], device=table.device)
    # Not zero, or `min_heads` would hide them.
    vectors = torch.full((len(batch) * heads, table.shape[1]), 1e-3, device=table.device, requires_grad=True)
    slots = torch.full((len(table),), -1, device=table.device)  # from a row of the table to one of `vectors`
    for i, place in enumerate(places):
        slots[list(place)] = i * heads + slots.new_tensor(list(place.values()))
    slot = slots[layer.hash(ids.to(table.device), token_mask=mask.to(table.device))]
    is_subject = (slot >= 0).sum(2) >= layer.config.min_heads
    first = int(is_subject.any(0).nonzero()[0])
    cache = _cache_of(model, ids[:, :first], mask[:, :first])
    start = 0 if cache is None else first
    slot, optimizer = slot[:, start:], torch.optim.Adam([vectors])

    def read_vectors(module: nn.Module, args: Any, stored: Tensor) -> Tensor:
        values = vectors[slot]  # a lesson that names another subject must not write to that one's rows
        values = torch.where((slot // heads == pupils.view(-1, 1, 1)).unsqueeze(3), values, values.detach())
        return torch.where((slot >= 0).unsqueeze(3), values.to(stored.dtype), stored.detach())

    def set_rate(module: nn.Module, args: Any) -> None:
        size = args[0].detach()[is_subject[:, start:]].flatten(1).float().norm(dim=1).median()
        optimizer.param_groups[0]["lr"] = _RATE * float(size) / math.sqrt(heads * table.shape[1])

    with layer.table.register_forward_hook(read_vectors), layer.register_forward_pre_hook(set_rate):
        for _ in range(steps):
            logits = _run(model, ids, mask, start, labels.shape[1], copy.deepcopy(cache), cache is not None).logits
            logits = logits[:, -labels.shape[1] :].flatten(0, 1).float()
            loss = F.cross_entropy(logits, labels.flatten().to(logits.device), reduction="sum")
            (vectors.grad,) = torch.autograd.grad(loss, vectors)
            optimizer.step()
            bar.update()
    if not vectors.isfinite().all():
        raise RuntimeError(f"the model's gradients for {list(batch)} are not finite. Load it in fp32 or bf16.")
    table[slots >= 0] = vectors.detach()[slots[slots >= 0]].to(table.dtype)


@torch.no_grad()
def _missed(model: Any, batch: Lessons) -> Iterable[str]:
    """The subjects with an answer that greedy decoding would not give."""
    ids, mask, labels = _padded(model, batch)
    said = _run(model, ids, mask, 0, labels.shape[1], None, False).logits[:, -labels.shape[1] :].argmax(2).cpu()
    wrong = ((said != labels) & (labels != _NO_LABEL)).any(1)
    return dict.fromkeys(itertools.compress((subject for subject in batch for _ in batch[subject]), wrong))


def _padded(model: Any, batch: Lessons) -> tuple[Tensor, Tensor, Tensor]:
    """Ids, their mask and labels. The padding is on the left, so that only the last few tokens need logits."""
    lessons = [lesson for each in batch.values() for lesson in each]
    ids = pad_sequence([torch.tensor(prompt + answer[:-1]) for prompt, answer in lessons], True, -1, "left")
    labels = pad_sequence([torch.tensor(answer) for _, answer in lessons], True, _NO_LABEL, "left")
    ids = ids.to(embedding_weight(model).device)
    return ids.clamp(min=0), (ids >= 0).long(), labels


def _run(model: Any, ids: Tensor, mask: Tensor, start: int, logits: int, cache: Any, use_cache: bool) -> Any:
    positions = (mask.cumsum(1) - 1).clamp(min=0)
    last = torch.arange(-logits, 0)  # a count would give the head a strided input, which is far slower
    inputs = {"input_ids": ids[:, start:], "attention_mask": mask, "position_ids": positions[:, start:]}
    name = "cache" if "cache" in inspect.signature(find_model(model).forward).parameters else "past_key_values"
    return model(**inputs, **{name: cache}, use_cache=use_cache, logits_to_keep=last)


@torch.no_grad()
def _cache_of(model: Any, ids: Tensor, mask: Tensor) -> Any:
    """What comes before the subjects is run once. `None` for a recurrent state, which a step would write in place."""
    if cache_problem(find_model(model).config):
        return None
    cache = find_cache((), _run(model, ids, mask, 0, 1, None, True))
    plain = DynamicLayer, DynamicSlidingWindowLayer, EngramHistory
    return cache if cache is not None and all(type(each) in plain for each in cache.layers) else None
