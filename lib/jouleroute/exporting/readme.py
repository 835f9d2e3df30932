"""The README.md in an export's folder, for whoever serves the graph."""

from typing import Any

from jouleroute.exits.gates import Gate
from jouleroute.exits.selection import Promise

_README = """\
# An early-exit text classifier

`model.onnx` runs each row only as far as the layer at which it is sure, of {depth}. It needs ONNX
Runtime and the tokenizers library, in any language. Its arithmetic is {arithmetic}.

{certificate}

## Example

After `pip install onnxruntime "tokenizers<1"`, run this from this folder. (tokenizers 1.0 opens
the same file, but its calls have other names.)

```python
import json
import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # or ONNX Runtime reports its use to its maker

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

onnxruntime.set_default_logger_severity(3)  # or it warns that `threshold` has a default
session = onnxruntime.InferenceSession("model.onnx")
tokenizer = Tokenizer.from_file("tokenizer.json")  # it cuts and pads
with open("config.json", encoding="utf-8") as file:
    labels = json.load(file)["id2label"]

texts = {texts}
rows = tokenizer.encode_batch(texts)
inputs = {{
    "input_ids": np.array([row.ids for row in rows], np.int64),
    "attention_mask": np.array([row.attention_mask for row in rows], np.int64),{type_line}
}}
{run}
```

{joined}Strip white space from the ends of each text. The tokenizer reads all of a text before it
cuts, so shorten a very long one first. Sort many texts by length, and send about 1,000 tokens at a
time. An answer does not depend on the other rows in its batch.

| | Name | Type and shape |
| --- | --- | --- |
| In | {inputs} | int64 (rows, tokens), padded on the right |
| In, optional | `threshold` | float32 scalar for the {kind} gate; {threshold:g} by default |
| Out | `probabilities` | float32 (rows, classes), from the head that answered |
| Out | `layer` | int64 (rows), from 1; 0 where word counts answered and no layer ran |
{answered}
onnxruntime-node ignores `threshold`. To change the default, export again with `{flag} SHARE`.
"""
_RUN = """\
probabilities, layers = session.run(["probabilities", "layer"], inputs)
for shares, layer in zip(probabilities, layers):
    print(labels[str(shares.argmax())], layer, shares.max())"""
_RUN_OR_ABSTAIN = """\
probabilities, layers, answered = session.run(["probabilities", "layer", "answered"], inputs)
for shares, layer, sure in zip(probabilities, layers, answered):
    print(labels[str(shares.argmax())] if sure else None, layer, shares.max())"""
_ANSWERED = "| Out | `answered` | bool (rows); where it is false, give the text no label |\n"
_BOUNDED = """\
**It abstains when unsure.** With {confidence:.0%} confidence, at most {percent:g}% of the answers
that it gives are wrong, on text like the {rows:,} labelled rows that certified it. It answered
{answered:,} of those, {wrong:,} of them wrongly. That does not cover other kinds of text: one of a
class that it never learnt may well get an answer. `jouleroute audit` tests it on labelled texts."""
_CERTIFIED = """\
**Certified** against {against}. With {confidence:.0%} confidence, {promise}, on text like the
{rows:,} rows that certified it. Of those, {differed:,} got another answer. `jouleroute audit` tests
the certificate on newer texts."""
_UNCERTIFIED = """\
**Uncertified.** Nothing bounds how often its answers differ from those of the whole model.
`jouleroute audit THIS_FOLDER TEXTS --save NEW_FOLDER` certifies it on unlabelled texts."""
_TYPE_LINE = '\n    "token_type_ids": np.array([row.type_ids for row in rows], np.int64),'


def readme(
    depth: int,
    arithmetic: str,
    gate: Gate,
    pairs: bool,
    figures: dict[str, Any] | None,
    columns: list[str],
) -> str:
    """`figures` summarises the certificate, if there is one. `columns` made up each text."""
    certificate, abstains = _UNCERTIFIED, bool(figures and "max_error" in figures)
    if figures and abstains:
        certificate = _BOUNDED.format(**figures, percent=100 * figures["max_error"])
    elif figures:
        promise = Promise(figures["tolerance"], figures["max_loss"])
        certificate = _CERTIFIED.format(**figures, promise=promise.in_words())
    joined = f"Each text is {len(columns)} columns joined by a space: `columns` in config.json.\n"
    texts = '["The first text.", "And a second, longer one."]'
    if pairs:
        texts = '[("The first text.", "Its partner."), ("A second.", "And a longer partner.")]'
    return _README.format(
        depth=depth,
        arithmetic=arithmetic.partition("-")[0],
        certificate=certificate,
        texts=texts,
        type_line=_TYPE_LINE if pairs else "",
        inputs="`input_ids`, `attention_mask`" + (", `token_type_ids`" if pairs else ""),
        run=_RUN_OR_ABSTAIN if abstains else _RUN,
        joined=joined * (len(columns) > 1),
        answered=_ANSWERED * abstains,
        flag="--max-error" if abstains else "--tolerance",
        kind=gate.kind,
        threshold=gate.threshold,
    )
