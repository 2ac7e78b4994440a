"""Resolves force-field names and their `<Include>` elements to files, and rejects undeclared code in them."""

import io
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from raysample.errors import InputError, format_suggestion

MISSING_OPENMM = "a molecule needs OpenMM to read it: install 'raysample[molecules]' on every node"
_SCRIPT_TAGS = "Script", "InitializationScript"
_EVALUATED_ATTRIBUTE = "useDispersionCorrection"  # OpenMM passes its value to eval()
_MAX_FILE_COUNT = 256


class ForceFieldFile(NamedTuple):
    name: str  # relative to the config's directory, or to OpenMM's data directory if `text` is None
    text: str | None  # None for a file that OpenMM bundles

    def create_source(self) -> str | io.StringIO:
        """Create an argument of `openmm.app.ForceField`, without the `<Include>` elements that it would misresolve."""
        if self.text is None:
            return str(_get_data_directory() / self.name)
        root = _parse_xml(self.name, self.text)
        for include in root.findall("Include"):
            root.remove(include)
        return io.StringIO(ElementTree.tostring(root, "unicode"))


@cache
def _get_data_directory() -> Path:
    spec = find_spec("openmm")
    if spec is None or spec.origin is None:
        raise InputError(MISSING_OPENMM)
    return Path(spec.origin).parent / "app" / "data"


@cache
def _list_bundled_names() -> list[str]:
    return sorted(path.relative_to(_get_data_directory()).as_posix() for path in _get_data_directory().rglob("*.xml"))


def _parse_xml(name: str, text: str) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(text.strip())
    except ElementTree.ParseError as error:
        raise InputError(f"model.forcefield: OpenMM cannot load it: {name} is not valid XML: {error}") from None


def _read_bundled_file(name: str) -> str:
    return (_get_data_directory() / name).read_text("utf-8")


def _list_includes(file: ForceFieldFile) -> list[str]:
    text = _read_bundled_file(file.name) if file.text is None else file.text
    if "<Include" not in text:  # parsing a large bundled file takes a second
        return []
    return [element.get("file", "") for element in _parse_xml(file.name, text).findall("Include")]


def _normalize_path(path: str | Path) -> str:
    return Path(os.path.normpath(path)).as_posix()


def resolve_force_fields(
    names: Sequence[str], read_user_file: Callable[[str], str | None]
) -> tuple[ForceFieldFile, ...]:
    """The files in `names` and all that they include, each once and in OpenMM's order.

    `read_user_file` returns the text at a path, or None if there is no such file. As in OpenMM, a user's file takes
    precedence over a bundled one, and an `<Include>` is first searched for in the directory of the file that has it.
    """
    resolved: dict[tuple[str, bool], ForceFieldFile] = {}

    def add_file(name: str, user_paths: Sequence[str], context: str) -> None:
        user_files = (ForceFieldFile(path, text) for path in user_paths if (text := read_user_file(path)) is not None)
        file = next(user_files, ForceFieldFile(name, None))
        if file.text is None and name not in (bundled := _list_bundled_names()):
            related = [other for other in bundled if other.startswith(name.removesuffix(".xml") + "-")]
            raise InputError(
                f"model.forcefield: {name!r}{context} is neither one of OpenMM's nor a file. "
                f"{format_suggestion(name, related or bundled)}"
            )
        if resolved.setdefault((_normalize_path(file.name), file.text is None), file) is file:
            queue.append(file)

    queue: list[ForceFieldFile] = []
    for name in names:
        add_file(name, [name], "")
    for file in queue:  # it grows during the iteration
        if len(queue) > _MAX_FILE_COUNT:
            raise InputError(f"model.forcefield: with its <Include> elements it has more than {_MAX_FILE_COUNT} files")
        for name in _list_includes(file):
            sibling, context = _normalize_path(Path(file.name).parent / name), f", which {file.name} includes,"
            if file.text is None:
                add_file(sibling, [], context)
            else:
                add_file(name, [sibling, name], context)
    return tuple(queue)


def resolve_stored_force_fields(names: Sequence[str], files: Mapping[str, str]) -> tuple[ForceFieldFile, ...]:
    """`resolve_force_fields` over the `files` of a config.

    Older runs did not store included files, which OpenMM read from the working directory. They still are read there.
    """

    def read_unstored_file(path: str) -> str | None:
        if path in files or path in _list_bundled_names() or not Path(path).is_file():
            return files.get(path)
        return Path(path).read_text("utf-8-sig", errors="replace")

    try:
        return resolve_force_fields(names, files.get)
    except InputError:
        return resolve_force_fields(names, read_unstored_file)


def _find_code(name: str, text: str) -> Iterator[tuple[str, str]]:
    """A description and the source of each piece of Python that OpenMM would execute."""
    for element in _parse_xml(name, text).iter():
        if element.tag in _SCRIPT_TAGS:
            yield f"a <{element.tag}> element", (element.text or "").strip()
        if (value := element.get(_EVALUATED_ATTRIBUTE, "True").strip()) not in ("True", "False", "0", "1"):
            yield f"the attribute {_EVALUATED_ATTRIBUTE}={value[:40]!r}", value


@cache
def _read_bundled_scripts() -> set[str]:
    """Read the bundled scripts, which users' copies may contain. Parsing only their elements is much faster."""
    pattern = re.compile(rf"<({'|'.join(_SCRIPT_TAGS)})>.*?</\1>", re.DOTALL)
    elements = (
        (name, match[0]) for name in _list_bundled_names() for match in pattern.finditer(_read_bundled_file(name))
    )
    return {source for name, element in elements for _, source in _find_code(name, element)}


def reject_undeclared_code(force_fields: Sequence[ForceFieldFile], declared_names: Collection[str]) -> None:
    declared_paths = set(map(_normalize_path, declared_names))
    for name, text in force_fields:
        if text is None or _normalize_path(name) in declared_paths:
            continue
        for description, source in _find_code(name, text):
            if source not in _read_bundled_scripts():
                raise InputError(
                    f"model.forcefield: {name} has {description}, which OpenMM would execute as Python. "
                    f"If you trust that file, declare it as code with model.allow_scripts = {[*declared_names, name]}"
                )
