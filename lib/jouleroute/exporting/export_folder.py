"""The files of an export: the graph, its tokenizer, its config.json and a README."""

import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from jouleroute.errors import JouleRouteError
from jouleroute.files import file_hash, read_json
from jouleroute.routing import saved
from jouleroute.routing.router import Router

FILES = [saved.EXPORT, saved.GRAPH, saved.TOKENIZER, saved.README]
EXPORTED = "exported"  # in a run folder: the routers that were exported, which no run replaces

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
probabilities, layers = session.run(["probabilities", "layer"], inputs)
for shares, layer in zip(probabilities, layers):
    print(labels[str(shares.argmax())], layer, shares.max())
```

Strip white space from the ends of each text. The tokenizer reads all of a text before it cuts, so
shorten a very long one first. Sort many texts by length, and send about 1,000 tokens at a time. An
answer does not depend on the other rows in its batch.

| | Name | Type and shape |
| --- | --- | --- |
| In | {inputs} | int64 (rows, tokens), padded on the right |
| In, optional | `threshold` | float32 scalar for the {kind} gate; {threshold:g} by default |
| Out | `probabilities` | float32 (rows, classes), from the head that answered |
| Out | `layer` | int64 (rows), from 1 |

onnxruntime-node ignores `threshold`. To change the default, export again with `--tolerance SHARE`.
"""
_CERTIFIED = """\
**Certified** against {against}. With {confidence:.0%} confidence, at most {percent:g}% of its
answers differ, on text like the {rows:,} rows that certified it. Of those, {differed:,} differed.
`jouleroute audit` tests the certificate on newer texts."""
_UNCERTIFIED = """\
**Uncertified.** Nothing bounds how often its answers differ from those of the whole model.
`jouleroute audit THIS_FOLDER TEXTS --save NEW_FOLDER` certifies it on unlabelled texts."""
_TYPE_LINE = '\n    "token_type_ids": np.array([row.type_ids for row in rows], np.int64),'


def write(scratch: Path, graph: onnx.ModelProto, tokenizer: str, export: saved.Export) -> None:
    (default,) = (tensor for tensor in graph.graph.initializer if tensor.name == "threshold")
    default.CopyFrom(numpy_helper.from_array(np.array(export.gate.threshold, "f4"), "threshold"))
    (scratch / saved.GRAPH).write_bytes(graph.SerializeToString())
    (scratch / saved.TOKENIZER).write_text(tokenizer, encoding="utf-8")
    (scratch / saved.README).write_text(_readme(export), encoding="utf-8")
    saved.write_export(scratch, export)


def write_again(router: Router, folder: Path) -> None:
    """Copy a loaded export, with the gate and the guarantee that it has now."""
    source, export = router.folder, router.exported
    assert source and export
    back = export.router and path_from(folder, source / export.router)
    export = replace(export, gate=router.gate, guarantee=router.guarantee, router=back)
    tokenizer = (source / saved.TOKENIZER).read_text(encoding="utf-8")
    with saved.replacing(folder, saved.EXPORT) as scratch:
        write(scratch, onnx.load(source / saved.GRAPH), tokenizer, export)


def lasting_copy(router: Path) -> Path:
    """A copy of a run's router that running again leaves alone, or else the router's own folder."""
    run = router.parent
    kept = run / EXPORTED / f"{router.name}-{file_hash(router / saved.ROUTER)[:12]}"
    with suppress(JouleRouteError, OSError):  # it is in no run, or the run cannot be written to
        if "stages" in read_json(run / "manifest.json") and not kept.exists():
            kept.parent.mkdir(exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".saving-", dir=kept.parent) as scratch:
                shutil.copytree(router, Path(scratch, "router")).rename(kept)
    return kept if kept.exists() else router


def path_from(folder: Path, target: Path) -> str:
    return os.path.relpath(target.resolve(), folder.resolve())


def _readme(export: saved.Export) -> str:
    figures = export.guarantee and export.guarantee.summary(export.gate, export.arithmetic)
    certificate = _UNCERTIFIED
    if figures:
        certificate = _CERTIFIED.format(**figures, percent=100 * figures["tolerance"])
    texts = '["The first text.", "And a second, longer one."]'
    if export.pairs:
        texts = '[("The first text.", "Its partner."), ("A second.", "And a longer partner.")]'
    return _README.format(
        depth=export.layers[-1],
        arithmetic=export.arithmetic.partition("-")[0],
        certificate=certificate,
        texts=texts,
        type_line=_TYPE_LINE if export.pairs else "",
        inputs="`input_ids`, `attention_mask`" + (", `token_type_ids`" if export.pairs else ""),
        kind=export.gate.kind,
        threshold=export.gate.threshold,
    )
