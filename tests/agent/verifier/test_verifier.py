"""The CPU part in this process, against a fake runtime and its cgroups, with short waits."""

import asyncio
import shutil
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from msgspec.structs import replace

from closeknit.agent.cpu import update_transport
from closeknit.agent.cpu.cpu_part import CpuPart, PolicyOptions
from closeknit.agent.monitoring import status
from closeknit.agent.parts import Parts
from closeknit.agent.store import Store
from closeknit.agent.verifier import comparison, containers, settings
from closeknit.cli.render.status import status_document, status_lines
from closeknit.cpupolicy.config import decode_policy
from closeknit.cpupolicy.discovery import read_layout
from closeknit.host.discovery.machine import discover_machine
from closeknit.host.root import Root
from closeknit.model.idset import CpuSet
from closeknit.model.pod import Pod
from tests.support.cgroups import CgroupRuntime
from tests.support.cri import FakeCri
from tests.support.policy_node import PolicyNode
from tests.support.waiting import eventually


class Node(PolicyNode):
    def __init__(self, root):
        super().__init__(root)
        self.runtime = CgroupRuntime(root / "nri.sock", root)
        self.cri = FakeCri(self.runtime)

    def pods(self):
        return None

    @asynccontextmanager
    async def running(self, cri=True):
        root, self.store, socket = Root(str(self.root)), Store(), self.root / "cri.sock"
        options = PolicyOptions(
            nri_socket=self.root / "nri.sock",
            plugin_name="closeknit",
            plugin_index="90",
            state_dir=self.state,
            pod_resources_socket=self.root / "none",
            cri_sockets=(socket,),
        )
        self.machine, policy = discover_machine(root), self.config.read_bytes()
        layout = read_layout(root, self.machine, decode_policy(policy, "")[0], "")
        self.part = CpuPart(self.store, root, layout, options, lambda: self.pods())
        async with AsyncExitStack() as stack:
            if cri:
                await stack.enter_async_context(self.cri.serving(socket))
            await stack.enter_async_context(self.runtime)
            tasks = [asyncio.create_task(run()) for run in self.part.services().values()]
            try:
                await self.runtime.until_synchronized()
                yield
            finally:
                crashes = [task.exception() for task in tasks if task.done()]
                for task in tasks:
                    task.cancel()
                await asyncio.wait(tasks)
                assert not any(crashes)

    def problems(self):
        return {one.kind: one for one in self.part.problems() if one.part == "Verifier"}

    async def until_problem(self, kind):
        return await eventually(lambda: self.problems().get(kind))

    async def until_verified(self, name, against="kernel"):
        before = self.part.verifier.history_of(name).verified_at
        await eventually(lambda: self.part.verifier.history_of(name).verified_at != before)
        assert self.part.verifier.history_of(name).verdict == against

    async def shown(self):
        parts = Parts(node=self.store.node, cpu=self.part)
        found = status.gather("1", parts, (), await self.part.verifier.local_memory())
        return " ".join(" ".join(status_lines(found, self.machine)).split()), status_document(found)

    def rewrite(self, name, cpus):
        for file in ("cpuset.cpus", "cpuset.cpus.effective"):
            (self.runtime.cgroup(name) / file).write_text(cpus)


@pytest.fixture
def node(tmp_path, monkeypatch):
    for module in (comparison, containers, settings, update_transport):
        for name, value in vars(module).copy().items():
            if name.endswith("_SECONDS"):
                monkeypatch.setattr(module, name, value / 50)
    monkeypatch.setattr(comparison, "_FIRST_PAUSE_SECONDS", 60)
    return Node(tmp_path)


@pytest.mark.parametrize(
    ("file", "wrong"),
    [("cpuset.cpus.effective", "0-63"), ("cpuset.mems.effective", "0-1"), ("cpu.weight", "7")],
)
async def test_a_rewritten_setting_is_repaired(node, file, wrong, caplog):
    async with node.running():
        await node.run("a", "G", 2)
        await node.until_verified("a")
        path = node.runtime.cgroup("a") / file
        right = path.read_text()
        path.write_text(wrong)
        await eventually(lambda: path.read_text() == right)
        await node.until_verified("a")
        assert (node.problems(), node.part.verifier.repairs) == ({}, 1)
    assert "default/a/a was changed by another program" in caplog.text


async def test_status_tells_of_the_last_check_and_of_local_memory(node):
    async with node.running():
        await node.run("waiting", start=False)
        await node.run("a", "G", 2)
        (near,) = node.runtime.containers["a"].mems
        (node.runtime.cgroup("a") / "memory.numa_stat").write_text(f"anon N{near}=3 N{1 - near}=1")
        await node.until_verified("a")
        text, document = await node.shown()
    assert "against the kernel. 75% of its memory is local." in text
    assert "Verified: never." in text
    running, waiting = (pod["containers"][0] for pod in document["pods"])
    assert (running["verified_against"], running["local_memory_ratio"]) == ("kernel", 0.75)
    assert (waiting["verified_at"], document["problems"]) == (None, [])


