"""What each release stored, never to be edited. `model` is the tiny backbone of the small runs.

`v1` is from commit 5255fd4 and `v2` from 7560deb, each with its published run. `v2/trained-run`
recommends a rival. `v3` has the formats that changed since: its router has head 0, its run
recommends TF-IDF, and its export abstains. `v4` has hashed word counts, a promise on accuracy, a run
with `deploy/`, and an export in calibrated int8.
The counter logs are invented: 10 W and 100 W for four seconds.
"""

from pathlib import Path

STORED = Path(__file__).parent
FIRST = STORED / "v1"
