"""Whether a model's tokenizer can read a user's texts, and which model to take if it cannot."""

import sys
import unicodedata
from dataclasses import replace
from statistics import fmean
from typing import Any

from jouleroute.backbones import sources
from jouleroute.data.task import Rows, Task
from jouleroute.errors import JouleRouteError
from jouleroute.study import inputs
from jouleroute.study.run import Run
from jouleroute.study.settings import Settings
from jouleroute.text import Text

DEFAULT = Settings("").model
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
SAMPLE = 2000
MOST_UNKNOWN = 0.25  # of the tokens of one text, or of all
MOST_UNREADABLE = 0.05  # of the texts


def sample(task: Task) -> list[Text]:
    texts = (text for rows in task.splits.values() for text in rows.texts)
    return Rows.numbered(texts).sample(SAMPLE).texts


def choose_model(run: Run, task: Task | None = None) -> None:
    """Take the multilingual model if the default cannot read the texts and nobody asked for it."""
    settings = run.settings
    if settings.task != "own":
        return
    if settings.model != MULTILINGUAL:
        run.manifest["reason"] = None  # an earlier choice no longer holds
    if settings.model != DEFAULT or settings.adapter:
        return
    task = task or inputs.load_task(settings)
    if run.model_named:
        require_readable(settings, _default_tokenizer(), task)
    elif reason := needs_multilingual(task):
        run.settings, run.manifest["reason"] = replace(settings, model=MULTILINGUAL), reason
        print(reason, file=sys.stderr)


def needs_multilingual(task: Task) -> str | None:
    """Why the default model has to give way on these texts, if it has to."""
    trouble = _trouble(_default_tokenizer(), sample(task))
    return trouble and f"The model is {MULTILINGUAL}, since the default {trouble}."


def _default_tokenizer() -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(sources.locate(DEFAULT), trust_remote_code=False)


def require_readable(settings: Settings, tokenizer: Any, task: Task) -> None:
    if settings.task == "own" and (trouble := _trouble(tokenizer, sample(task))):
        other = "another --model" if settings.model == MULTILINGUAL else f"--model {MULTILINGUAL}"
        raise JouleRouteError(f"{settings.model} {trouble}. Give {other}, or take those rows out.")


def _trouble(tokenizer: Any, texts: list[Text]) -> str | None:
    from jouleroute.backbones.tokenizing import unknown_share

    if (overall := unknown_share(tokenizer, texts)) > MOST_UNKNOWN:
        return f"cannot read these texts: {overall:.0%} of their tokens are unknown to it"
    # A whole sentence in a script without spaces is one unknown token, so one language among
    # several hardly shows in the overall share. Words with a few unknown emoji are still readable.
    sides = [[text] if isinstance(text, str) else text for text in texts]
    unreadable = overall and fmean(
        any(unknown_share(tokenizer, [_words(side)]) > MOST_UNKNOWN for side in both)
        for both in sides
    )
    if unreadable > MOST_UNREADABLE:
        return f"cannot read {unreadable:.0%} of these texts: many of their words are unknown to it"
    return None


def _words(text: str) -> str:
    """The letters and their marks, from as much of the text as a model would see."""
    return "".join(c if unicodedata.category(c)[0] in "LM" else " " for c in text[:2000])
