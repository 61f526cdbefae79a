"""The commands and their arguments. Each imports what it needs when run, so that `--help` stays instant."""

import gc
from pathlib import Path
from typing import Annotated

import typer

from jmjax.cli.terminal import errors_as_messages, exit_on_interrupt, show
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
    # Importing JAX makes very many objects that live to the end. Searching them for garbage again and again,
    # and once more at exit, would take a fifth of a small fit's time.
    gc.set_threshold(100_000)
    try:
        app(prog_name="jmjax")
    finally:
        gc.freeze()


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
    Path | None, typer.Option(metavar="DIR", help="Also write the report and its tables to this folder.")
]


@app.command()
def fit(config: ConfigPath, out: Out = None) -> None:
    """Fit the model in a config and print the report."""
    _run("fit", config, out)


@app.command()
def sample(
    config: ConfigPath,
    out: Out = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Repeat a run.")] = None,
    checkpoint: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep the run's state here, and go on from it.")
    ] = None,
) -> None:
    """Sample the posterior of the model in a config and print the report."""
    _run("sample", config, out, seed=seed, checkpoint=checkpoint)


def _run(verb: str, config: Path, out: Path | None, **overrides: object) -> None:
    from jmjax.cli.config import read_config
    from jmjax.cli.outputs import check_folder, keep_unconverged, write_results
    from jmjax.cli.tables import input_files, read_tables

    with errors_as_messages():
        job = read_config(config)
        arguments = {**job.options[verb], **{name: v for name, v in overrides.items() if v is not None}}
        if out is not None:
            kept = [arguments["checkpoint"]] if "checkpoint" in arguments else []
            check_folder(out, inputs=[config, *input_files(job.tables), *kept], draws=verb == "sample")
        tables = read_tables(job.tables, job.model.spec)
        try:
            result = getattr(job.model, verb)(tables.get("visits"), tables.get("subjects"), **arguments)
        except FitError as error:
            if out is None or verb != "sample" or error.partial is None:
                raise
            raise JmjaxError(f"{error} {keep_unconverged(out, error.partial)}") from None
        # Neither a closed pipe nor a full disk may cost the user the other copy of the results.
        try:
            show(str(result))
        finally:
            if out is not None:
                write_results(out, result)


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
