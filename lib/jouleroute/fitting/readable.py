"""Which model can read a user's texts, and what to say of texts that it reads only in part."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache
from statistics import fmean
from typing import Any, NamedTuple

from jouleroute.backbones import sources
from jouleroute.backbones.tokenizing import unknown_share
from jouleroute.data.task import Rows, Task
from jouleroute.errors import JouleRouteError
from jouleroute.text import Text

DEFAULT = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SAMPLE = 2000
MOST_UNKNOWN = 0.25  # of the tokens of one text, or of all
MOST_UNREADABLE = 0.05  # of the texts
MOST_FOREIGN = 0.03  # of the texts; under 1% of English ones are taken for another language
NOTABLY_CUT = 0.01  # of the texts
_ENGLISH = ("en", "pcm", "zxx")  # Nigerian Pidgin is mostly English words, and zxx is no language


class Choice(NamedTuple):
    """A model, and a sentence that names it and says why it was taken."""

    model: str
    reason: str


def sample(task: Task) -> list[Text]:
    texts = (text for rows in task.splits.values() for text in rows.texts)
    return Rows.numbered(texts).sample(SAMPLE).texts


def default_for(texts: Sequence[Text]) -> Choice:
    """The English model for English texts that it can read, and otherwise the multilingual one."""
    if foreign := _foreign(texts):
        return Choice(MULTILINGUAL, f"The model is {MULTILINGUAL}, since {foreign}.")
    if trouble := _trouble(_default_tokenizer(), texts):
        return Choice(MULTILINGUAL, f"The model is {MULTILINGUAL}, since the default {trouble}.")
    return Choice(DEFAULT, f"The model is {DEFAULT}, the default for texts in English.")


def named_anyway(texts: Sequence[Text]) -> str:
    """What to say where the user has named the English model, if it knows their script."""
    require_readable(DEFAULT, _default_tokenizer(), texts)
    said = f"The model is {DEFAULT}, which you named."
    if foreign := _foreign(texts):
        said += f" It knows only English, and {foreign}: try {MULTILINGUAL}."
    return said


def require_readable(model: str, tokenizer: Any, texts: Sequence[Text]) -> None:
    if trouble := _trouble(tokenizer, texts):
        other = "another --model" if model == MULTILINGUAL else f"--model {MULTILINGUAL}"
        raise JouleRouteError(f"{model} {trouble}. Give {other}, or take those rows out.")


def cut_warning(share: float, max_tokens: int, most_tokens: int) -> str | None:
    """What to say if this share of the texts is cut. The model can read up to `most_tokens`."""
    if share < NOTABLY_CUT:
        return None
    said = f"{share:.0%} of the texts are cut short, at {max_tokens:,} tokens."
    if max_tokens < most_tokens:
        return f"{said} Raise max_tokens, up to this model's {most_tokens:,}, to read more."
    return f"{said} That is this model's own limit: shorten them, or name one that reads more."


def _foreign(texts: Sequence[Text]) -> str | None:
    """In words, how many of the texts are surely not English, if enough are to matter."""
    found = (_language_identifier().classify(" ".join(_sides(text))[:2000]) for text in texts)
    foreign = Counter(code for code, chance in found if code not in _ENGLISH and chance > 0.5)
    if foreign.total() <= max(1, MOST_FOREIGN * len(texts)):
        return None
    codes = ", ".join(
        code for code, count in foreign.most_common(8) if count > foreign.total() / 20
    )
    return f"at least {foreign.total() / len(texts):.0%} of the texts are not English ({codes})"


@cache
def _language_identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def _default_tokenizer() -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(sources.locate(DEFAULT), trust_remote_code=False)


def _trouble(tokenizer: Any, texts: Sequence[Text]) -> str | None:
    overall = unknown_share(tokenizer, texts)
    if overall > MOST_UNKNOWN:
        return f"cannot read these texts: {overall:.0%} of their tokens are unknown to it"

    # A whole sentence in a script without spaces is one unknown token, so one language among
    # several hardly shows in the overall share. Words with a few unknown emoji are still readable.
    def is_unreadable(text: Text) -> bool:
        return any(unknown_share(tokenizer, [_words(one)]) > MOST_UNKNOWN for one in _sides(text))

    unreadable = fmean(map(is_unreadable, texts)) if overall else 0
    if unreadable > MOST_UNREADABLE:
        return f"cannot read {unreadable:.0%} of these texts: many of their words are unknown to it"
    return None


def _sides(text: Text) -> Sequence[str]:
    return [text] if isinstance(text, str) else text


def _words(text: str) -> str:
    """The letters and their marks, from as much of the text as a model would see."""
    return "".join(c if unicodedata.category(c)[0] in "LM" else " " for c in text[:2000])
