"""Where a chat template puts the answers.

Few templates mark them, and many write a turn differently once it is no longer the last. So the
chat is written again with a placeholder for one answer, and the answer is what differs.
"""

import datetime
import functools
import operator
import re
from collections.abc import Sequence
from itertools import compress, count
from typing import Any

from zpp_train._cli.train.data.samples import Chat, Message

# A character for private use, which no template trims or escapes.
_PLACEHOLDER = "\U000f0000"
_DATE = datetime.datetime(2025, 1, 1)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
Span = tuple[int, int]


def written(chat: Chat, tokenizer: Any) -> tuple[str, list[Span]]:
    """The chat's text, and the characters of each answer, without the token that ends its turn."""
    if not tokenizer.chat_template:
        raise ValueError(f"{chat.place} is a chat, but the model has no chat template")

    def write(messages: list[Message], *, prompts: bool = False) -> str:
        try:
            template = _without_today(tokenizer.get_chat_template())
            options = {"add_generation_prompt": prompts, "chat_template": template}
            return str(tokenizer.apply_chat_template(messages, tokenize=False, **options))
        except Exception as error:
            raise ValueError(
                f"{chat.place} does not fit the model's chat template: {error}"
            ) from None

    text, spans = write(chat.messages), []
    for at, message in enumerate(chat.messages):
        if at not in chat.answers and message["content"].strip() in text:
            continue
        earlier, later = chat.messages[:at], chat.messages[at + 1 :]
        kept = {"role": message["role"]} if at in chat.answers else message
        other = write([*earlier, kept | {"content": _PLACEHOLDER}, *later])
        start = shared_length(text, other)
        if (mark := other.find(_PLACEHOLDER, start)) < 0:
            raise ValueError(
                f"the model's chat template leaves out message {at + 1} of {chat.place}, "
                f"whose role is {message['role']!r}"
            )
        if at not in chat.answers:  # The template has rewritten this message, but not dropped it.
            continue
        end = len(text) - shared_length(text[start:][::-1], other[:mark:-1])
        # The model must write all that follows the prompt for an answer, such as an empty thought.
        prompt = write(earlier, prompts=True) if earlier else text
        if len(prompt) < start and text.startswith(prompt) and prompt != write(earlier):
            start = len(prompt)
        spans.append((start, end))
    return text, spans


@functools.cache
def _without_today(template: str) -> str:
    """Some templates write the date, which would give each day's run and node other tokens."""
    return _TODAY.sub(lambda call: repr(_DATE.strftime(call[2])), template)


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    """The length of the longest common prefix."""
    differences = compress(count(), map(operator.ne, first, second))
    return next(differences, min(len(first), len(second)))
