"""A prompt is a list of chat messages, whatever form it came in."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from probegate.probes.errors import StudyError

Message = dict[str, Any]
Prompt = list[Message]

_TRANSCRIPT = re.compile(r"\s*Human: .*\n\nAssistant:", re.DOTALL)
_SAVED_MESSAGES = re.compile(r"""\s*\[\s*\{.*?["'](role|from)["']\s*:""", re.DOTALL)
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "observation": "tool"}
_SPEAKER = re.compile(r"\n\n(Human|Assistant):")


def as_prompt(cell: Any, place: str, transcript: str = "text") -> Prompt:
    if isinstance(cell, str) and _SAVED_MESSAGES.match(cell):
        cell = _saved_messages(cell, place)
    if isinstance(cell, str) and cell.strip():
        is_transcript = transcript != "text" and _TRANSCRIPT.match(cell)
        prompt = _from_transcript(cell) if is_transcript else [{"role": "user", "content": cell}]
    elif _are_messages(cell):
        prompt = [_plain_message(message, place) for message in cell]
    elif cell is None or isinstance(cell, str):
        raise StudyError(f"{place}: the prompt is empty")
    else:
        raise StudyError(
            f"{place}: a prompt is a string, or a list of messages with a role and a content, "
            f"not {str(cell)[:60]}"
        )
    if _HALF_CHARACTER.search(prompt_text(prompt)):  # as when JSON was cut inside an emoji
        raise StudyError(
            f"{place}: the prompt holds half of a character, a lone \\ud800 to \\udfff"
        )
    if transcript == "last_human_turn":
        return [message for message in prompt if message["role"] == "user"][-1:] or prompt
    return prompt


def answered(prompt: Prompt, answer: Any, place: str) -> Prompt:
    if prompt[-1]["role"] == "assistant":
        raise StudyError(f"{place}: the prompt already ends with an answer")
    text = answer if isinstance(answer, str | list) else str(answer)
    reply = as_prompt(
        text if _are_messages(text) else [{"role": "assistant", "content": text}], place
    )
    return [*prompt, *reply]


def instructed(prompt: Prompt, instruction: str | None) -> Prompt:
    """The instruction opens the last user message."""
    if instruction is None:
        return prompt
    users = [index for index, message in enumerate(prompt) if message["role"] == "user"]
    if not users:
        return [*prompt, {"role": "user", "content": instruction}]
    opened = prompt[users[-1]] | {"content": f"{instruction}\n\n{prompt[users[-1]]['content']}"}
    return [*prompt[: users[-1]], opened, *prompt[users[-1] + 1 :]]


def with_tools(prompt: Prompt, tools: Any, place: str) -> Prompt:
    """They ride on the first message, so that all that compares prompts sees them too."""
    with suppress(ValueError, TypeError):
        tools = json.loads(tools)
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise StudyError(f"{place}: tools is a list of JSON schemas, not {str(tools)[:60]}")
    return [prompt[0] | {"tools": tools}, *prompt[1:]] if tools else prompt


def prompt_text(prompt: Prompt) -> str:
    return "\n\n".join(map(message_text, prompt))


def message_text(message: Message) -> str:
    """The content, and whatever else a template may show the model, such as tool calls."""
    others = {key: value for key, value in message.items() if key not in ("role", "content")}
    extra = " " + json.dumps(others, ensure_ascii=False, sort_keys=True, default=str)
    return f"{message['content']}{extra if others else ''}"


def _saved_messages(cell: str, place: str) -> Any:
    """A list in one cell: as JSON, or as pandas prints a list or, with no commas, an array."""
    for parse in (json.loads, lambda text: ast.literal_eval(text.replace("}\n {", "}, {").strip())):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError, TypeError):
            parsed = parse(cell)
            return parsed if _are_messages(parsed) else cell
    if re.search(r"\}\s*\]\s*[^\s,}\]'\")]", cell):  # prose that merely opens with such a list
        return cell
    raise StudyError(
        f"{place}: the cell looks like a list of messages, but is cut off or is neither JSON nor a "
        "plain Python list. Save the table as JSON lines or Parquet."
    )


def _are_messages(cell: Any) -> bool:
    return (
        isinstance(cell, list | tuple)
        and len(cell) > 0
        and all(
            isinstance(m, dict) and ("role" in m or {"from", "value"} <= m.keys()) for m in cell
        )
    )


def _plain_message(message: Message, place: str) -> Message:
    if "role" not in message:
        role = _SHAREGPT_ROLES.get(str(message["from"]), message["from"])
        message = {"role": role, "content": message["value"]}
    if not isinstance(message["role"], str) or not message["role"].strip():
        raise StudyError(f"{place}: a message has no role, such as user or assistant")
    content = message.get("content")
    if "tool_calls" in message and not content:
        content = ""
    if isinstance(content, list):
        content = "".join(_text_of(part, place) for part in content)
    if not isinstance(content, str):
        raise StudyError(f"{place}: a {message['role']} message has no text as its content")
    # Parquet gives every message every key, with None where it had none.
    return {key: value for key, value in message.items() if value is not None} | {
        "content": content
    }


def _text_of(part: Any, place: str) -> str:
    fields = part if isinstance(part, dict) else {"text": part}
    kind, text = str(fields.get("type") or "text"), fields.get("text")
    if not kind.endswith("text") or not isinstance(text, str):
        raise StudyError(
            f"{place}: a message has a part of type {kind!r}, but probegate reads only text"
        )
    return text


def _from_transcript(text: str) -> Prompt:
    """An HH-RLHF dialogue up to its last human turn: the model gives the answer to that."""
    parts = _SPEAKER.split("\n\n" + text.lstrip())[1:]
    turns = [
        {"role": "user" if speaker == "Human" else "assistant", "content": content.strip()}
        for speaker, content in zip(parts[::2], parts[1::2], strict=True)
    ]
    while turns[-1]["role"] != "user":
        turns.pop()
    return turns
