"""`qserve export`."""

from __future__ import annotations

import signal
from pathlib import Path
from typing import Any

import click

from ..options import Options
from .flags import model_options
from .terminal import one_line


@click.command()
@click.argument("model")
@click.argument("out_dir", type=click.Path(path_type=Path))
@model_options
def export(model: str, out_dir: Path, options: dict[str, Any]) -> None:
    """Write MODEL, dequantized to --dtype, as a plain Hugging Face folder. OUT_DIR must be new or empty."""
    from ..tools.export import export_model

    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that being stopped cleans up too
    try:
        dtype = export_model(model, out_dir, Options(**options))
    finally:
        signal.signal(signal.SIGTERM, before)
    click.echo(one_line(f"wrote {out_dir} in {dtype}"))
