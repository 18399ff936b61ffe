"""A tokenizer's chat template: it builds prompts and training targets, and parses replies.

The template is rendered with placeholders, never with users' text. Its output around the placeholders gives the
prompt, the start of a reply and the end token, so no model family needs code of its own.
"""

import bisect
import datetime
import functools
import itertools
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from ndg_rl.errors import InputError
from ndg_rl.models.pretrained import MAX_CHARACTERS_PER_TOKEN, sanitize_text
from ndg_rl.models.pretrained_source import summarize_error

FIRST_USER_TURN = "Start the conversation."
_CURRENT_DATE_CALL = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_FIXED_DATE = datetime.date(2025, 1, 1)
"""The fixed date that replaces the current date in templates, so that results are reproducible."""
_SYSTEM_PLACEHOLDER, _REPLY_PLACEHOLDER = "ndgplaceholdersystem", "ndgplaceholderreply"
_PLACEHOLDER_PATTERN = re.compile(r"ndgplaceholder(system|\d+)x")
_TAG_PATTERN = r"<[^<>\s]+>|\[[^\[\]\s]+\]"
_MARKUP_PATTERN = re.compile(r"[^\w\s].|.[^\w\s]")
_REASONING_TAG_PATTERN = re.compile(r"[<\[].*(think|thought|reason).*", re.IGNORECASE)
_BOUNDARY = "\ud800"
"""Marks a position that no token may span. Sanitized text cannot contain it."""


class Prompt(NamedTuple):
    text: str
    token_ids: list[int]


class _Layout(NamedTuple):
    """A rendered template, split at the reply."""

    prompt: str
    reply_prefix: str
    """Spaces before the reply. They belong to its first token."""
    reply_suffix: str


def get_control_tokens(tokenizer: Any) -> dict[int, str]:
    """Return by id the special tokens of `tokenizer`, and added tokens that are markup or tags such as `<think>`."""
    template_source = str(tokenizer.chat_template or "")
    return {
        token_id: text
        for token_id, token in tokenizer.added_tokens_decoder.items()
        for text in [token.content]
        if token.special
        or re.fullmatch(_TAG_PATTERN, text)
        or (text in template_source and _MARKUP_PATTERN.search(text))
    } | dict(zip(tokenizer.all_special_ids, tokenizer.all_special_tokens, strict=True))


