"""Validate across `torch.distributed` ranks, and log the metrics of the whole set.

States add, so shards may be uneven. `DistributedSampler` would pad them with repeated rows, and
those would be counted twice.
"""

import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset

import streammetrics as sm

RANKS, ROWS = 2, 1001


def merge_ranks(state):
    """The sum of every rank's state. All ranks must call this, and all get the result."""
    states = [None] * dist.get_world_size()
    dist.all_gather_object(states, state.to_bytes())
    return sum(map(sm.from_bytes, states))


def validate(model, dataset, rows):
    state = sm.BinaryMetrics(score_type="logit")
    with torch.no_grad():
        for features, labels in DataLoader(dataset, batch_size=128, sampler=rows):
            state.update_many(labels, model(features).squeeze(1))
    return state


def work(rank, meeting_place):
    dist.init_process_group("gloo", meeting_place, rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    features, model = torch.randn(ROWS, 4), torch.nn.Linear(4, 1)
    labels = torch.rand(ROWS) < torch.sigmoid(3 * model(features).squeeze(1))
    dataset = TensorDataset(features, labels)

    total = merge_ranks(validate(model, dataset, range(rank, ROWS, RANKS)))
    if rank == 0:
        print(total.figures())  # plain numbers, for wandb.log or mlflow.log_metrics
        alone = validate(model, dataset, range(ROWS))
        assert total.count == ROWS
        assert abs(total.roc_auc() - alone.roc_auc()) < 1e-6
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        address = Path(folder, "ranks").as_uri()
        torch.multiprocessing.start_processes(work, (address,), RANKS, start_method="fork")
