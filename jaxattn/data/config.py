"""The `data` section of a config."""

import io

from pydantic import Field, field_validator

from jaxattn.schema import Section

STANDARD_LIBRARY = "python-stdlib"


class DataConfig(Section):
    source: str = Field(STANDARD_LIBRARY, min_length=1)
    validation: str | None = Field(None, min_length=1)
    test: str | None = Field(None, min_length=1)
    held_out: float = Field(0.02, gt=0, le=0.1)  # the share of `source` for each of the two, if neither is given
    tokenizer: str = "bytes"
    text_field: str = "text"
    encoding: str = "utf-8"
    cache_dir: str | None = None

    @field_validator("encoding")
    @classmethod
    def _is_a_text_encoding(cls, encoding: str) -> str:
        try:
            io.TextIOWrapper(io.BytesIO(), encoding)
        except LookupError:
            raise ValueError(f"{encoding!r} is not a text encoding, as utf-8, utf-16 and cp1252 are") from None
        return encoding
