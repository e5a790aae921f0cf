"""Gives a source's conversations the text that the model's chat template makes of them."""

import datetime
import functools
from collections.abc import Iterator

from jaxattn.data.readers import Document
from jaxattn.data.records import Conversation, no_chat_template
from jaxattn.data.sources import Part
from jaxattn.data.store import digest_of
from jaxattn.data.tokenizer import Tokenizer
from jaxattn.errors import InputError

# Some templates state today's date, and a run's tokens must be the same on any day. This is Llama 3's default.
_TODAY = datetime.datetime(2024, 7, 26)


def rendered(key: str, part: Part, tokenizer: Tokenizer) -> Part:
    """Returns the part with text in place of any conversations. Its digest then depends on the template too."""
    if not part.has_conversations:
        return part
    template = tokenizer.chat_template
    if template is None:
        raise no_chat_template(key)
    digest = digest_of(part.digest, template.source, repr(sorted(template.special_tokens.items())))
    documents = functools.partial(_documents, part, tokenizer)
    return part._replace(digest=digest, documents=documents, has_conversations=False)


def _documents(part: Part, tokenizer: Tokenizer) -> Iterator[Document]:
    for document in part.documents():
        yield (_text(chunk, tokenizer) if isinstance(chunk, Conversation) else str(chunk) for chunk in document)


def _text(conversation: Conversation, tokenizer: Tokenizer) -> str:
    try:
        return tokenizer.render_chat(conversation.messages, tools=conversation.tools, strftime_now=_TODAY.strftime)
    except InputError as error:
        raise InputError(f"{conversation.place}: {error}") from None
