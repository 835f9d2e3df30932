"""TF-IDF on words: the guarded protocol's control, and the rival that earlier releases saved."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_limits

from jouleroute.data.task import Rows
from jouleroute.exits.outputs import Outputs
from jouleroute.text import Text


@dataclass(eq=False)
class Lexical:
    """A fitted model. A pair is read as its two texts in a row."""

    pipeline: Any  # the vectoriser, then the regression
    classes: int  # with those that had no training row

    @classmethod
    def fit(cls, train: Rows) -> "Lexical":
        """With the guarded protocol's settings."""
        assert train.labels is not None
        pipeline = make_pipeline(
            TfidfVectorizer(max_features=12_000, sublinear_tf=True, ngram_range=(1, 2)),
            LogisticRegression(C=4, max_iter=400),
        )
        with threadpool_limits(1):
            pipeline.fit(train.texts, train.labels)
        return cls(pipeline, int(train.labels.max()) + 1)

    def probabilities(self, texts: Sequence[Text]) -> np.ndarray:
        """(rows, classes)."""
        joined = [text if isinstance(text, str) else " ".join(text) for text in texts]
        every_class = np.zeros((len(texts), self.classes))
        every_class[:, self.pipeline[1].classes_] = self.pipeline.predict_proba(joined)
        return every_class

    def score(self, rows: Rows) -> Outputs:
        """Outputs of a single head, at layer 0."""
        logits = np.log(self.probabilities(rows.texts).clip(1e-30))[:, None]
        return Outputs.from_logits(logits, rows.labels, layers=[0], ids=rows.ids)

    @classmethod
    def load(cls, path: Path) -> "Lexical":
        with safe_open(path, "np") as stored:
            about, read = json.loads(stored.metadata()["lexical"]), stored.get_tensor
            terms = about["terms"] | {"ngram_range": tuple(about["terms"]["ngram_range"])}
            vocabulary = json.loads(read("vocabulary").tobytes())
            counter = TfidfVectorizer(vocabulary=vocabulary, sublinear_tf=True, **terms)
            counter.idf_, model = read("idf"), LogisticRegression()
            model.coef_, model.intercept_ = read("weight"), read("bias")
            model.classes_ = read("seen")
        return cls(make_pipeline(counter, model), about["classes"])