async def test_what_cannot_be_repaired_is_a_problem_until_it_ends(node):
    async with node.running():
        own = await node.run("a", "G", 2)
        node.runtime.stuck.add("a")
        node.rewrite("a", "0-63")
        problem = await node.until_problem("settings_not_applied")
        assert f"default/a/a: It has the CPUs 0-63 instead of {own}" in str(problem)
        assert not all(part["fine"] for part in (await node.shown())[1]["parts"])
        (node.runtime.cgroup("a") / "cpuset.cpus").write_text(str(own))
        await node.until_problem("cpuset_narrowed")
        node.rewrite("a", str(own))
        await eventually(lambda: not node.problems())


async def test_a_rival_is_named_and_left_alone(node):
    (node.root / "proc/77").mkdir(parents=True)
    (node.root / "proc/77/comm").write_text("koordlet\n")
    async with node.running():
        await node.run("a", "G", 2)
        for _ in range(4):
            await node.until_verified("a")
            node.rewrite("a", "0-63")
        await eventually(lambda: "Koordinator" in str(node.problems().get("settings_overwritten")))
        assert node.part.verifier.repairs == 3


async def test_without_cgroups_the_runtimes_record_is_checked_and_status_says_so(node):
    (node.runtime.top / "cgroup.controllers").unlink()
    async with node.running():
        own = await node.run("a", "G", 2)
        await node.until_verified("a", against="runtime")
        node.runtime.containers["a"] = replace(node.runtime.containers["a"], cpus=CpuSet(1))
        await eventually(lambda: node.cpus("a") == own)
        text, document = await node.shown()
    assert "The kernel was not checked for any container" in text
    assert "Verified: not against the kernel." in text
    assert all(part["fine"] for part in document["parts"])


async def test_a_container_in_a_virtual_machine_is_only_a_notice(node):
    async with node.running():
        await node.run("kata", "G", 2)
        shutil.rmtree(node.runtime.cgroup("kata"))
        assert "default/kata/kata" in str(await node.until_problem("kernel_not_checked"))
        await node.until_verified("kata", against="runtime")
        assert node.problems().keys() == {"kernel_not_checked"}


async def test_a_container_that_ran_unannounced_is_placed_and_verified(node):
    async with node.running():
        node.runtime.drop_plugin()
        assert not await node.run("a", "G", 2)
        await eventually(lambda: len(node.cpus("a")) == 2)
        await node.until_verified("a")


async def test_a_pod_that_went_unannounced_is_released(node):
    async with node.running():
        await node.run("a", "G", 2)
        del node.runtime.containers["a"], node.runtime.pods["a"]
        await eventually(lambda: not node.store.node.cpus.placed)


async def test_a_container_that_exited_unannounced_waits_for_its_restart(node):
    async with node.running():
        await node.run("a", "G", 2)
        node.cri.exited.add("a")
        await eventually(lambda: "a" not in node.store.node.cpus.placed)
        assert node.store.node.cpus.find("a", "a").container.has_exited
        assert (node.part.plugin.connections, node.problems()) == (1, {})


@pytest.mark.parametrize("started", [False, True])
async def test_a_container_whose_sandbox_stopped_unannounced_is_released(node, started):
    async with node.running():
        for name in ("a", "starting"):
            await node.run(name, "G", 2)
        containers = node.runtime.containers
        containers["starting"] = replace(containers["starting"], started=False)
        containers["a"] = replace(containers["a"], started=started)
        node.cri.exited |= {"a"} if started else set()
        node.cri.stopped_sandboxes.add(containers["a"].pod.id)
        await eventually(lambda: node.store.node.cpus.placed.keys() == {"starting"})
        assert (node.part.plugin.connections, node.problems()) == (1, {})


async def test_without_cri_a_pod_that_has_left_the_list_shows_a_lost_event(node):
    pods = {"a": Pod(name="a", uid="a", containers=())}
    async with node.running(cri=False):
        node.part.container_verifier.pods = lambda: pods
        await node.run("a", "G", 2)
        await node.run("static", "G", 2)
        await node.part.container_verifier.check()
        assert "runtime_not_checked" in node.problems()
        del node.runtime.containers["a"], node.runtime.pods["a"], pods["a"]
        await eventually(lambda: node.store.node.cpus.placed.keys() == {"static"})


async def test_a_second_running_instance_that_cannot_be_placed_is_a_problem(node):
    async with node.running():
        await node.run("a", "G", 2)
        node.runtime.containers["twin"] = replace(node.runtime.containers["a"], id="twin")
        assert (await node.until_problem("container_unknown")).subject.pod == "default/a"


async def test_an_instance_that_the_runtime_has_lost_track_of_is_a_problem_while_it_lasts(node):
    async with node.running():
        await node.run("a", "G", 2)
        node.cri.lost.add("first")
        node.runtime.containers["first"] = replace(node.runtime.containers["a"], id="first")
        assert (await node.until_problem("container_lost")).subject.pod == "default/a"
        assert (node.store.node.cpus.placed.keys(), node.part.plugin.connections) == ({"a"}, 1)
        del node.runtime.containers["first"]
        await eventually(lambda: not node.problems())


async def test_a_stopped_container_that_the_runtime_still_lists_is_not_unknown(node):
    async with node.running():
        await node.run("a", "G", 2)
        node.part.handler.stopped("a")
        for _ in range(5):
            await node.part.container_verifier.check()
        assert (node.part.plugin.connections, node.problems()) == (1, {})