class ChatTemplate:
    """The chat template of `tokenizer`. Without one, prompts are plain transcripts in which the model is speaker B.

    `prefill` is appended to every prompt that the template renders.
    """

    def __init__(self, tokenizer: Any, prefill: str = "") -> None:
        self.tokenizer, self.source, self._prefill = tokenizer, tokenizer.chat_template, prefill
        self._control_tokens = get_control_tokens(tokenizer)
        self._control_texts = tuple(filter(str.strip, self._control_tokens.values()))
        self._control_initials = {text[0] for text in self._control_texts}
        self._layouts: dict[tuple[bool, int], _Layout] = {}
        self._reply_layout = self._get_layout(False, 1)
        # Everything between the last turn and the reply, such as "<|end|><|start|>assistant<|message|>".
        self._reply_context = _PLACEHOLDER_PATTERN.split(self._reply_layout.prompt)[-1]

    def find_reasoning_blocks(self) -> dict[int, str]:
        """Return, by token id, an empty block for each reasoning tag that the prompt does not already close."""
        return {
            token_id: f"{tag}\n\n{closing_tag}\n\n"
            for token_id, tag in self._control_tokens.items()
            if self.source
            and _REASONING_TAG_PATTERN.fullmatch(tag)
            and (closing_tag := f"{tag[0]}/{tag[1:]}") in self._control_texts
            and closing_tag not in self._reply_context
        }

    def build_prompt(self, system_message: str, turns: Sequence[str], max_tokens: int) -> Prompt:
        """Return the prompt with `system_message` and as many of the latest `turns` as fit in `max_tokens`.

        If the last turn alone is too long, it is truncated from the left.
        """
        max_characters = max_tokens * MAX_CHARACTERS_PER_TOKEN
        if len(system_message) > max_characters:
            raise _create_length_error(system_message, max_tokens)
        system_message = sanitize_text(system_message).strip()
        lines, character_count = [], 0
        for turn in reversed(turns[-max_tokens:]):
            lines.append(_normalize_turn(turn[-max_characters:]))
            character_count += len(lines[-1])
            if character_count >= max_characters:
                break
        lines.reverse()
        if len((prompt := self._fill_layout(system_message, lines)).token_ids) <= max_tokens:
            return prompt

        def is_too_long(candidate_lines: Sequence[str]) -> bool:
            return len(self._fill_layout(system_message, candidate_lines).token_ids) > max_tokens

        if is_too_long([""]) or not lines:
            raise _create_length_error(system_message, max_tokens)
        # Odd counts begin with the other side's turn, as templates expect.
        turn_counts = range(1, len(lines) + 1, 2)
        if index := bisect.bisect(
            turn_counts, False, key=lambda turn_count: is_too_long(lines[-turn_count:])
        ):
            return self._fill_layout(system_message, lines[-turn_counts[index - 1] :])
        line = lines[-1]
        start_index = bisect.bisect(
            range(len(line)), False, key=lambda start_index: not is_too_long([line[start_index:]])
        )
        return self._fill_layout(system_message, [line[start_index:]])

    def encode_reply(self, text: str, end_tokens: Collection[int], max_tokens: int) -> list[int]:
        """Encode `text` as a reply, through the first of `end_tokens` after it, truncated to `max_tokens`."""
        layout = self._reply_layout
        line = self._escape_controls(_normalize_turn(text[: max_tokens * MAX_CHARACTERS_PER_TOKEN]))
        reply = layout.reply_prefix + line
        reply_ids = self._encode_text(reply, self._reply_context)
        token_ids = self._encode_text(reply + layout.reply_suffix, self._reply_context)
        for index, token_id in enumerate(token_ids):
            # The suffix can merge with the reply's last token, as in ".\n".
            if token_id in end_tokens and reply_ids[index : index + 1] != [token_id]:
                return token_ids[: index + 1][:max_tokens]
        eos_token_id = self.tokenizer.eos_token_id
        return (token_ids if eos_token_id is None else [*token_ids, eos_token_id])[:max_tokens]

    def decode_reply(self, token_ids: Sequence[int]) -> str:
        """Return the reply in `token_ids`: one line, after any reasoning and before any control token."""
        if token_ids and token_ids[-1] in self._control_tokens:
            token_ids = token_ids[:-1]
        text = self.tokenizer.decode(token_ids)
        if self._reply_header:
            text = text.rpartition(self._reply_header)[2]
        terminators = [self._control_tokens.get(token_id, "") for token_id in token_ids]
        for terminator in filter(None, (*terminators, self._plain_terminator)):
            text = text.partition(terminator)[0]
        return text.strip().partition("\n")[0].strip()

    @functools.cached_property
    def _reply_header(self) -> str:
        """The prompt from its last tag on, such as `</think>`. Text before a repeat of it is not the reply."""
        tag_offsets = [match.start() for match in re.finditer(_TAG_PATTERN, self._reply_context)]
        header = self._reply_context[tag_offsets[-1] :].strip() if tag_offsets else ""
        return "" if header in self._reply_layout.reply_suffix else header

    @functools.cached_property
    def _plain_terminator(self) -> str:
        """The string that ends a reply, if the template writes it in non-control tokens."""
        suffix = self._reply_layout.reply_suffix
        for terminator in ("\n", *self._control_texts):
            suffix = suffix.partition(terminator)[0]
        return suffix.strip()

    def _fill_layout(self, system_message: str, lines: Sequence[str]) -> Prompt:
        if self.source and len(lines) % 2 == 0:
            lines = [FIRST_USER_TURN, *lines]  # Many templates require that the user speaks first.
        text = _PLACEHOLDER_PATTERN.sub(
            lambda match: self._escape_controls(
                system_message if match[1] == "system" else lines[int(match[1])]
            ),
            self._get_layout(bool(system_message), len(lines)).prompt,
        )
        return Prompt(text.replace(_BOUNDARY, ""), self._encode_text(text))

    def _escape_controls(self, text: str) -> str:
        """Insert `_BOUNDARY` into each control token in `text`, so that it is tokenized as ordinary text."""
        if self._control_initials.isdisjoint(text):
            return text
        return "".join(
            character + _BOUNDARY
            if character in self._control_initials and text.startswith(self._control_texts, index)
            else character
            for index, character in enumerate(text)
        )

    def _encode_text(self, text: str, context: str | None = None) -> list[int]:
        """Return the token ids of `text` as the continuation of `context`, or as the start of a prompt if None."""
        encode = functools.partial(self.tokenizer.encode, add_special_tokens=False, verbose=False)
        first_segment, *later_segments = text.split(_BOUNDARY)
        token_ids = encode(first_segment, add_special_tokens=not self.source) if context is None else []
        prefixed_segments = [
            *([] if context is None else [(context, first_segment)]),
            *zip(itertools.repeat("\n"), later_segments),
        ]
        for prefix, segment in prefixed_segments:
            # Without a prefix, a segment would get the leading space that SentencePiece adds to a text.
            prefix_ids, joined_ids = encode(prefix), encode(prefix + segment)
            is_separable = joined_ids[: len(prefix_ids)] == prefix_ids
            token_ids += joined_ids[len(prefix_ids) :] if is_separable else encode(segment)
        return token_ids

    def _get_layout(self, has_system: bool, turn_count: int) -> _Layout:
        if (key := (has_system, turn_count)) not in self._layouts:
            system_message, turns = (
                f"{_SYSTEM_PLACEHOLDER}x" * has_system,
                [f"ndgplaceholder{index}x" for index in range(turn_count)],
            )
            self._layouts[key] = (self._derive_layout if self.source else _create_transcript)(
                system_message, turns
            )
        return self._layouts[key]

    def _derive_layout(self, system_message: str, turns: list[str]) -> _Layout:
        try:
            generation_prompt = self._render_dialogue(system_message, turns, add_generation_prompt=True)
        except InputError:
            if not system_message:
                raise
            # The template rejects or drops the system role.
            return self._derive_layout("", [f"{system_message}\n\n{turns[0]}", *turns[1:]])
        completed_prompt, _, suffix = self._render_dialogue(
            system_message, [*turns, _REPLY_PLACEHOLDER]
        ).partition(_REPLY_PLACEHOLDER)
        if not suffix.strip().startswith(self._control_texts):
            # Some templates have no end token: the next turn's header ends a reply.
            dialogue = self._render_dialogue(
                system_message, [*turns, _REPLY_PLACEHOLDER, "ndgplaceholdernext"]
            )
            suffix = dialogue.partition(_REPLY_PLACEHOLDER)[2].partition("ndgplaceholdernext")[0]
        prompt = _extend_to_reply(generation_prompt, completed_prompt) + self._prefill
        prompt_length = max(len(prompt.rstrip(" ")), len(generation_prompt))
        return _Layout(prompt[:prompt_length], prompt[prompt_length:], suffix)

    def _render_dialogue(
        self, system_message: str, turns: Sequence[str], add_generation_prompt: bool = False
    ) -> str:
        messages = [{"role": "system", "content": system_message}] * bool(system_message)
        messages += [
            {"role": role, "content": turn}
            for role, turn in zip(itertools.cycle(("user", "assistant")), turns)
        ]
        error_prefix = (
            f"The chat template of '{self.tokenizer.name_or_path}' cannot render a dialogue of text"
        )
        try:
            template_source = _CURRENT_DATE_CALL.sub(
                lambda date_match: repr(_FIXED_DATE.strftime(date_match[2])),
                self.tokenizer.get_chat_template(),
            )
            text: str = self.tokenizer.apply_chat_template(
                messages,
                chat_template=template_source,
                tokenize=False,
                add_generation_prompt=add_generation_prompt,
                enable_thinking=False,
            )
        except Exception as error:
            # A template is a program, and can raise any error.
            raise InputError(f"{error_prefix}: {summarize_error(error)}") from error
        if not all(message["content"] in text for message in messages):
            raise InputError(f"{error_prefix}: it drops or rewrites the content of messages.")
        return text


