"""`tuner doctor`."""

import typer

from tuner.cli import options


def doctor(db: options.Db = None, json: options.Json = False) -> None:
    """Say what this machine can do, and what is missing. Exits 1 if it cannot tune."""
    from tuner.cli import output
    from tuner.cli.checks import examine

    findings = examine(db)
    if json:
        output.print_json([finding._asdict() for finding in findings])
    else:
        output.print_table(["part", "state", "detail"], findings)
    if any(finding.state == "broken" for finding in findings):
        raise typer.Exit(1)
