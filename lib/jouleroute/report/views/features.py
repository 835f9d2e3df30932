"""What notebook 01 shows."""

import math

from IPython.display import Markdown

from jouleroute.report import display as show
from jouleroute.study.run import Run

JOBS = {
    "train": "fit the exit heads",
    "tune": "choose between features, temperatures and gates",
    "certify": "certify a threshold; no labels are used",
    "report": "give the reported figures, and choose nothing",
}


def splits(run: Run) -> Markdown:
    task = run.facts("task")
    rows = (
        {
            "Split": name,
            "Job": job,
            "Rows": f"{task['rows'][name]:,}",
            "Mean tokens": show.number(task.get("mean_tokens", {}).get(name, math.nan), 1),
            "Cut short": f"{task['truncated'][name] / task['rows'][name]:.1%}",
        }
        for name, job in JOBS.items()
    )
    return show.table(rows, left=2)


def unread(run: Run) -> str:
    """How much of the texts the model does not see."""
    task = run.facts("task")
    cut = sum(task["truncated"].values()) / sum(task["rows"].values())
    line = f"Texts cut at the token limit: {cut:.1%}."
    if "unknown_share" in task:  # older runs did not measure it
        line += f" Tokens that the model does not know: {task['unknown_share']:.1%}."
    return line
