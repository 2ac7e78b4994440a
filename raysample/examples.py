"""Listing and copying of the example configs."""

from pathlib import Path

from raysample.errors import InputError, format_suggestion

_PACKAGE_DIR = Path(__file__).parent
# The configs are inside the package in a wheel, and next to it in a source checkout.
_CONFIG_DIR = _PACKAGE_DIR / "configs" if (_PACKAGE_DIR / "configs").is_dir() else _PACKAGE_DIR.parent / "configs"


def list_examples() -> dict[str, str]:
    """Map each example's name to the comment on its first line."""
    return {
        path.stem: path.read_text("utf-8").partition("\n")[0].lstrip("# ")
        for path in sorted(_CONFIG_DIR.glob("*.toml"))
    }


def copy_example(name: str, output_directory: Path) -> list[Path]:
    from raysample.config.settings import Config

    name = name.removesuffix(".toml")
    if name not in list_examples():
        raise InputError(f"unknown example {name!r}. {format_suggestion(name, list_examples())}")
    config_path = _CONFIG_DIR / f"{name}.toml"
    sources = [config_path, *(_CONFIG_DIR / path for path in Config.load(config_path).files)]
    destinations = [output_directory / source.name for source in sources]
    for source, destination in zip(sources, destinations, strict=True):
        if destination.exists() and destination.read_bytes() != source.read_bytes():
            raise InputError(f"{destination} already exists and differs from the example; move it first")
    for source, destination in zip(sources, destinations, strict=True):
        destination.write_bytes(source.read_bytes())
    return destinations
