"""A report for ten classes, with their names, merged from three shards.

The data is scikit-learn's bundled handwritten digits (Alpaydin and Kaynak, 1998).
"""

from pathlib import Path

import numpy as np
from sklearn import metrics
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split

import streammetrics as sm

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]

X, digits = load_digits(return_X_y=True)
y = np.array(NAMES)[digits]
X_train, X_test, y_train, y_test = train_test_split(X / 16, y, test_size=0.7, random_state=0)
model = LogisticRegression(C=0.1).fit(X_train, y_train)

shards = []
for rows in np.array_split(np.arange(len(y_test)), 3):
    shard = sm.MulticlassMetrics(labels=model.classes_)  # the order of predict_proba's columns
    shard.update_many(y_test[rows], model.predict_proba(X_test[rows]))
    shards.append(shard)
state = sum(shards)

print(state.classification_report())
print(state.report())
sm.plot.confusion_matrix(state).figure.savefig("many_classes_matrix.png")
Path("many_classes.html").write_text(state.report().to_html(), encoding="utf-8")

# scikit-learn, with the whole test set in memory, agrees.
scores, predicted = model.predict_proba(X_test), model.predict(X_test)
assert state.classification_report() == metrics.classification_report(y_test, predicted)
assert (state.confusion_matrix() == metrics.confusion_matrix(y_test, predicted)).all()
np.testing.assert_allclose(state.log_loss(), metrics.log_loss(y_test, scores))
np.testing.assert_allclose(
    state.roc_auc(), metrics.roc_auc_score(y_test, scores, multi_class="ovr")
)
