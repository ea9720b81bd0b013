"""Reads `noderesource.dev/resources`, which states requests that a cgroup shows only roughly."""

from collections.abc import Mapping

from closeknit.cpupolicy.container import (
    Resources,
)
from closeknit.model.errors import InputError
from closeknit.model.idset import MAX_ID
from closeknit.model.pod import CPU, HUGE_PAGES, MEMORY, MILLI
from closeknit.model.runtime import STATED_RESOURCES
from closeknit.parse.annotation_text import YamlReader
from closeknit.parse.fields import Field
from closeknit.parse.quantity import parse_amount, read_milli, to_amount

MAX_BYTES = 16 << 10
MAX_CONTAINERS = 128
MAX_RESOURCES = 16  # in one list of requests or limits


def read_stated_resources(annotations: Mapping[str, str], container: str) -> Resources | None:
    """Return None if nothing usable is stated. `read_preferences` says what was wrong."""
    try:
        return stated_by_container(annotations).get(container)
    except InputError:
        return None


def stated_by_container(annotations: Mapping[str, str]) -> Mapping[str, Resources]:
    """Return the stated resources by container, or raise InputError."""
    text = annotations.get(STATED_RESOURCES)
    return {} if text is None else _read_stated(Field(text, STATED_RESOURCES))


def _stated_resources(document: Field) -> dict[str, Resources]:
    containers = document["initContainers"].entries() | document["containers"].entries()
    if len(containers) > MAX_CONTAINERS:
        raise document.error(f"has more than {MAX_CONTAINERS} containers", "Use fewer")
    return {name: _resources(field) for name, field in containers.items()}


_read_stated = YamlReader(_stated_resources, MAX_BYTES)


def _resources(field: Field) -> Resources:
    limits = _amounts(field["limits"])
    requests = limits | _amounts(field["requests"])  # as the API server fills them in
    try:
        huge_pages = {
            _page_size(name): amount
            for name, amount in requests.items()
            if amount and name.startswith(HUGE_PAGES)
        }
    except ValueError as error:
        raise field.error(str(error), "Write a page size as in hugepages-2Mi") from error
    return Resources(
        cpu=requests.get(CPU, 0),
        cpu_limit=limits.get(CPU, 0),
        memory=requests.get(MEMORY, 0),
        memory_limit=limits.get(MEMORY, 0),
        huge_pages=huge_pages,
    )


def _amounts(field: Field) -> dict[str, int]:
    if len(entries := field.entries()) > MAX_RESOURCES:
        raise field.error(f"has more than {MAX_RESOURCES} resources", "Use fewer")
    amounts = {name: to_amount(name, read_milli(value)) for name, value in entries.items()}
    if amounts.get(CPU, 0) > MAX_ID * MILLI:
        raise field[CPU].error(f"is more than {MAX_ID} CPUs", "Check the unit")
    return amounts


def _page_size(resource: str) -> int:
    if (size := parse_amount(MEMORY, resource.removeprefix(HUGE_PAGES))) <= 0:
        raise ValueError("has huge pages of no size")
    return size
