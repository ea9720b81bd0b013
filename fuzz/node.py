"""A node's own files, as a live root or a snapshot has them. An input replaces one of them."""

import gzip
import io
import tarfile
from contextlib import contextmanager, suppress
from posixpath import basename

from closeknit.api.explain import explain_pods
from closeknit.cli.render.plain import to_json
from closeknit.cli.topology import machine_document
from closeknit.deviceplugin.granted import granted_ids, grants
from closeknit.doctor.probes.audit_log import decode_denials
from closeknit.doctor.probes.node import read_environment
from closeknit.gpu.labels import build_labels
from closeknit.gpu.settings import LabelSettings
from closeknit.host.discovery import cdi
from closeknit.host.discovery.devices import read_devices
from closeknit.host.discovery.machine import discover_machine
from closeknit.host.files.archive import packer_for, unpack, unpack_bytes
from closeknit.host.files.tree import Tree
from closeknit.host.root import Root
from closeknit.kubelet.claims import decode_claims
from closeknit.kubelet.node import node_of, read_kubelet
from closeknit.kubelet.state import decode_assignments, decode_devices
from closeknit.model.errors import InputError
from closeknit.model.node_paths import KubeletPaths
from closeknit.model.pod import ContainerSpec, Pod
from closeknit.parse.mountinfo import MountTable
from closeknit.samples.catalog import build_sample
from fuzz.target import FIXTURES, JSON_WORDS, YAML_WORDS, Target, as_text

_LAPTOP, _GPU_SERVER = build_sample("laptop"), build_sample("gpu-server")
_SNAPSHOT = unpack(FIXTURES / "snapshot-format-1.tar.xz")
_MACHINE = discover_machine(Root("it", tree=_SNAPSHOT))
_AMOUNTS = {"cpu": 2000, "memory": 1 << 30, "gpu.intel.com/i915": 1}
_POD = Pod(name="a", containers=(ContainerSpec(name="c", requests=_AMOUNTS, limits=_AMOUNTS),))
_BLOCK, _CHECKSUM = 512, slice(148, 156)


@contextmanager
def _with_file(tree, data):
    """Yield a copy with the file that the first line names. An InputError is a fair answer."""
    name, _, content = data.partition(b"\n")
    path = "/" + "/".join(filter(None, as_text(name[:200]).split("/")))
    if path in tree.directories or path in tree.links or path == "/":
        path = "/unread"
    copy = Tree()
    copy.directories = {one: set(names) for one, names in tree.directories.items()}
    copy.contents, copy.links = dict(tree.contents), tree.links.copy()
    copy.add_file(path, content)
    with suppress(InputError):
        yield copy


def _kubelets_files():
    tree = Tree()
    for path, content in _SNAPSHOT.contents.items():
        if path.startswith("/var/lib/kubelet"):
            tree.add_file(path, content)
    return tree


_KUBELET = _kubelets_files()


def _seeds(tree, *tops):
    """Return one file of each name."""
    paths = {basename(path): path for path in sorted(tree.contents) if path.startswith(tops)}
    return [path.encode() + b"\n" + tree.contents[path][:4000] for path in paths.values()]


def check_sysfs(data):
    """Whatever an attribute holds, the machine can be shown and labelled."""
    with _with_file(_LAPTOP, data) as tree:
        machine = discover_machine(Root("it", tree=tree))
        assert all(core.cpus <= machine.cpus for core in machine.cores)
        assert to_json(machine_document(machine)).isascii()
        build_labels(machine.gpus, LabelSettings())


def check_devices(data):
    with _with_file(_GPU_SERVER, data) as tree:
        devices = read_devices(tree)
        assert len({one.address for one in devices}) == len(devices)


def check_kubelet_files(data):
    """The kubelet's files are refused with an InputError, or a pod gets a verdict."""
    with _with_file(_KUBELET, data) as tree:
        facts, _ = read_kubelet(Root("it", tree=tree), KubeletPaths(), _MACHINE)
        assert len(explain_pods(node_of(facts, _MACHINE), [_POD]).pods) == 1


def check_checkpoints(data):
    """The two readers of the device checkpoint agree on the IDs that containers hold."""
    with suppress(InputError):
        decode_claims(data, "it")
    ids, responses = granted_ids(data), grants(data)
    assert all(set(one.ids) <= ids for one in responses.values())
    with suppress(InputError):
        decode_devices(data, "it")
        held = decode_assignments(data, "it").devices.values()
        assert ids is None or all(one <= ids for own in held for one in own.values())


def check_doctor(data):
    """The runtime's files and the processes, and the bytes as a log, mounts and a CDI spec."""
    assert all(one.permissions.isprintable() for one in decode_denials(data, 0, 1))
    MountTable(data).holding("/var/lib/kubelet")
    cdi.decode_specs(data.decode(errors="replace"))
    with _with_file(Tree(), data) as tree:
        read_environment(Root("it", tree=tree), KubeletPaths())


def check_archive(data):
    """It is refused with an InputError, or gives a tree that can be packed and read again."""
    with suppress(InputError):
        unpack_bytes(data, "it")
    data = _with_checksums(data)
    try:
        tree = unpack_bytes(data, "it")
    except InputError:
        return
    assert unpack_bytes(packer_for(".tar")(tree), "it").links == tree.links


