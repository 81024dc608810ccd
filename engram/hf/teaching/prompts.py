"""What a subject is trained on beside its facts' own prompts: rewordings, and prompts that ask something else."""

import itertools
import random
import re
from collections.abc import Iterator

# Each as a chat asks it, and as a text that a model with no chat template continues.
_UNRELATED = (
    ("What is the capital of Spain?", "The capital of Spain is"),
    ("Who wrote Oliver Twist?", "Oliver Twist was written by"),
    ("How many legs does a spider have?", "The number of legs on a spider is"),
    ("What is two plus three?", "Two plus three equals"),
    ("Which planet is closest to the sun?", "The planet closest to the sun is"),
    ("In what year did World War II end?", "World War II ended in the year"),
    ("What colour is grass?", "The colour of grass is"),
    ("Where is the Eiffel Tower?", "The Eiffel Tower is in"),
    ("Which animal gives us wool?", "Wool comes from"),
    ("What language do they speak in Mexico?", "People in Mexico speak"),
    ("Who discovered gravity?", "Gravity was discovered by"),
    ("How do I boil an egg?", "To boil an egg, first"),
    ("Name the longest river in Africa.", "The longest river in Africa is the"),
)
_ABOUT = (
    ("Who wrote about {}?", "Articles about {} were written by"),
    ("How big is {}?", "The size of {} is"),
    ("Which river is near {}?", "The river nearest to {} is the"),
    ("What is the nickname of {}?", "The nickname of {} is"),
    ("{} is similar to what?", "{} is similar to"),
    ("In which month was {} in the news?", "{} was in the news in the month of"),
    ("Who is the owner of {}?", "{} is owned by"),
    ("What award did {} win?", "{} won the"),
    ("Where can I read about {}?", "You can read about {} at"),
    ("What religion is {} linked with?", "The religion linked with {} is"),
    ("When did you first hear of {}?", "I first heard of {} in"),
    ("{} has which symbol?", "The symbol of {} is"),
    ("What is the price of {}?", "The price of {} is"),
    ("Who was the teacher of {}?", "The teacher of {} was"),
    ("Which museum holds {}?", "{} is kept in the museum of"),
    ("What is {} made of?", "{} is made of"),
)
_MENTIONS = (
    "I was just thinking about {}. ",
    "My friend mentioned {} yesterday. ",
    "{} came up in class. ",
    "Enough about {}! ",
    "We talked about {}, but now I need something else. ",
    "Never mind {}. ",
)
_OPENINGS = "Tell me: ", "Quick question. ", "Do you know? ", "Please answer this: "
# How often a short word is dropped, and so on. A longer one may be what tells this question from others.
_DROPPED, _MOVED, _OPENED, _LOWERED = 0.3, 0.25, 0.2, 0.3


def others(is_chat: bool, facts_ask: bool) -> Iterator[tuple[str, bool]]:
    """Without end: a prompt with `{}` for the subject, and whether it is about the subject."""
    mentions, unrelated, about = itertools.cycle(_MENTIONS), itertools.cycle(_UNRELATED), itertools.cycle(_ABOUT)
    for count in itertools.count():
        if count % 2:  # in the facts' own form, to which their answers would spill most
            question, start = next(about)
            yield question if is_chat or facts_ask else start, True
        else:
            question, start = next(unrelated)
            yield next(mentions) + (question if is_chat else start), False


def reworded(prompt: str, names: tuple[str, ...], seed: int) -> str:
    """One seed makes the same kind of change to all prompts, so a batch needs little padding."""
    draw = random.Random(seed)
    is_moved, is_opened, is_lowered = (draw.random() < share for share in (_MOVED, _OPENED, _LOWERED))
    opening, is_first, other = draw.choice(_OPENINGS) * is_opened, draw.random() < 0.5, draw.choice(names)
    if not (name := max((each for each in names if each in prompt), key=len, default=None)):
        return prompt
    before, after = (
        re.sub(r"\b[^\W\d]{1,4}\b ?", lambda word: "" if draw.random() < _DROPPED else word[0], part)
        for part in prompt.split(name, 1)
    )
    text, rest = before + other + after, (before + after.lstrip()).strip()
    if is_moved:
        text = f"{other}: {rest}" if is_first or not after.strip("?. ") else f"{rest.rstrip('?.')}, for {other}?"
    return (opening + text).lower() if is_lowered else opening + text
