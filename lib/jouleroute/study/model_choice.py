"""Settle a user's run on a model that can read its texts, and record why."""

import sys
from dataclasses import replace
from pathlib import Path

from jouleroute.data.task import Task
from jouleroute.fitting.readable import DEFAULT, MULTILINGUAL, default_for, named_anyway, sample
from jouleroute.study import inputs
from jouleroute.study.run import Run


def choose_model(run: Run, task: Task | None = None) -> None:
    """Settle a user's run on the model that reads its texts, unless they have named one."""
    settings = run.settings
    if not settings.own_data:
        return
    if settings.model.endswith(DEFAULT) and not settings.adapter:
        texts = sample(task or inputs.load_task(settings))
        if run.model_named:
            reason = named_anyway(texts)
        else:
            model, reason = default_for(texts)
            run.settings = replace(settings, model=model)
    else:
        chosen_before = str(run.manifest["reason"]).startswith(f"The model is {MULTILINGUAL},")
        if chosen_before and settings.model == MULTILINGUAL and not run.model_named:
            return
        path = Path(settings.model)  # a report holds no path, so a folder goes by its last name
        reason = f"The model is {path.name if path.is_absolute() else path}, which you named."
    if reason != run.manifest["reason"]:
        print(reason, file=sys.stderr)
    run.manifest["reason"] = reason
