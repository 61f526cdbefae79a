"""The commands and their arguments. Each imports what it needs when run, so that `--help` stays instant."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from jmjax.cli import arguments as a
from jmjax.cli.process import exit_on_interrupt, short_lived
from jmjax.cli.terminal import errors_as_messages, show
from jmjax.errors import FitError, JmjaxError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def main() -> None:
    exit_on_interrupt()
    with short_lived():
        app(prog_name="jmjax")


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        show(f"jmjax {version('jmjax')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Joint models of longitudinal markers and event times."""


ConfigPath = Annotated[Path, typer.Argument(help="A TOML file; 'jmjax init' writes one.")]
Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Also write the saved fit, its tables and plots to this folder."),
]
Checkpoint = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Keep the run's state here, and go on from it.")
]
Plots = Annotated[bool, typer.Option(help="Whether --out gets a page of diagnostic plots.")]


@app.command()
def fit(
    config: ConfigPath,
    out: Out = None,
    table: a.Table = None,
    checkpoint: Checkpoint = None,
    devices: a.Devices = None,
    precision: a.Precision = None,
    plots: Plots = True,
    cluster: a.Cluster = None,
) -> None:
    """Fit the model in a config and print the report."""
    _connect(cluster, config)
    _run("fit", config, out, table, plots, checkpoint=checkpoint, devices=devices, precision=precision)


@app.command()
def sample(
    config: ConfigPath,
    out: Out = None,
    table: a.Table = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Repeat a run.")] = None,
    checkpoint: Checkpoint = None,
    devices: a.Devices = None,
    precision: a.Precision = None,
    plots: Plots = True,
    cluster: a.Cluster = None,
) -> None:
    """Sample the posterior of the model in a config and print the report."""
    _connect(cluster, config)
    _run(
        "sample",
        config,
        out,
        table,
        plots,
        seed=seed,
        checkpoint=checkpoint,
        devices=devices,
        precision=precision,
    )


def _connect(asked: bool | None, config: Path | None) -> None:
    if asked:
        from jmjax.cli.config import read_config
        from jmjax.runtime.cluster import connect

        with errors_as_messages():
            connect(**read_config(config, with_model=False).options["cluster"] if config else {})


def _run(
    verb: str, config: Path, out: Path | None, table: list[str] | None, plots: bool, **overrides: object
) -> None:
    from jmjax.cli.config import read_config
    from jmjax.cli.tables import as_arguments, input_files, read_tables, require_rows
    from jmjax.runtime.collectives import rank
    from jmjax.runtime.devices import using

    with errors_as_messages():
        job = read_config(config)
        paths = {**job.tables, **a.read_options(table=table).get("table", {})}
        require_rows(paths, job.model.spec)
        arguments = {**job.options[verb], **a.read_options(**overrides)}
        if out is not None:
            from jmjax.cli.outputs import check_folder, keep_unconverged, write_results

            kept = [arguments["checkpoint"]] if "checkpoint" in arguments else []
            check_folder(out, inputs=[config, *input_files(paths), *kept], draws=verb == "sample")
        tables = as_arguments(read_tables(paths, job.model.spec))
        try:
            result = getattr(job.model, verb)(**tables, **arguments)
        except FitError as error:
            if out is None or verb != "sample" or error.partial is None or rank():
                raise
            raise JmjaxError(f"{error} {keep_unconverged(out, error.partial)}") from None
        # Neither a closed pipe nor a full disk may cost the user the other copy of the results.
        try:
            if rank() == 0:
                show(str(result))
        finally:
            if out is not None:
                with using(arguments.get("devices")):
                    write_results(out, result, tables, plots)


@app.command()
def predict(
    saved: a.Saved,
    visits: a.Visits = None,
    subjects: a.Subjects = None,
    table: a.Table = None,
    config: a.Config = None,
    landmark: a.LandmarkOrColumn = None,
    times: a.Times = None,
    within: a.Within = None,
    markers: a.Markers = None,
    at: a.At = None,
    states: Annotated[
        bool | None, typer.Option("--states", help="The chance of being in each state.")
    ] = None,
    counts: Annotated[
        bool | None, typer.Option("--counts", help="How many recurrent events to expect.")
    ] = None,
    categories: Annotated[
        bool | None, typer.Option("--categories", help="The chance of each category of an ordinal marker.")
    ] = None,
    cure: Annotated[bool | None, typer.Option("--cure", help="The chance of being cured.")] = None,
    classes: Annotated[
        bool | None, typer.Option("--classes", help="The chance of each latent class.")
    ] = None,
    latent_states: Annotated[
        bool | None, typer.Option("--latent-states", help="The chance of each latent Markov state.")
    ] = None,
    measurement: Annotated[
        bool | None, typer.Option("--measurement", help="A marker's interval is for a new measurement.")
    ] = None,
    back_transform: a.BackTransform = None,
    level: a.Level = None,
    draws: Annotated[int | None, typer.Option(metavar="N", help="How many are behind the intervals.")] = None,
    devices: a.Devices = None,
    out: a.TableFile = None,
    cluster: a.Cluster = None,
) -> None:
    """Predict each subject's risks from a saved fit, or their --markers, --states, --counts or --cure.

    The tables need hold no outcomes, and --visits may be left out. '--level none' skips the intervals.
    """
    _connect(cluster, config)
    del cluster
    _apply("predict", **locals())