def _with_checksums(data):
    """No fuzzer would guess them."""
    mended = bytearray(data)
    for at in range(0, len(data) - _BLOCK + 1, _BLOCK):
        if (header := mended[at : at + _BLOCK])[257:262] == b"ustar":
            header[_CHECKSUM] = b" " * 8
            header[_CHECKSUM] = b"%06o\0 " % sum(header)
            mended[at : at + _BLOCK] = header
    return bytes(mended)


def _archive(form):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", format=form) as archive:
        for name, kind in (("sys/" + "a/" * 50 + "b", b"0"), ("sys/l", b"2"), ("sys/h", b"1")):
            member = tarfile.TarInfo(name)
            member.type, member.size = kind, 3 * (kind == b"0")
            member.linkname = {b"2": "a", b"1": "sys/l"}.get(kind, "")
            archive.addfile(member, io.BytesIO(b"0-3"))
    return buffer.getvalue().rstrip(b"\0").ljust(7 * _BLOCK, b"\0")


_NUMBERS = b"\n -1 0x 0 65535 99999999999999999999 0-65535 , : = \xff".split(b" ")
_CONFIG = b"""/var/lib/kubelet/config.yaml
kind: KubeletConfiguration
apiVersion: kubelet.config.k8s.io/v1beta1
topologyManagerPolicy: restricted
topologyManagerPolicyOptions: {max-allowable-numa-nodes: "9"}
cpuManagerPolicy: static
cpuManagerPolicyOptions: {full-pcpus-only: "true"}
kubeReserved: {cpu: "1", memory: 1Gi}
evictionHard: {memory.available: 5%}
memoryManagerPolicy: Static
reservedMemory: [{numaNode: 0, limits: {memory: 1124Mi}}]
"""

SYSFS = Target(check_sysfs, _seeds(_LAPTOP, "/sys", "/proc"), _NUMBERS)
DEVICES = Target(check_devices, _seeds(_GPU_SERVER, "/sys/devices/pci", "/proc/driver"), _NUMBERS)
KUBELET_FILES = Target(
    check_kubelet_files,
    [
        *_seeds(_KUBELET, "/var/lib/kubelet"),
        _CONFIG,
        b'/devices.json\n{"gpu.intel.com/i915": [{"id": "a", "numa": [0], "healthy": true}]}',
        b"/etc/kubernetes/kubelet.conf.d/a.conf\nreservedSystemCPUs: '0'\nkubeReserved: null\n",
        b"/etc/rancher/k3s/config.yaml\nkubelet-arg+: [reserved-memory=0:memory=1Gi, config=/a]",
        b"/proc/9/cmdline\nkubelet\0--eviction-hard=memory.available<1%\0--reserved-cpus\0000",
        b"/var/lib/kubelet/config.yaml\nmachine: {kubelet: {extraArgs: {kube-reserved: cpu=1}}}",
    ],
    [*YAML_WORDS, *JSON_WORDS],
)
CHECKPOINTS = Target(
    check_checkpoints,
    [
        b'{"Data": {"PodDeviceEntries": [{"PodUID": "u", "ContainerName": "c", "ResourceName": '
        b'"a/b", "DeviceIDs": {"0": ["x"]}, "AllocResp": "CgYKAWESAWI="}], '
        b'"RegisteredDevices": {"a/b": ["x"]}}, "Checksum": 1}',
        b'{"version": "v1", "entries": [{"ClaimUID": "u", "ClaimName": "c", "Namespace": "n", '
        b'"DriverState": {"d": {"Devices": [{"PoolName": "p", "DeviceName": "x"}]}}}]}',
        b'{"Checksum": ' + b"[" * 2000,
        b'{"Data": "{\\"ClaimInfoStateList\\": null}"}',
    ],
    JSON_WORDS,
)
DOCTOR = Target(
    check_doctor,
    [
        b'/etc/containerd/config.toml\nversion = 3\nimports = ["conf.d/*.toml"]\n'
        b'[plugins."io.containerd.nri.v1.nri"]\ndisable = false\nsocket_path = "/a"\n',
        b"/etc/crio/crio.conf\n[crio.nri]\nenable_nri = true\n"
        b'[crio.runtime]\ncdi_spec_dirs = ["/a"]',
        b"/proc/9/cmdline\ncontainerd\0--config\0/etc/a.toml",
        b'type=AVC msg=audit(1.0:2): avc:  denied  { write } for comm="closeknit" name="nri.sock" '
        b"scontext=a:b:container_t:s0 tcontext=a:b:var_run_t:s0 permissive=0",
        b"36 35 98:0 /a\\040b /var/lib rw shared:1 - ext4 /dev/sda rw\n",
        b"kind: a.b/c\ndevices: [{name: 0, containerEdits: {deviceNodes: [{path: /dev/a}]}}]",
    ],
    [b"\0", b"\\777", b" - ", *YAML_WORDS],
)
ARCHIVE = Target(
    check_archive,
    [
        _archive(tarfile.PAX_FORMAT),
        _archive(tarfile.GNU_FORMAT),
        gzip.compress(bytes(1024), mtime=0),
    ],
    b"../ / . path= linkpath= size= 77777777777 \xff L K x g S 1 2 5".split(),
)
