"""The settings by which one source's files are read."""

import dataclasses
from typing import Self

from jaxattn.config.data import READING_KEYS, DataConfig, Format

# Raise this whenever a file may give other documents than it did, or be refused. What the cache remembers of a file
# without reading it is kept under this number.
READING_VERSION = 2


def section_of(key: str) -> str:
    """Returns the section of a source's key: `data.mix.web` for `data.mix.web.test`, and `data` for `--data`."""
    return key.rpartition(".")[0] if key.startswith("data.") else "data"


@dataclasses.dataclass(frozen=True)
class Reading:
    """Holds the reading keys of one source, which `DataConfig` describes.

    Attributes:
        section: Where the user sets this source's `format`, `text_field` and `encoding`: `data`, or `data.mix.NAME`.
    """

    format: Format | None
    text_field: str | None
    separator: str | None
    encoding: str
    bin_dtype: str
    section: str = "data"

    @classmethod
    def of(cls, key: str, config: DataConfig) -> Self:
        """Returns how the source under `key`, such as `data.mix.web.source`, is read."""
        return cls(**config.model_dump(include=set(READING_KEYS)), section=section_of(key))

    @property
    def field(self) -> str:
        """Returns the dotted path at which a record has its text."""
        return self.text_field or "text"

    def with_field(self, text_field: str | None) -> Self:
        return dataclasses.replace(self, text_field=text_field)

    @property
    def identity(self) -> str:
        """Returns a string that is equal for two readings that find the same documents in any file."""
        return repr([READING_VERSION, *(getattr(self, key) for key in READING_KEYS)])
