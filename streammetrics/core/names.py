"""When two names of a column or a field are the same."""

import re
import unicodedata
from functools import lru_cache

_PUNCTUATION = re.compile(r"[\W_]+")


@lru_cache(1 << 10)  # each of many files has the same header
def normalize_name(name: str) -> str:
    """A name without the case, spacing and punctuation that people vary.

    >>> normalize_name(" Y True ") == normalize_name("y_true")
    True
    """
    folded = unicodedata.normalize("NFKC", name).casefold()
    return _PUNCTUATION.sub("", folded) or folded.strip()
