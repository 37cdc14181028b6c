"""A FastAPI model server that reports to a monitor. Any number of replicas may run it:

    streammetrics serve --threshold 0.05 --by campaign
    MONITOR_URL=http://127.0.0.1:8000 uvicorn replica:app --port 8001 --workers 4

Run as a script, it starts a monitor and one replica, and plays generated traffic through them.
"""

import os
import re
import subprocess
import sys
import tempfile
import urllib.request as http
from contextlib import asynccontextmanager, contextmanager

from fastapi import FastAPI, Request
from pydantic import BaseModel

import streammetrics as sm
from streammetrics.io.generated import click_feed


class Outcome(BaseModel):
    """The page echoes the score that it was served, so any replica can take its outcome."""

    campaign: str
    pctr: float
    clicked: bool


@asynccontextmanager
async def lifespan(app):
    template = sm.BinaryMetrics(threshold=0.05)
    # Leaving this block flushes. Uvicorn ends on SIGTERM without running exit handlers.
    with sm.Reporter(os.environ["MONITOR_URL"], template, by="campaign") as reporter:
        yield {"reporter": reporter}


app = FastAPI(lifespan=lifespan)


@app.post("/outcomes", status_code=204)
async def record(outcome: Outcome, request: Request):
    request.state.reporter.update(outcome.clicked, outcome.pctr, key=outcome.campaign)


@contextmanager
def running(*arguments, **environment):
    """A server on a free port, and its address. It is stopped as an orchestrator would stop it."""
    command = [sys.executable, "-m", *arguments, "--port", "0"]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=os.environ | environment, **output) as server:
        try:
            addresses = (re.search(r"http://[\d.:]+", line) for line in server.stdout)
            yield next(filter(None, addresses))[0]
        finally:
            server.terminate()
            server.communicate()


def play_traffic(folder):
    clicks, scores = click_feed(300, rate=0.1)
    serve = ["streammetrics", "serve", "--state", folder, "--threshold", "0.05", "--by", "campaign"]
    uvicorn = ["uvicorn", "replica:app", "--app-dir", os.path.dirname(__file__), "--no-access-log"]
    with running(*serve) as monitor:
        with running(*uvicorn, MONITOR_URL=monitor) as replica:
            for click, pctr in zip(clicks.tolist(), scores.tolist(), strict=True):
                body = Outcome(campaign="spring", pctr=pctr, clicked=click).model_dump_json()
                headers = {"Content-Type": "application/json"}
                http.urlopen(http.Request(f"{replica}/outcomes", body.encode(), headers)).close()
        seen = sm.from_bytes(http.urlopen(f"{monitor}/api/state").read()).total()
    print(f"The monitor has {seen.count} events from the replica, with AUC {seen.roc_auc():.4f}.")

    alone = sm.BinaryMetrics()
    alone.update_many(clicks, scores)
    assert (seen.count, seen.roc_auc()) == (alone.count, alone.roc_auc())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        play_traffic(scratch)
