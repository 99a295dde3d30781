"""scikit-learn pipelines, fitted to made-up data and exported by skl2onnx."""

from collections.abc import Callable

import numpy as np
import onnx
import skl2onnx
from skl2onnx.common.data_types import FloatTensorType, StringTensorType
from sklearn import compose, datasets, ensemble, impute, linear_model, neighbors, neural_network, preprocessing, svm
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline

Example = tuple[onnx.ModelProto, dict[str, np.ndarray]]
Source = Callable[[int, int], Example]  # from the numbers of rows to fit and to feed
FEATURES = 20


def _table(rows: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    x, y = datasets.make_classification(rows, FEATURES, n_informative=10, n_classes=classes, random_state=0)
    return x.astype(np.float32), y


def _numeric(make: Callable[[], object], classes: int, zipmap: bool | None = False) -> Source:
    def build(fitted: int, fed: int) -> Example:
        x, y = _table(fitted + fed, classes)
        model = make_pipeline(preprocessing.StandardScaler(), make()).fit(x[:fitted], y[:fitted])
        options = None if zipmap is None else {"zipmap": zipmap}
        return skl2onnx.to_onnx(model, x[:1], options=options), {"X": x[fitted:]}

    return build


def _mixed_columns(fitted: int, fed: int) -> Example:
    x, y = _table(fitted + fed, 2)
    words = np.char.add("city", (4 * x[:, :2]).astype(int).astype(str)).astype(object)
    x[x > 3] = np.nan
    columns = compose.make_column_transformer(
        (make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()), list(range(FEATURES))),
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), [FEATURES, FEATURES + 1]),
    )
    model = make_pipeline(columns, linear_model.LogisticRegression()).fit(np.hstack([x, words])[:fitted], y[:fitted])
    types = [("numbers", FloatTensorType([None, FEATURES])), ("words", StringTensorType([None, 2]))]
    proto = skl2onnx.convert_sklearn(model, initial_types=types, options={"zipmap": False})
    return proto, {"numbers": x[fitted:], "words": words[fitted:]}


def _text(fitted: int, fed: int) -> Example:
    generator = np.random.default_rng(0)
    tokens = np.char.add("word", (generator.zipf(1.3, (fitted + fed, 40)) % 2000).astype(str))
    texts = np.array([" ".join(row) for row in tokens], object)
    model = make_pipeline(TfidfVectorizer(ngram_range=(1, 2), max_features=2000), linear_model.LogisticRegression())
    model.fit(texts[:fitted], generator.integers(0, 3, fitted))
    types = [("text", StringTensorType([None]))]
    # ONNX Runtime needs the locale to be installed, and only fixed separators can be exported.
    options = {TfidfVectorizer: {"locale": "C", "separators": [" "]}, type(model[-1]): {"zipmap": False}}
    proto = skl2onnx.convert_sklearn(model, initial_types=types, options=options)
    return proto, {"text": texts[fitted:]}


PIPELINES: dict[str, Source] = {
    "one-hot + logistic regression": _mixed_columns,
    "random forest + ZipMap": _numeric(lambda: ensemble.RandomForestClassifier(random_state=0), 3, zipmap=True),
    "gradient boosting": _numeric(lambda: ensemble.GradientBoostingClassifier(max_features=4, random_state=0), 2),
    "SVC with probabilities": _numeric(lambda: svm.SVC(probability=True, random_state=0), 4),
    "SVR": _numeric(svm.SVR, 4, zipmap=None),
    "TF-IDF + logistic regression": _text,
    "nearest neighbours": _numeric(neighbors.KNeighborsClassifier, 3),
    "MLP": _numeric(lambda: neural_network.MLPClassifier(tol=0.1, random_state=0), 3),
}
