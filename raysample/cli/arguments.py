"""Arguments shared by both command groups."""

from typing import Annotated

import typer

RunPath = Annotated[str, typer.Argument(metavar="RUN", help="A directory or an s3:// URL.")]
