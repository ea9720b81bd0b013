"""The roles of custom resources, as `explain` and `plan` show them before their answers."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from closeknit.cli.render.plain import BOLD, styled, table

if TYPE_CHECKING:
    from closeknit.parse.manifests import WorkloadRole


def role_lines(roles: Sequence["WorkloadRole"]) -> Iterator[str]:
    for (kind, name), own in groupby(roles, lambda role: (role.kind, role.workload)):
        yield f"{styled(f'{kind} {name}', BOLD)}: one pod stands for each role"
        rows = [
            (
                role.name or "-",
                "unknown" if role.replicas is None else str(role.replicas),
                role.pod,
            )
            for role in own
        ]
        yield from table(("ROLE", "REPLICAS", "POD"), rows)
        yield ""


def roles_document(roles: Sequence["WorkloadRole"]) -> dict[str, object]:
    listed = [
        {
            "kind": role.kind,
            "workload": role.workload,
            "role": role.name,
            "replicas": role.replicas,
            "pod": role.pod,
        }
        for role in roles
    ]
    return {"roles": listed} if listed else {}
