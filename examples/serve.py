"""Train the small transformer of train_transformer.py, and serve it with continuous batching and a draft.

Every step has the same shapes, as a captured graph needs. The served bytes are then checked against plain decoding.

python examples/serve.py
"""

import argparse
import itertools
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from train_transformer import BLOCKS, CONTEXT, HEADS, MEMORY, WIDTH, Transformer, read_text, split_text, train

SLOTS = 4
CHUNK = 8  # the most tokens that a request has in one step
GUESSES = 4  # how many bytes the draft proposes
ROUNDING = 1e-4  # between logits that count as a tie


@dataclass
class Request:
    text: list[int]  # the prompt, and what has been generated
    prompt_length: int
    length: int  # at which it ends
    cached: int = 0  # how much of `text` the model has taken in


class Draft:
    """Guesses the byte that most often followed the last three in the training text."""

    def __init__(self, text: bytes) -> None:
        self._followers: dict[bytes, Counter[int]] = defaultdict(Counter)
        for end in range(3, len(text)):
            self._followers[text[end - 3 : end]][text[end]] += 1

    def guess(self, text: list[int], count: int) -> list[int]:
        text = text[-3:]
        for _ in range(count):
            followers = self._followers[bytes(text[-3:])]
            text.append(max(followers, key=followers.__getitem__, default=ord(" ")))
        return text[3:]


class Engine:
    """The model on flat batches. Attention needs no rollback: a rejected token's keys are simply written over."""

    def __init__(self, model: Transformer, device: torch.device) -> None:
        self.model, self.device = model, device
        self.pool = model.memory.new_pool(SLOTS, max_draft=CHUNK)
        # One more slot, for the keys and values of padding.
        self.cache = torch.zeros(BLOCKS, 2, SLOTS + 1, HEADS, CONTEXT, WIDTH // HEADS, device=device)

    def tensor(self, values: list[int]) -> Tensor:
        return torch.tensor(values, device=self.device)

    def logits(self, ids: Tensor, positions: Tensor, owners: Tensor, slots: Tensor, cu_seqlens: Tensor) -> Tensor:
        """`owners` has each token's slot."""
        model, sees = self.model, torch.arange(CONTEXT, device=self.device) <= positions[:, None, None, None]
        x = model.bytes(ids) + model.positions(positions)
        for layer_id, (block, (keys, values)) in enumerate(zip(model.blocks, self.cache, strict=True)):
            if layer_id == model.memory.layer_id:
                x = model.memory.step(x, ids, self.pool, slots, cu_seqlens, commit=False)
            q, k, v = block.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(1)
            keys[owners, :, positions], values[owners, :, positions] = k, v
            x = x + block.mix(
                F.scaled_dot_product_attention(q[:, :, None], keys[owners], values[owners], sees).flatten(1)
            )
            x = x + block.mlp(x)
        return model.head(x)

    def step(self, running: dict[int, Request], draft: Draft) -> int:
        """Give each request a chunk of its prompt, or its last byte and a draft. Return how many guesses were right."""
        ids, positions, owners, cu_seqlens = [], [], [], [0]
        for slot, request in running.items():
            new = request.text[request.cached :][:CHUNK]
            if request.cached + len(new) == len(request.text):
                new += draft.guess(request.text, min(GUESSES, CHUNK - len(new), request.length - len(request.text) - 1))
            ids += new
            positions += range(request.cached, request.cached + len(new))
            owners += [slot] * len(new)
            cu_seqlens.append(len(ids))
        idle, spare = SLOTS - len(running), SLOTS * CHUNK - len(ids)
        slots = self.tensor([*running] + [-1] * idle)
        tokens = map(self.tensor, (ids + [0] * spare, positions + [0] * spare, owners + [SLOTS] * spare))
        chosen = self.logits(*tokens, slots, self.tensor(cu_seqlens + [len(ids)] * idle)).argmax(-1).tolist()

        accepted, right = [], 0
        for request, (start, end) in zip(running.values(), itertools.pairwise(cu_seqlens), strict=True):
            known = stop = min(start + len(request.text) - request.cached, end)
            while stop < end and ids[stop] == chosen[stop - 1]:
                stop += 1
            request.cached += stop - start
            if request.cached >= len(request.text):
                request.text += chosen[known - 1 : stop]
            accepted.append(stop - start)
            right += stop - known
        self.pool.commit(slots, self.tensor(accepted + [0] * idle))
        return right


def serve(engine: Engine, requests: list[Request], draft: Draft) -> None:
    waiting, running, steps, right = deque(requests), dict[int, Request](), 0, 0
    while waiting or running:
        for slot in range(SLOTS):
            if waiting and slot not in running:
                running[slot] = waiting.popleft()
                engine.pool.reset(engine.tensor([slot]))
        right += engine.step(running, draft)
        running, steps = {slot: each for slot, each in running.items() if len(each.text) < each.length}, steps + 1
    generated = sum(each.length - each.prompt_length for each in requests)
    print(f"\n{len(requests)} requests in {SLOTS} slots: {generated} bytes in {steps} steps, {right} of them guessed.")


def agrees_with_plain_decoding(model: Transformer, request: Request, device: torch.device) -> bool:
    """Plain decoding calls the whole model on all the text so far, for each byte."""
    text = torch.tensor([request.text], device=device)
    for end in range(request.prompt_length, request.length):
        logits = model(text[:, :end])[0, -1]
        if logits[text[0, end]] < logits.max() - ROUNDING:
            return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=400, help="of training (default: %(default)s)")
    parser.add_argument("--requests", type=int, default=12, help="(default: %(default)s)")
    args = parser.parse_args()
    if min(args.steps, args.requests) < 1:
        parser.error(f"--steps and --requests must be at least 1, got {args.steps} and {args.requests}")

    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    torch.manual_seed(0)
    model, (seen, text) = Transformer(MEMORY).to(device), split_text(read_text(None))
    train(model, seen.to(device), args.steps, "training")
    requests = []
    for _ in range(args.requests):
        start, prompt, more = (int(torch.randint(*span, ())) for span in ((0, len(text) - 32), (3, 32), (8, 32)))
        requests.append(Request(text[start : start + prompt].tolist(), prompt, prompt + more))
    with torch.inference_mode():
        serve(Engine(model, device), requests, Draft(seen.numpy().tobytes()))
        for each in requests:
            print(f"{bytes(each.text[: each.prompt_length])!r:>44} {bytes(each.text[each.prompt_length :])!r}")
            if not agrees_with_plain_decoding(model, each, device):
                raise SystemExit("Plain decoding gives other bytes.")
    print("Plain decoding gives the same bytes.")


if __name__ == "__main__":
    main()
