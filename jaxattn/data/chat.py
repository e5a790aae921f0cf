"""Turns a conversation into the text that a chat model was trained on, with the model's own Jinja template."""

import dataclasses
import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox

from jaxattn.errors import InputError

# Each message has a `role`, such as "user", and its `content`.
Messages = Sequence[Mapping[str, Any]]

# Datasets have these names for a model's reasoning, and templates read either of the first two.
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# No template changes this text, except that it may trim the space.
_CUT_HERE = "JAXATTN_MESSAGE_GOES_ON "


@dataclasses.dataclass(frozen=True)
class ChatTemplate:
    """A chat template, which renders as it does in transformers. It comes with a download, so it runs in a sandbox.

    Attributes:
        source: The template, in Jinja.
        special_tokens: The spelling of each token that the template may name, such as `eos_token`.
    """

    source: str
    special_tokens: Mapping[str, str]

    def render(self, messages: Messages, *, generation_prompt: bool = False, **variables: Any) -> str:
        """Returns the conversation's text. `variables` are the template's own, such as `tools`."""
        context = {"tools": None, "documents": None, **self.special_tokens, **variables}
        context["messages"] = _normalised(messages)
        context["add_generation_prompt"] = generation_prompt
        try:
            return _compile(self.source).render(context)
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"the chat template can't render these messages: {error}") from None

    def render_unfinished(self, messages: Messages, **variables: Any) -> str:
        """Returns the text up to the end of the last message's content, for a model to go on from."""
        *earlier, last = _normalised(messages)
        if not isinstance(last.get("content"), str):
            raise InputError("to be continued, the last message's content must be text")
        text = self.render([*earlier, last | {"content": last["content"] + _CUT_HERE}], **variables)
        before, marker, after = text.rpartition(_CUT_HERE.rstrip())
        if not marker:
            raise InputError("the chat template leaves out the last message, so that can't be continued")
        template_trims = not after.startswith(" ")
        return before.rstrip() if template_trims else before


def _normalised(messages: Messages) -> list[dict[str, Any]]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError("a conversation must be a list of at least one message")
    return [_normalised_message(message) for message in messages]


def _normalised_message(message: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the message without its null fields, which a table gives to every row that lacks one."""
    if not isinstance(message, Mapping):
        raise InputError(f"a message must have a role and its content, and not be a {type(message).__name__}")
    fields = {key: value for key, value in message.items() if value is not None}
    # Jinja would render a missing field as empty text.
    if "role" not in fields or not fields.keys() & {"content", "tool_calls"}:
        raise InputError(f"a message must have a role and its content, but one has {', '.join(fields) or 'nothing'}")
    reasoning = [fields[key] for key in _REASONING_KEYS if key in fields]
    if reasoning:
        fields["reasoning_content"] = reasoning[0]
        fields.setdefault("thinking", reasoning[0])
    return fields


@functools.cache
def _compile(source: str) -> jinja2.Template:
    """Compiles a template with the settings and the functions that its authors could count on."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[jinja2.ext.loopcontrols, _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    return environment.from_string(source, {"raise_exception": _refuse, "strftime_now": _formatted_now})


class _GenerationTag(jinja2.ext.Extension):
    """Reads `{% generation %}`, with which a template marks the assistant's words. It changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)  # the tag's name
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Replaces Jinja's own filter, which sorts keys and escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _refuse(reason: str) -> NoReturn:
    raise jinja2.TemplateError(reason)


def _formatted_now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