@app.command()
def score(
    saved: a.Saved,
    visits: a.Visits = None,
    subjects: a.Subjects = None,
    table: a.Table = None,
    config: a.Config = None,
    landmark: a.Landmarks = None,
    horizon: a.Horizon = None,
    within: a.Within = None,
    level: a.Level = None,
    devices: a.Devices = None,
    out: a.TableFile = None,
) -> None:
    """Score a saved fit's risks against the outcomes in the tables."""
    _apply("score", **locals())


@app.command()
def plot(
    saved: a.Saved,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .png, .pdf or .svg file to write.")],
    kind: Annotated[
        str | None, typer.Option(metavar="NAME", help=f"One of {', '.join(a.PLOTS)}. [default: the first]")
    ] = None,
    visits: a.Visits = None,
    subjects: a.Subjects = None,
    table: a.Table = None,
    config: a.Config = None,
    id: Annotated[str | None, typer.Option("--id", metavar="ID", help="Plot this patient.")] = None,
    landmark: a.LandmarkOrColumn = None,
    times: a.Times = None,
    horizon: a.Horizon = None,
    within: a.Within = None,
    markers: a.Markers = None,
    back_transform: a.BackTransform = None,
    by: Annotated[str | None, typer.Option(metavar="COLUMN", help="Plot its groups apart.")] = None,
    at: a.At = None,
    per: Annotated[str | None, typer.Option(metavar="STEP", help="unit, sd, doubling or a number.")] = None,
    part: Annotated[str | None, typer.Option(metavar="NAME", help="The part whose effects to draw.")] = None,
    term: Annotated[str | None, typer.Option(metavar="NAME", help="The curve to draw.")] = None,
    reference: Annotated[float | None, typer.Option(metavar="X", help="Compare a curve with here.")] = None,
    groups: Annotated[int | None, typer.Option(metavar="N", help="How many groups of risk.")] = None,
    smooth: Annotated[bool | None, typer.Option("--smooth", help="A curve instead of groups.")] = None,
    parts: Annotated[list[str] | None, typer.Option(metavar="NAME,...", help="Trace these parts.")] = None,
    terms: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Trace this term; repeatable.")
    ] = None,
    level: a.Level = None,
) -> None:
    """Draw one of a saved fit's figures."""
    _apply("plot", **locals())


def _apply(verb: str, saved: Path, **given: object) -> None:
    with errors_as_messages():
        options = a.read_options(**given)
        from jmjax.cli import applying

        getattr(applying, verb)(saved, options)


Workers = Annotated[int | None, typer.Option(metavar="N", help="How many processes. [default: one a core]")]
StudyPlot = Annotated[bool, typer.Option(help="Whether --out gets the study's plot.")]


@app.command()
def study(
    config: Annotated[Path, typer.Argument(help="A TOML file with a model and a [study] section.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keep results here as they finish, and go on from them."),
    ] = None,
    shard: Annotated[
        str | None, typer.Option(metavar="I/N", help="Run share I of N, counting from 1.")
    ] = None,
    replicates: Annotated[int | None, typer.Option(metavar="N", help="Instead of the config's.")] = None,
    workers: Workers = None,
    devices: a.Devices = None,
    plots: StudyPlot = True,
    cluster: a.Cluster = None,
) -> None:
    """Run the simulation study in a config and print its summary."""
    from jmjax.cli import studying

    _connect(cluster, config)
    with errors_as_messages():
        studying.study(
            config,
            out,
            plots,
            shard,
            **a.read_options(replicates=replicates, workers=workers, devices=devices),
        )


@app.command()
def merge(
    folders: Annotated[list[Path], typer.Argument(help="The folders that a study's shards wrote.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the tables and the plot here.")
    ] = None,
    plots: StudyPlot = True,
) -> None:
    """Print the summary of a study's shards. It fails if any replicate is missing."""
    from jmjax.cli import studying

    with errors_as_messages():
        studying.merge(folders, out, plots)


@app.command()
def power(
    config: Annotated[Path, typer.Argument(help="A TOML file with a model and a [power] section.")],
    method: Annotated[
        str | None, typer.Option(metavar="NAME", help="'information' is quick. [default: simulation]")
    ] = None,
    workers: Workers = None,
    devices: a.Devices = None,
) -> None:
    """Print the power of the trial in a config, and the sample size for a target."""
    from jmjax.cli import studying

    with errors_as_messages():
        studying.power(config, **a.read_options(method=method, workers=workers, devices=devices))


@app.command()
def doctor(devices: a.Devices = None) -> None:
    """Report the versions, devices, precision and compile cache, and check a small fit."""
    from jmjax.cli.doctor import findings

    with errors_as_messages():
        for name, found in findings(**a.read_options(devices=devices)):
            show(f"{name:15}{found}")


@app.command()
def init(
    path: Annotated[Path, typer.Argument(help="The file to create.")] = Path("jmjax.toml"),
) -> None:
    """Write a commented starter config that runs on the example data."""
    starter = Path(__file__).with_name("starter.toml").read_bytes()
    with errors_as_messages():
        if path.is_dir():
            path /= "jmjax.toml"
        if path.exists():
            raise JmjaxError(f"{path} already exists. Give another name, or remove it first.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as file:
            file.write(starter)
        show(f"Wrote {path}. Run it with 'jmjax fit', then edit it for your own data.")
