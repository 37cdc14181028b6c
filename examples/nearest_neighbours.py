"""Every binary figure of a k-nearest-neighbours model on generated data, and its ROC plot.

The test set arrives in small batches, as it would from a stream.
"""

import numpy as np
from sklearn import metrics
from sklearn.datasets import make_classification
from sklearn.model_selection import train_test_split
from sklearn.neighbors import KNeighborsClassifier

import streammetrics as sm

X, y = make_classification(n_samples=1000, n_features=100, n_informative=20, random_state=0)
X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)
model = KNeighborsClassifier(n_neighbors=15).fit(X_train, y_train)

state = sm.BinaryMetrics()
for start in range(0, len(y_test), 50):
    batch = slice(start, start + 50)
    state.update_many(y_test[batch], model.predict_proba(X_test[batch])[:, 1])

print(state.report())
sm.plot.roc({"15 neighbours": state}).figure.savefig("nearest_neighbours_roc.png")

# scikit-learn, with the whole test set in memory, agrees.
scores, predicted = model.predict_proba(X_test)[:, 1], model.predict(X_test)
recall = metrics.recall_score(y_test, predicted)
specificity = metrics.recall_score(y_test, predicted, pos_label=0)
log_loss = metrics.log_loss(y_test, scores)
fpr, tpr, thresholds = metrics.roc_curve(y_test, scores)
expected = {
    "accuracy": metrics.accuracy_score(y_test, predicted),
    "error_rate": metrics.zero_one_loss(y_test, predicted),
    "precision": metrics.precision_score(y_test, predicted),
    "recall": recall,
    "specificity": specificity,
    "false_positive_rate": 1 - specificity,
    "f1": metrics.f1_score(y_test, predicted),
    "balanced_accuracy": metrics.balanced_accuracy_score(y_test, predicted),
    "mcc": metrics.matthews_corrcoef(y_test, predicted),
    "kappa": metrics.cohen_kappa_score(y_test, predicted),
    "jaccard": metrics.jaccard_score(y_test, predicted),
    "geometric_mean": np.sqrt(recall * specificity),
    "log_loss": log_loss,
    "brier_score": metrics.brier_score_loss(y_test, scores),
    "normalized_entropy": 1 - metrics.d2_log_loss_score(y_test, scores),
    "actual_rate": y_test.mean(),
    "predicted_rate": scores.mean(),
    "calibration_ratio": scores.mean() / y_test.mean(),
    "roc_auc": metrics.roc_auc_score(y_test, scores),
    "average_precision": metrics.average_precision_score(y_test, scores),
    "ks": np.abs(tpr - fpr).max(),
}
for name, value in state.figures(expected).items():
    np.testing.assert_allclose(value, expected[name], rtol=1e-12, err_msg=name)
np.testing.assert_array_equal(state.confusion_matrix(), metrics.confusion_matrix(y_test, predicted))
np.testing.assert_allclose(state.roc_curve(), (fpr, tpr, thresholds))
