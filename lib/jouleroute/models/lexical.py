"""The cheap control: TF-IDF and logistic regression."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import CountVectorizer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from threadpoolctl import threadpool_limits

from jouleroute.data.task import Rows
from jouleroute.exits.outputs import Outputs
from jouleroute.files import write_file
from jouleroute.text import Text

MOST_TERMS, FEWEST_GROUPS = 12_000, 3
WORDS: dict[str, Any] = {"ngram_range": (1, 2)}
# For scripts that leave no space between words, and for texts too short to share a word.
LETTERS: dict[str, Any] = {"analyzer": "char", "ngram_range": (1, 3)}


@dataclass(eq=False)
class Lexical:
    """A fitted model. A pair is read as its two texts in a row."""

    pipeline: Any  # the vectoriser, then the regression
    classes: int  # with those that had no training row
    terms: dict[str, Any]
    shares: np.ndarray | None  # of the classes in training: the answer to a text with no known term

    @classmethod
    def fit(
        cls,
        train: Rows,
        classes: int | None = None,
        terms: dict[str, Any] = WORDS,
        groups: np.ndarray | None = None,
        strength: float = 4,
        balanced: bool = False,
    ) -> "Lexical":
        """The defaults are the guarded protocol's.

        A user's data gives `groups`, a number for each row. Only terms that several groups share
        are then kept, so that a saved model names no customer.
        """
        assert train.labels is not None
        texts, classes = _joined(train.texts), classes or int(train.labels.max()) + 1
        shared = None if groups is None else shared_terms(texts, groups, terms)
        counts = np.bincount(train.labels, minlength=classes)
        pipeline = make_pipeline(
            TfidfVectorizer(max_features=MOST_TERMS, vocabulary=shared, sublinear_tf=True, **terms),
            LogisticRegression(
                C=strength, max_iter=400, class_weight="balanced" if balanced else None
            ),
        )
        with threadpool_limits(1):
            pipeline.fit(texts, train.labels)
        return cls(pipeline, classes, terms, None if groups is None else counts / counts.sum())

    def __call__(self, texts: Sequence[Text]) -> list[int]:
        return self.pipeline.predict(_joined(texts)).tolist()

    def probabilities(self, texts: Sequence[Text]) -> np.ndarray:
        """(rows, classes)."""
        counter, model = self.pipeline
        counts, every_class = (
            counter.transform(_joined(texts)),
            np.zeros((len(texts), self.classes)),
        )
        every_class[:, model.classes_] = model.predict_proba(counts)
        if self.shares is not None:
            every_class[counts.getnnz(axis=1) == 0] = self.shares
        return every_class

    def score(self, rows: Rows) -> Outputs:
        """Outputs of a single head, at layer 0."""
        logits = np.log(self.probabilities(rows.texts).clip(1e-30))[:, None]
        return Outputs.from_logits(logits, rows.labels, layers=[0], ids=rows.ids)

    def save(self, path: Path) -> None:
        """One safetensors file. It holds words from the training texts."""
        counter, model = self.pipeline
        vocabulary = json.dumps(counter.get_feature_names_out().tolist()).encode()
        tensors = {"vocabulary": np.frombuffer(vocabulary, np.uint8), "idf": counter.idf_}
        tensors |= {"weight": model.coef_, "bias": model.intercept_, "seen": model.classes_}
        shares = None if self.shares is None else self.shares.tolist()
        about = json.dumps({"classes": self.classes, "terms": self.terms, "shares": shares})
        tensors = {name: np.ascontiguousarray(tensor) for name, tensor in tensors.items()}
        write_file(path, save(tensors, {"lexical": about}))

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
        shares = np.array(about["shares"]) if about.get("shares") else None
        return cls(make_pipeline(counter, model), about["classes"], terms, shares)


def shared_terms(texts: list[str], groups: np.ndarray, terms: dict[str, Any]) -> list[str]:
    """The commonest terms among those that occur in at least `FEWEST_GROUPS` groups."""
    counter, rows = CountVectorizer(**terms), np.arange(len(texts))
    by_group = csr_array((np.ones(len(rows)), (groups, rows))) @ counter.fit_transform(texts)
    spread = np.ravel((by_group > 0).sum(0))
    commonest = np.argsort(-spread, kind="stable")[:MOST_TERMS]
    return sorted(counter.get_feature_names_out()[commonest[spread[commonest] >= FEWEST_GROUPS]])


def _joined(texts: Sequence[Text]) -> list[str]:
    return [text if isinstance(text, str) else " ".join(text) for text in texts]
