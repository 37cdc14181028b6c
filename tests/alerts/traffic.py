"""Click-like traffic in three fields, with uneven slices that differ in rate and difficulty."""

import numpy as np

import streammetrics as sm

FIELDS = ("country", "device", "placement")


class Traffic:
    def __init__(self, seed, sizes=(8, 3, 5)):
        self.random = random = np.random.default_rng(seed)
        self.shares = [random.dirichlet(np.full(size, 1.5)) for size in sizes]
        self.offsets = [random.normal(0.0, 0.3, size) for size in sizes]
        self.signals = [random.uniform(0.85, 1.15, size) for size in sizes]
        self.base = random.uniform(-4.2, -3.0)

    def pick(self, n_fields):
        """Field values with 5% to 50% of the traffic, which are not nearly all of a wider group."""
        for _ in range(1000):
            fields = sorted(self.random.choice(3, n_fields, replace=False))
            codes = {field: self.random.integers(len(self.shares[field])) for field in fields}
            shares = [self.shares[field][code] for field, code in codes.items()]
            if 0.05 <= np.prod(shares) <= 0.5 and max(shares) < 0.8:
                return {FIELDS[field]: f"{FIELDS[field][0]}{code}" for field, code in codes.items()}
        raise AssertionError("no group has that share")

    def draw(self, events, where=None, fault="noise"):
        """Columns of events. A fault hits the events that have all the values in `where`."""
        random = self.random
        codes = [random.choice(len(shares), events, p=shares) for shares in self.shares]
        centre = self.base + sum(each[code] for each, code in zip(self.offsets, codes, strict=True))
        signal = np.prod([each[code] for each, code in zip(self.signals, codes, strict=True)], 0)
        logits = centre + signal * random.normal(size=events)
        labels = random.random(events) < 1 / (1 + np.exp(-logits))
        columns = {
            field: np.array([f"{field[0]}{i}" for i in range(len(shares))])[code]
            for field, shares, code in zip(FIELDS, self.shares, codes, strict=True)
        }
        if where is not None:
            is_hit = np.ones(events, bool)
            for field, value in where.items():
                is_hit &= columns[field] == value
            broken = {"noise": centre + signal * random.normal(size=events), "shift": logits + 0.7}
            logits = np.where(is_hit, broken[fault], logits)
        return {"label": labels.astype(int), "score": 1 / (1 + np.exp(-logits)), **columns}

    def count(self, events, where=None, fault="noise", **settings):
        columns = self.draw(events, where, fault)
        state = sm.Sliced(sm.BinaryMetrics(), by=FIELDS, **settings)
        state.update_many(columns["label"], columns["score"], key=columns)
        return state
