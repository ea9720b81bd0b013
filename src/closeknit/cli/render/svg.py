"""Draws a machine as SVG: sockets contain NUMA nodes, which contain cores and devices."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, cycle, product
from string import ascii_uppercase

from msgspec import Struct

from closeknit.allocator.describe import ContainerPlan, Occupancy
from closeknit.cli.render import hardware
from closeknit.cli.render.boxes import (
    GAP,
    INK,
    PAD,
    Box,
    aligned,
    document,
    flow,
    framed,
    label,
    outlined,
    row,
    stack,
    with_tip,
)
from closeknit.cli.render.hardware import Part, Switch
from closeknit.cli.render.matrix import UNKNOWN, Matrix
from closeknit.model import wording
from closeknit.model.devices import DeviceType
from closeknit.model.idset import CpuSet
from closeknit.model.machine import CoreKind, Machine, NumaNode
from closeknit.model.pci import Distance

CELL_WIDTH = 28
_CHIP_HEIGHT = 16
_ENTRY_WIDTH = 330
_MOST_NAMES = 6
_MOST_FULL_ENTRIES = 30  # a longer legend shows only names, and puts the details in tooltips
# Containers' colours are light enough for dark text. Grey is kept for the CPU states.
_COLOURS = (
    *("#7cc4f5", "#ffb45e", "#7fd8a4", "#f5a0c8", "#f3e164", "#b9a5f5"),
    *("#ff9585", "#66d9d9", "#c0dc6c", "#dbb58f", "#a3b8ff", "#e9a6f2"),
)

_CORE_GAP = 4
_MOST_CORES_IN_A_ROW = 16
_NODE_WIDTH = _MOST_CORES_IN_A_ROW * (CELL_WIDTH + _CORE_GAP) - _CORE_GAP
_SWITCH_PAD = 5
_LEAST_CARD_WIDTH = 200
_PAGE_WIDTH = 2 * (_NODE_WIDTH + 4 * PAD) + GAP  # two of the widest sockets
_LEAST_WIDTH = 680  # for the heading and two columns of the legend

_SOCKET = "#eef1f4", "#7b8794"
_NODE = "#fbfcfd", "#b4bdc7"
_SWITCH = "#f3f5f7", "#cbd2d9"
_CARDS = {
    DeviceType.GPU: ("#fff", "#323f4b"),
    DeviceType.NIC: ("#f2f8ff", "#3f77b5"),
    DeviceType.NVME: ("#fff", "#9aa5b1"),
    DeviceType.OTHER: ("#fff", "#9aa5b1"),
}
_MATRIX_CELL = 36
_DISTANCES = {
    Distance.SELF: "#fff",
    Distance.SWITCH: "#7fd8a4",
    Distance.SWITCHES: "#b9e9cd",
    Distance.HOST_BRIDGE: "#e2f3d3",
    Distance.NODE: "#fbf3c4",
    Distance.SYSTEM: "#f9d5cd",
    None: "#d5dae0",
}


class Paint(Struct, frozen=True):
    """A colour with its mark: capitals for a container, a lower-case word for a CPU state."""

    meaning: str
    mark: str
    fill: str
    ink: str = INK


_PLAIN = Paint("", "", "#fff")
_SHARED = Paint("shared", "", "#fff")
_IN_NO_BALLOON = Paint("idle", "", "#fff")
_ISOLATED = Paint("isolated", "iso", "#e3f0ec")
_FREE_ISOLATED = Paint("isolated and free", "iso", "#e3f0ec")
_RESERVED = Paint("reserved", "res", "#616e7c", "#fff")
_IDLE = Paint("held idle", "idle", "#d5dae0")
_UNAVAILABLE = Paint("not available", "n/a", "#1f2933", "#fff")


def machine_svg(
    machine: Machine, occupancy: Occupancy | None = None, matrix: Matrix | None = None
) -> str:
    legend = _Legend(machine, occupancy)
    body = _Drawing(machine, legend).body()
    limit = max(body.width, _LEAST_WIDTH)
    name, totals = hardware.machine_name(machine), ", ".join(hardware.totals(machine))
    head = [label(name, limit, size=15, bold=True), label(totals, limit)]
    if machine.offline_cpus:
        head.append(label(f"Offline: {_cpu_list(machine.offline_cpus)}", limit))
    boxes = [stack(head), body, legend.draw(limit), *([_matrix(matrix)] if matrix else [])]
    return document(stack(boxes, 12), f"{name}: {totals}")


def matrix_svg(matrix: Matrix) -> str:
    return document(_matrix(matrix), "Distances between GPUs, NICs and CPUs")


def _matrix(matrix: Matrix) -> Box:
    def cell(text: str, fill: str = "#fff", weight: str = "normal") -> Box:
        markup = (
            f'<rect width="{_MATRIX_CELL}" height="{_CHIP_HEIGHT}" fill="{fill}" stroke="#fff"/>'
            f'<text x="{_MATRIX_CELL // 2}" y="12" font-size="10" font-weight="{weight}" '
            f'text-anchor="middle">{text}</text>'
        )
        return Box(_MATRIX_CELL, _CHIP_HEIGHT, markup)

    def column(title: str, texts: Iterable[str], bold: bool = False) -> Box:
        head = label(title, _ENTRY_WIDTH, bold=True)
        return stack([head, *(label(text, _ENTRY_WIDTH, bold=bold) for text in texts)], 1)

    rows = matrix.rows
    grid = (
        stack(
            [
                cell(one.label, weight="bold"),
                *(cell(far or UNKNOWN, _DISTANCES[far]) for far in one.distances),
            ]
        )
        for one in rows
    )
    table = [
        column("", (one.label for one in rows), bold=True),
        column("", (one.device.name for one in rows)),
        row(grid, 0),
        *(column(title, cells) for title, cells in matrix.affinity()),
    ]
    lines = (*(f"{mark}: {meaning}" for mark, meaning in matrix.legend()), *matrix.notes())
    return stack([row(table), stack(label(line, _PAGE_WIDTH) for line in lines)], GAP)


class _Drawing:
    def __init__(self, machine: Machine, legend: "_Legend") -> None:
        self._machine, self._legend = machine, legend
        self._parts = hardware.parts_by_node(machine)
        # Firmware seldom names the node when there is only one.
        if len(machine.numa_nodes) == 1 and (unplaced := self._parts.pop(None, None)):
            self._parts.setdefault(machine.numa_nodes[0].id, []).extend(unplaced)

    def body(self) -> Box:
        groups = hardware.package_groups(self._machine)
        limit = _PAGE_WIDTH - 2 * PAD if len(groups) == 1 else _NODE_WIDTH + 2 * PAD
        sockets = flow((self._socket(ids, limit) for ids in groups), _PAGE_WIDTH)
        return stack([sockets, flow(self._outside_sockets(), _PAGE_WIDTH)], GAP)

    def _socket(self, ids: Sequence[int], limit: int) -> Box:
        machine = self._machine
        cpus = CpuSet.union(package.cpus for package in machine.packages if package.id in ids)
        nodes = [self._node(node) for node in machine.numa_nodes if node.cpus & cpus]
        if without_node := cpus - CpuSet.union(node.cpus for node in machine.numa_nodes):
            nodes.append(self._panel("NUMA node unknown", "", without_node, ()))
        title = f"Socket {ids[0]}" if len(ids) == 1 else wording.count(len(ids), "socket")
        cores = wording.count(sum(core.package in ids for core in machine.cores), "core")
        return framed(stack([_heading(title, cores), flow(nodes, limit)], 4), *_SOCKET)

    def _outside_sockets(self) -> Iterator[Box]:
        nodes = self._machine.numa_nodes
        yield from (self._node(node) for node in nodes if not node.cpus)
        for number, parts in self._parts.items():
            if number not in {node.id for node in nodes}:
                title = "NUMA node unknown" if number is None else f"NUMA node {number}"
                yield self._panel(title, "", CpuSet(), parts)

    def _node(self, node: NumaNode) -> Box:
        facts = ("" if node.cpus else "no CPUs, ") + hardware.memory_of(node)
        return self._panel(f"NUMA node {node.id}", facts, node.cpus, self._parts.get(node.id, ()))

    def _panel(self, title: str, facts: str, cpus: CpuSet, parts: Sequence[Part]) -> Box:
        cards = self._cards(hardware.under_switches(parts), _NODE_WIDTH)
        return framed(stack([_heading(title, facts), *self._cores(cpus), cards], 5), *_NODE)

    def _cores(self, cpus: CpuSet) -> Iterator[Box]:
        """Draw each core as a column of its threads."""
        hybrid = any(core.kind is CoreKind.EFFICIENT for core in self._machine.cores)
        for kind in CoreKind:
            cores = [
                outlined(stack(map(self._legend.thread, core.cpus & cpus)))
                for core in self._machine.cores
                if core.kind is kind and core.cpus & cpus
            ]
            if hybrid and cores:
                yield label(wording.count(len(cores), f"{kind} core"), _NODE_WIDTH, size=10)
            yield flow(cores, _NODE_WIDTH, _CORE_GAP)

    def _cards(self, parts: Sequence[Part | Switch], width: int) -> Box:
        """Draw two cards in a row, and a switch as a frame around its cards."""
        card_width = max((width - GAP) // 2 - 2 * PAD, _LEAST_CARD_WIDTH)
        boxes = []
        for part in parts:
            if isinstance(part, Switch):
                inner = max(width - 2 * _SWITCH_PAD, _LEAST_CARD_WIDTH)
                title = label(f"PCIe switch {part.address}", inner, size=10)
                content = stack([title, self._cards(part.below, inner)], 2)
                whole = Box(max(inner, content.width), content.height, content.markup)
                boxes.append(framed(whole, *_SWITCH, _SWITCH_PAD))
            else:
                boxes += (self._card(one, card_width) for one in (part, *part.vfs))
        return flow(boxes, width)

    def _card(self, part: Part, width: int) -> Box:
        title = (*part.names[:1], part.address or "")
        name = label(title[0], width // 2, bold=True)
        lines = [
            row([name, *(label(text, width - name.width - GAP) for text in title[1:])]),
            label(part.model, width, size=10),
            label(", ".join(part.facts), width, size=10),
        ]
        users = flow(map(_chip, self._legend.users_of(part)), width, _CORE_GAP)
        content = stack([stack(lines), users], 3)
        card = framed(Box(width, content.height, content.markup), *_CARDS[part.type])
        return with_tip(card, ", ".join((*part.names, part.model, *part.facts)))


def _heading(title: str, facts: str) -> Box:
    name = label(title, _NODE_WIDTH // 2, bold=True)
    return row([name, label(facts, _NODE_WIDTH - name.width - GAP)])


class _Legend:
    """Assigns a paint to each CPU and container, and draws the legend."""

    def __init__(self, machine: Machine, occupancy: Occupancy | None) -> None:
        occupants = occupancy.occupants if occupancy else ()
        # A container with no exclusive CPU or device is not drawn, so it needs no colour.
        owners = [one for one in occupants if one.exclusive_cpus or _devices(one)]
        self._others = [one for one in occupants if not (one.exclusive_cpus or _devices(one))]
        self._owners = [
            (Paint(one.name, mark, colour), one)
            for one, mark, colour in zip(owners, _marks(), cycle(_COLOURS))
        ]
        self._states = _states(machine, occupancy)
        self._cpus = {cpu: paint for paint, cpus in self._states for cpu in cpus}
        for paint, owner in self._owners:
            self._cpus |= dict.fromkeys(owner.exclusive_cpus, paint)
        self._has_marks = any(paint.mark for paint in self._cpus.values())

    def thread(self, cpu: int) -> Box:
        paint = self._cpus.get(cpu, _PLAIN)
        height, y, size = (25, 10, 9) if self._has_marks else (18, 13, 10)
        number = f'<text x="{CELL_WIDTH // 2}" y="{y}" font-size="{size}">{cpu}</text>'
        tip = f"CPU {cpu}: {paint.meaning}" if paint.meaning else f"CPU {cpu}"
        return _tile(paint, height, number + _mark(paint, 22), tip)

    def users_of(self, part: Part) -> list[Paint]:
        names = {part.address, *part.names}
        return [paint for paint, owner in self._owners if not names.isdisjoint(_devices(owner))]

    def draw(self, limit: int) -> Box:
        states = [
            row([_chip(paint), label(f"{paint.meaning} ({len(cpus)})", limit)], 5)
            for paint, cpus in self._states
            if cpus
        ]
        brief = len(self._owners) > _MOST_FULL_ENTRIES
        owners = aligned([_entry(paint, owner, brief) for paint, owner in self._owners])
        rows = [flow(states, limit, 2 * GAP), flow(owners, limit, 4 if brief else GAP)]
        return stack([*rows, *self._sharers(limit)], GAP)

    def _sharers(self, limit: int) -> Iterator[Box]:
        pools = defaultdict(list)
        for one in self._others:
            pools[_runs_on(one)].append(one.name)
        for cpus, names in pools.items():
            where = f"on {cpus}" if cpus else "not pinned"
            shown = [label(name, _ENTRY_WIDTH) for name in names[:_MOST_NAMES]]
            if rest := names[_MOST_NAMES:]:
                shown.append(label(f"and {len(rest)} more", limit))
            head = label(f"{wording.count(len(names), 'container')} {where}", limit, bold=True)
            spaced = (Box(box.width + 2 * GAP, box.height, box.markup) for box in shown)
            yield stack([head, flow(spaced, limit, 0)])


def _runs_on(container: ContainerPlan) -> str:
    """Name the CPUs that it uses and does not own, if there are any."""
    kind = "claimed" if container.is_on_claims else "shared"
    return f"{kind} {_cpu_list(container.shared_cpus)}" if container.shared_cpus else ""


def _devices(owner: ContainerPlan) -> list[str]:
    return list(dict.fromkeys((*owner.gpus, *(device.name for device in owner.devices))))


def _marks() -> Iterator[str]:
    for length in count(1):
        yield from map("".join, product(ascii_uppercase, repeat=length))


def _states(machine: Machine, occupancy: Occupancy | None) -> list[tuple[Paint, CpuSet]]:
    if occupancy is None:
        return [(_ISOLATED, machine.isolated_cpus & machine.cpus)]
    left = machine.cpus - CpuSet.union(one.exclusive_cpus for one in occupancy.occupants)
    states = []
    for paint, cpus in (
        (_UNAVAILABLE, occupancy.unavailable),
        (_IDLE, occupancy.idle),
        (_RESERVED, occupancy.reserved),
        (_FREE_ISOLATED, occupancy.free_isolated),
        (_IN_NO_BALLOON if occupancy.has_balloons else _SHARED, machine.cpus),
    ):
        states.append((paint, cpus & left))
        left -= cpus
    return states[::-1]


def _entry(paint: Paint, owner: ContainerPlan, brief: bool) -> Box:
    facts = _devices(owner)
    if owner.exclusive_cpus:
        facts.append(_cpu_list(owner.exclusive_cpus))
    if owner.shared_cpus:
        facts.append(_runs_on(owner))
    has, limit = ", ".join(facts), _ENTRY_WIDTH - CELL_WIDTH
    if brief:
        words = label(owner.name, limit * 3 // 4, size=10)
    else:
        words = stack([label(owner.name, limit, bold=True), label(has, limit, size=10)])
    return row([_chip(paint), with_tip(words, f"{owner.name}: {has}")], 5)


def _cpu_list(cpus: CpuSet) -> str:
    return f"{'CPUs' if len(cpus) > 1 else 'CPU'} {cpus}"


def _chip(paint: Paint) -> Box:
    return outlined(_tile(paint, _CHIP_HEIGHT, _mark(paint, 12), paint.meaning))


def _tile(paint: Paint, height: int, text: str, tip: str) -> Box:
    shape = f'<rect width="{CELL_WIDTH}" height="{height}" fill="{paint.fill}" stroke="#c3cad2"/>'
    markup = f'{shape}<g text-anchor="middle" fill="{paint.ink}">{text}</g>'
    return with_tip(Box(CELL_WIDTH, height, markup), tip)


def _mark(paint: Paint, y: int) -> str:
    style = 'font-size="12" font-weight="bold"' if paint.mark.isupper() else 'font-size="10"'
    return paint.mark and f'<text x="{CELL_WIDTH // 2}" y="{y}" {style}>{paint.mark}</text>'
