"""What an export must be beside its graph: one file, with a tokenizer that is the model's own.

A loaded export uses this module, so it does not import PyTorch.
"""

import json
from collections.abc import Callable, Sequence
from functools import partial
from threading import Lock
from typing import Any, NoReturn

import numpy as np
from tokenizers import Regex, Tokenizer, normalizers

from jouleroute.backbones.sessions import Encoded
from jouleroute.backbones.tokenizing import Shortener
from jouleroute.errors import JouleRouteError
from jouleroute.text import Text, clean

Encode = Callable[[Sequence[Text]], list[Encoded]]
MOST_BYTES = 2**31  # protobuf's limit
UNEXPORTED = "Serve the router itself, with `jouleroute route` or `Router.load`"
_PROBES = (
    *("", "Fine.", "Why was I charged twice for the same order?", "It is not bad, but too long."),
    *("Cafe\u0301\u00a0№ 42,\r\n東京 🙂", "I would like to know what happens next, please."),
)


def refuse(reason: str) -> NoReturn:
    raise JouleRouteError(f"This router cannot be exported: {reason}. {UNEXPORTED}.")


def fail_check(fault: str, remedy: str) -> NoReturn:
    raise JouleRouteError(
        f"The export failed its check against the router, and was not kept: {fault}. {remedy}."
    )


def require_one_file(graph: Any, int8: bool) -> None:
    branches = [attribute.g for node in graph.graph.node for attribute in node.attribute]
    tensors = (tensor for scope in (graph.graph, *branches) for tensor in scope.initializer)
    if sum(len(tensor.raw_data) for tensor in tensors) > 0.99 * MOST_BYTES:
        advice = UNEXPORTED if int8 else "Export it with --precision int8"
        raise JouleRouteError(
            f"This model is too large for one ONNX file, which holds 2 GB. {advice}."
        )


def set_default_threshold(graph: Any, threshold: float) -> None:
    (default,) = (tensor for tensor in graph.graph.initializer if tensor.name == "threshold")
    default.raw_data = np.array(threshold, "<f4").tobytes()


def portable_tokenizer(backbone: Any, reach: int | None = None) -> str:
    """The model's tokenizer as JSON, set to clean, cut and pad as a router does.

    With head 0's `reach` it cuts only there, and the graph cuts again for the layers.
    """
    own = backbone.tokenizer
    if not own.is_fast:
        refuse(f"its tokenizer, {type(own).__name__}, is Python code that has no tokenizer.json")
    content = json.loads(own.backend_tokenizer.to_str())
    if own.split_special_tokens:
        # tokenizer.json has no such setting, but reads a mark that it does not list as letters.
        content["added_tokens"] = [one for one in content["added_tokens"] if not one["special"]]
    tokenizer = Tokenizer.from_str(json.dumps(content))
    steps = [
        normalizers.Replace("\0", ""),
        normalizers.Replace(Regex("\r\n?"), "\n"),
        normalizers.Replace("\N{NO-BREAK SPACE}", " "),
        normalizers.NFC(),
    ]
    tokenizer.normalizer = normalizers.Sequence([*steps, *filter(None, [tokenizer.normalizer])])
    tokenizer.enable_truncation(max(reach or 0, backbone.max_tokens), direction=own.truncation_side)
    tokenizer.enable_padding(pad_id=own.pad_token_id or 0, pad_token=own.pad_token or "[PAD]")
    return tokenizer.to_str()


def encoder(tokenizer_json: str) -> Encode:
    """Encode with an exported tokenizer, whose truncation is already set."""
    tokenizer = Tokenizer.from_str(tokenizer_json)
    tokenizer.no_padding()
    cutting: Any = tokenizer.truncation
    one_call = Lock()  # each call changes the tokenizer's settings
    tokens = partial(tokenizer.encode, add_special_tokens=False)
    shorter = Shortener(tokens, cutting["max_length"], cutting["direction"])

    def encode(texts: Sequence[Text]) -> list[Encoded]:
        with one_call:
            tokenizer.no_truncation()
            kept = [shorter(text) for text in texts]
            tokenizer.enable_truncation(**cutting)
            rows = tokenizer.encode_batch_fast(kept)
        return [(row.ids, row.type_ids) for row in rows]

    return encode


def probes(backbone: Any, pairs: bool) -> list[Text]:
    """Raw texts: uncleaned, empty, too long, and with the tokenizer's marks typed into them."""
    marks = [f"a {token} b{token}c" for token in backbone.tokenizer.all_special_tokens]
    texts = [*_PROBES, " ".join(f"word {n}" for n in range(backbone.max_tokens)), *marks]
    return [*zip(texts, texts[::-1])] if pairs else [*texts]


def check_tokens(backbone: Any, reach: int | None, encode: Encode, raw: list[Text]) -> None:
    """The exported tokenizer gets the raw texts, as it will when served."""
    for start in range(0, len(raw), 1000):  # in parts, to bound the memory
        texts = raw[start : start + 1000]
        ours = backbone.tokenize_whole([clean(text) for text in texts], reach)
        theirs = encode(texts)
        for text, row, (ids, types) in zip(texts, ours, theirs):
            if (row.whole or row.ids) != ids or row.types not in (None, types):
                fail_check(
                    f"its tokenizer.json gives other tokens than the model's for {text!r:.60}",
                    "The model's tokenizer_config.json may have a setting that tokenizer.json "
                    f"cannot hold. {UNEXPORTED}",
                )
