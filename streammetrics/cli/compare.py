"""`streammetrics compare`."""

from typing import Annotated

import click

from streammetrics.cli.delivery import Delivery
from streammetrics.cli.gate import Gate
from streammetrics.cli.inputs import evaluate
from streammetrics.cli.options import Given, Paths, with_options
from streammetrics.io.spec import JobSpec, JoinSpec, ReadOptions, column


@with_options(
    *("score", "prediction", "trials", "unlabelled", "classes", "one_vs_one"),
    *("reference", "accumulator", "group", "versus", "provisional"),
)
def compare(
    files: Paths = None,
    *,
    score: Annotated[list[str], column("Give it twice: model A's score, then B's.")],
    prediction: Annotated[
        list[str] | None, column("With --score-type confidence: A's predicted class, then B's.")
    ] = None,
    job: Annotated[Given, JobSpec],
    join: Annotated[Given, JoinSpec],
    gate: Gate,
    reading: ReadOptions,
    delivery: Delivery,
) -> None:
    """Say which of two models did better on the same events."""
    scores = score[0].split(",") if len(score) == 1 else score
    if len(scores) != 2:
        raise click.BadParameter("Name two models: --score A --score B", param_hint="--score")
    job |= {"score": scores[0], "versus": scores[1]}
    job |= {"prediction": ",".join(prediction)} if prediction else {}
    evaluation, gate = evaluate(files, job, reading, join, gate, delivery)
    names = evaluation.titles["score_a"], evaluation.titles["score_b"]
    report = evaluation.report()
    from streammetrics.accumulators.comparison import name_models

    name_models(report, names)
    gate.deliver(delivery, evaluation.state, report)