def _create_length_error(system_message: str, max_tokens: int) -> InputError:
    return InputError(
        f"The chat template and the brief or system message {system_message[:40]!r} leave no tokens for a turn "
        f"in a prompt of {max_tokens} tokens. Shorten the message, or lower the number of reply tokens."
    )


def _extend_to_reply(generation_prompt: str, completed_prompt: str) -> str:
    """Extend `generation_prompt` to where the reply's text starts, past any reasoning block or channel header.

    `completed_prompt` is the text that precedes the reply when the template renders a finished reply.
    """
    if completed_prompt.startswith(generation_prompt):
        return completed_prompt
    if open_tag := re.search(r"<(\w+)>(\s*)\Z", generation_prompt):
        closing_tag = f"</{open_tag[1]}>"
        if closing_tag in completed_prompt[open_tag.start() :]:
            return completed_prompt
        if generation_prompt[: open_tag.start()].rstrip() == completed_prompt.rstrip():
            # The template opens a reasoning block, and omits it from finished replies.
            return f"{generation_prompt}\n{closing_tag}\n\n"
    return generation_prompt


def _create_transcript(system_message: str, turns: list[str]) -> _Layout:
    lines = [f"{'BA'[(len(turns) - index) % 2]}: {turn}" for index, turn in enumerate(turns)]
    return _Layout("\n".join([*[system_message] * bool(system_message), *lines, "B:"]), " ", "\n")


def _normalize_turn(text: str) -> str:
    return " ".join(sanitize_text(text).split())
