"""The agent's configuration, from its text to the pools, classes and GPUs that it gives."""

from contextlib import suppress

from closeknit.agent.config import decode_agent_file, decode_good_sections
from closeknit.api.gpu_use import inventory_of
from closeknit.cpuclass.discovery import read_power
from closeknit.cpupolicy.kinds import layout_for, new_policy
from closeknit.gpu.settings import LabelSettings
from closeknit.model.errors import InputError
from closeknit.samples.roots import open_root
from fuzz.pods import LAYOUT
from fuzz.target import EXAMPLES, YAML_WORDS, Target

_POWER = read_power(open_root("sample:server"), LAYOUT.machine)


def check_agent_config(data):
    """A bad file still has its good sections read, and a good one is applied or refused."""
    decode_good_sections(data, "it", None)
    with suppress(InputError):
        config, _ = decode_agent_file(data, "it")
        inventory_of(LAYOUT.machine, config.gpu, LabelSettings())
        if config.cpu_policy:
            new_policy(layout_for(LAYOUT.machine, config.cpu_policy, "it", _POWER))


def _without_comments(name):
    lines = (EXAMPLES / f"{name}.yaml").read_bytes().splitlines()
    return b"\n".join(filter(None, (line.partition(b"#")[0].rstrip() for line in lines)))


AGENT_CONFIG = Target(
    check_agent_config,
    [
        *map(_without_comments, ("agent", "cpu-classes", "gpu-pools", "policy", "tenants")),
        b"kind: GpuDevicePlugin\nspec: {sharedDevNum: 2, allowIDs: '0x56a0', logLevel: 2}\n",
        b"dra: {gpu: true, devicePlugin: false}\ncpuPolicy: {reservedResources: {cpu: 'cpuset:0'}}",
    ],
    [*YAML_WORDS, *b"-1 0 1e99 99999999999999999999 0-65535 cpuset: GHz turbo %".split()],
)
