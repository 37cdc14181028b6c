"""A logistic regression at two thresholds, and its ROC curve beside two other models'.

The data is scikit-learn's bundled diabetes study (Efron et al., 2004). The task is to tell whether
a patient's progression is above the median.
"""

import numpy as np
from sklearn import metrics
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import streammetrics as sm

X, progression = load_diabetes(return_X_y=True)
y = progression > np.median(progression)
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.4, random_state=0)

models = {
    "Logistic regression": make_pipeline(StandardScaler(), LogisticRegression()),
    "More regularised": make_pipeline(StandardScaler(), LogisticRegression(C=0.001)),
    "Naive Bayes": GaussianNB(),
}
states, scores = {}, {}
for name, model in models.items():
    scores[name] = model.fit(X_train, y_train).predict_proba(X_test)[:, 1]
    states[name] = sm.BinaryMetrics()
    states[name].update_many(y_test, scores[name])
    auc = states[name].roc_auc()
    print(f"{name:<20} AUC {auc:.4f}")
    np.testing.assert_allclose(auc, metrics.roc_auc_score(y_test, scores[name]), rtol=1e-12)

sm.plot.roc(states).figure.savefig("compare_models_roc.png")

# Another threshold needs no second pass over the events.
for threshold in (0.5, 0.7):
    state = states["Logistic regression"].with_threshold(threshold)
    figures = state.figures(["precision", "recall", "f1"])
    print(f"\nAt {threshold}:", ", ".join(f"{name} {value:.4f}" for name, value in figures.items()))
    print(state.confusion_matrix())

    predicted = scores["Logistic regression"] >= threshold
    expected = metrics.precision_recall_fscore_support(y_test, predicted, average="binary")
    np.testing.assert_allclose(list(figures.values()), expected[:3], rtol=1e-12)
    assert (state.confusion_matrix() == metrics.confusion_matrix(y_test, predicted)).all()
