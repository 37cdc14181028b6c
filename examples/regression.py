"""An accumulator of your own: the errors of a regression model.

It works wherever a built-in one does. From this folder:

    streammetrics report FILE --accumulator regression:RegressionMetrics --prediction pred --by site
"""

import streammetrics as sm


class RegressionMetrics(sm.Accumulator):
    inputs = (sm.Input("y_true", role="label"), sm.Input("y_pred", role="prediction"))
    headline = ("mae", "rmse", "bias")
    losses = ("mae",)
    default_rules = ("mae worsens 10%",)

    errors = sm.SubState()

    def __init__(self, *, missing="error"):
        super().__init__(missing=missing)
        self.errors = sm.Means("absolute", "squared", "signed")

    def add(self, batch):
        y_true, y_pred = batch.columns
        error = y_pred - y_true
        self.errors.add(batch, absolute=abs(error), squared=error**2, signed=error)

    @sm.figure("MAE", "Errors", better="lower")
    def mae(self):
        return self.errors["absolute"]

    @sm.figure("RMSE", "Errors", better="lower")
    def rmse(self):
        return self.errors["squared"] ** 0.5

    @sm.figure("Bias", "Errors", better=None)
    def bias(self):
        return self.errors["signed"]

    def spreads(self):
        return {"mae": self.errors.spread("absolute"), "bias": self.errors.spread("signed")}


if __name__ == "__main__":
    by_site = sm.Sliced(RegressionMetrics(), by="site")
    by_site.update_many([3.0, 5.0, 4.0], [2.5, 5.0, 6.0], key=["north", "north", "south"])
    print(by_site.report())
