"""Reading a user's text file."""

import io
import re
from pathlib import Path

from raysample.errors import InputError


def read_text(path: Path, limit: int) -> str:
    if re.search(r"[\0-\x1f]", str(path)):  # TOML makes a tab of the \t in "data\thermo.csv"
        raise InputError(f"the path {str(path)!r} has a control character in it; write paths with /, not \\")
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise InputError(f"{path} is larger than the limit of {limit // 2**20} MiB")
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8") from None
