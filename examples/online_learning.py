"""A river model that learns as it goes, scored before it sees each answer.

The data is river's bundled set of phishing websites (Abdelhamid et al., 2014).
"""

import numpy as np
from river import datasets, evaluate, linear_model, preprocessing, utils
from sklearn import metrics

import streammetrics as sm
from streammetrics.integrations.river import F1, ROCAUC, LogLoss


def new_model():
    return preprocessing.StandardScaler() | linear_model.LogisticRegression()


auc, f1, loss = ROCAUC(), F1(), LogLoss()
evaluate.progressive_val_score(datasets.Phishing(), new_model(), auc + f1 + loss)
print(auc, f1, loss, sep="\n")

recent = utils.Rolling(ROCAUC, window_size=200)
evaluate.progressive_val_score(datasets.Phishing(), new_model(), recent)
print(f"Over the last 200: {recent}\n")

# A metric's state can be saved, and gives every other figure too.
print(sm.from_bytes(auc.state.to_bytes()).report())

# scikit-learn, given every prediction, agrees.
model, labels, scores = new_model(), [], []
for x, y in datasets.Phishing():
    labels.append(y)
    scores.append(model.predict_proba_one(x)[True])
    model.learn_one(x, y)
np.testing.assert_allclose(auc.get(), metrics.roc_auc_score(labels, scores))
np.testing.assert_allclose(loss.get(), metrics.log_loss(labels, scores))
np.testing.assert_allclose(f1.get(), metrics.f1_score(labels, np.array(scores) > 0.5))
np.testing.assert_allclose(recent.get(), metrics.roc_auc_score(labels[-200:], scores[-200:]))
