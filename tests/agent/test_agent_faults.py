"""The agent when pods are awkward, its configuration changes, or one of its parts fails."""

import asyncio
import itertools
import json
import shutil
from contextlib import suppress
from pathlib import Path

import pytest

from closeknit import plan
from closeknit.agent.monitoring.status_socket import ask_status, serve_status
from closeknit.demo.demo import manifest
from closeknit.demo.node import Node
from closeknit.demo.runtime import RefusedError
from closeknit.model.errors import InputError
from closeknit.parse.fields import Field
from closeknit.parse.manifests import read_pod
from tests.agent.test_agent import I915, POLICY, configure, run, said, seen
from tests.support.cli import closeknit
from tests.support.waiting import eventually

UNSUITED = {"reservedResources": {"cpu": "cpuset:900"}}


@pytest.fixture
def node(tmp_path):
    node = Node(tmp_path, "server")
    configure(node)
    yield node
    assert "Traceback" not in node.log.read_text()


def pod(name, init=None, **containers):
    def listed(asks):
        return [manifest(name, a)["spec"]["containers"][0] | {"name": n} for n, a in asks.items()]

    spec = {"initContainers": listed(init or {}), "containers": listed(containers)}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}


async def create(node, pod_name, name, cards=()):
    """For a pod that was run without `create`."""
    admitted = node._active[pod_name]
    (container,) = (one for one in admitted.containers if one.name == name)
    await node._create(admitted, container, [f"/dev/dri/{card}" for card in cards], {})
    return node.runtime.containers[f"{pod_name}.{name}"]


async def reservations(node):
    return {
        one.name.removeprefix("default/"): container
        for one in (await node.status()).pods
        for container in one.containers
        if "reserved until" in container.why[0]
    }


async def test_an_init_container_borrows_its_pods_reservation_and_gives_it_back(node):
    big = {"cpu": 24, "i915": 1}
    async with node, node.agent():
        await node.until_served()
        both = read_pod(Field(node.api.put(pod("a", {"init": big}, main=big), "Pending"), "a"))
        node._active["a"] = both
        for _ in both.containers:  # the kubelet hands the init container's GPU on
            await node.kubelet.plugins[I915].allocate(["card0-0"])
        held = (await reservations(node))["a"]
        init = await create(node, "a", "init", held.gpus)
        assert init.mems == held.mems
        await node.runtime.stop(init.id)
        assert (await reservations(node))["a"].mems == held.mems


async def test_a_small_init_container_leaves_the_reservation_alone(node):
    async with node, node.agent():
        await node.until_served()
        await node.run(pod("a", {"init": {"cpu": 1}}, main={"cpu": 24, "i915": 1}), create=False)
        before = await reservations(node)
        await create(node, "a", "init")
        assert await reservations(node) == before


async def test_no_more_reservations_give_way_than_must_and_they_come_back(node):
    async with node, node.agent():
        await node.until_served()
        for name in "ab":
            await run(node, name, create=False, cpu=24, i915=1)
        await run(node, "here", cpu=24)
        assert set(await reservations(node)) == {"a"}
        await node.delete("here")
        assert set(await reservations(node)) == {"a", "b"}


async def test_a_reservation_outlasts_the_runtime_but_not_its_container(node):
    async with node, node.agent():
        await node.until_served()
        await run(node, "a", create=False, cpu=24, i915=1)
        await node.runtime.restart()
        await node.runtime.until_synchronized()
        main = await create(node, "a", "main", (await reservations(node))["a"].gpus)
        await node.runtime.stop(main.id)
        assert not await reservations(node)


async def test_a_reservation_ends_with_its_pod_though_pinning_was_switched_off(node):
    async with node, node.agent():
        await node.until_served()
        await run(node, "a", create=False, cpu=2, i915=1)
        configure(node, policy={"reservedResources": {"cpu": "cpuset:0,32"}, "pinCPU": False})
        await said(node, "Applied")
        await node.delete("a")
        async with asyncio.timeout(5):
            while await reservations(node):
                pass


async def test_plan_agrees_with_the_agent(node):
    pods = [
        pod("a", side={"cpu": 20}, main={"cpu": 20, "i915": 1}),
        pod("b", one={"cpu": 2}, two={"cpu": 4, "i915": 2}, three={"cpu": 4}),
        pod("c", main={"cpu": 2, "i915": 1}),
    ]
    planned = plan("\n---\n".join(map(json.dumps, pods)), node.config.read_text(), node.root)
    async with node, node.agent():
        await node.until_served()
        for one in pods:
            await node.run(one)
        found = (await node.status()).pods

    def places(pods):
        return [{c.name: (c.gpus, str(c.cpus), c.why) for c in one.containers} for one in pods]

    assert places(planned) == places(found)


async def test_a_fault_in_the_status_fails_only_that_question(tmp_path):
    path, numbers = tmp_path / "socket", iter([0, 1])

    async def content():
        return b"x" * (1 // next(numbers))

    server = asyncio.create_task(serve_status(path, content))
    await eventually(path.exists)
    with pytest.raises(InputError, match="agent's log"):
        await asyncio.to_thread(ask_status, path)
    assert await asyncio.to_thread(ask_status, path) == b"x"
    server.cancel()
    with suppress(asyncio.CancelledError):
        await server


async def test_a_status_is_freed_once_it_is_sent(tmp_path):
    path, freed = tmp_path / "socket", []

    class Answer(bytes):
        def __del__(self):
            freed.append(True)

    async def content():
        return Answer(b"x")

    server = asyncio.create_task(serve_status(path, content))
    await eventually(path.exists)
    assert await asyncio.to_thread(ask_status, path) == b"x"
    await eventually(lambda: freed)
    server.cancel()


async def test_a_file_in_the_status_sockets_place_is_spared(node):
    async with node, node.agent(f"--status-socket={node.config}"):
        await node.until_served()
        assert node.config.is_file()
        await said(node, "Cannot serve")


async def test_status_shows_who_has_a_gpu_without_the_runtime_and_a_missing_kubelet(node):
    async with node:
        await node.runtime.__aexit__()
        async with node.agent():
            await node.kubelet.until(node.kubelet.capacity)
            await run(node, "a", create=False, cpu=2, i915=1)
            assert (await node.status()).gpus[0].users == ("default/a/main",)
            await node.kubelet.__aexit__()
            node.kubelet.plugins.clear()
            async with asyncio.timeout(5):
                while (part := (await node.status()).parts[0]).fine:
                    pass
    assert "waits for the kubelet" in part.state


async def test_a_pods_text_reaches_the_terminal_escaped(node):
    nasty = "\x1b]0;x\x07\x9b\u202e"
    async with node, node.agent():
        await node.until_served()
        await run(node, "a", {"closeknit/gpus": nasty, "gas-container-cards": nasty}, cpu=2, i915=1)
        for output in ("text", "json", "svg"):
            text = closeknit("status", "--root", node.root, "-o", output).stdout
            assert text.replace("\n", " ").isprintable(), output


async def test_the_gpu_section_is_reloaded_where_the_policy_does_not_suit(node):
    configure(node, policy=UNSUITED)
    async with node, node.agent():
        await node.kubelet.until(node.kubelet.capacity)
        configure(node, {"sharedDevNum": 2}, UNSUITED)
        await node.kubelet.until(lambda: node.kubelet.capacity() == {I915: 8}, 5)


async def test_a_refused_change_shows_in_the_status_and_is_applied_when_it_fits(node):
    async def problems():
        return [part.state for part in (await node.status()).parts if not part.fine]

    async with node, node.agent():
        await node.until_served()
        await run(node, "a", cpu=30)
        node.config.write_text("")
        await said(node, "has become empty")
        assert (await seen(node))["a"].exclusive_cpus
        configure(node, policy=POLICY | {"availableResources": {"cpu": "cpuset:0-9,32"}})
        await said(node, "no room")
        assert ["no room" in state for state in await problems()] == [True]
        await node.delete("a")
        await said(node, "Applied the new")
        assert await problems() == []


def published(node):
    return node.api._node.get("status", {}).get("capacity", ())


async def test_resources_leave_a_node_that_starts_without_its_gpus(node):
    configure(node, {"sharedDevNum": 2, "resourceManager": True, "labels": "node"})
    async with node:
        async with node.agent():
            await eventually(lambda: published(node))
        for directory in ("sys/class/drm", "dev/dri", "sys/bus/pci/devices"):
            shutil.rmtree(node.root / directory)
        async with node.agent():
            await eventually(lambda: not published(node), 5)


async def test_resources_leave_the_node_when_nfd_takes_over(node):
    gpu = {"sharedDevNum": 2, "resourceManager": True}
    configure(node, gpu | {"labels": "node"})
    async with node, node.agent():
        await eventually(lambda: published(node))
        configure(node, gpu | {"labels": "nfd"})
        await eventually(lambda: not published(node), 5)


async def test_a_gpu_vanishes_under_a_reservation(node):
    configure(node, {"sharedDevNum": 2, "resourceManager": True})
    async with node, node.agent():
        await node.until_served()
        await run(node, "a", create=False, cpu=2, i915=1, tiles=1)
        (node.root / "sys/class/drm/card0").unlink()
        for name in ("card0", "renderD128"):
            (node.root / "dev/dri" / name).unlink()
        await node.kubelet.until(lambda: node.kubelet.capacity() == {I915: 6})
        await run(node, "b", cpu=2, i915=1, tiles=1)
        assert (await seen(node))["b"].gpus != ("card0",)


async def test_a_privileged_container_stays_beside_the_gpu_that_it_was_given(node):
    async with node, node.agent():
        await node.until_served()
        await run(node, "others", cpu=1, i915=2)
        await run(node, "a", create=False, cpu=4, i915=1)
        held = (await reservations(node))["a"]
        got = await create(node, "a", "main")  # it may use all devices, so none is reported
        assert (got.cpus, (await seen(node))["a"].gpus) == (held.cpus, held.gpus)
    async with node, node.agent():
        await node.until_served()
        assert (await seen(node))["a"].gpus == held.gpus


async def test_plan_knows_the_gpus_in_use_on_a_node_without_a_cluster(node):
    async with node, node.agent("--node-name="):
        await node.until_served()
        await run(node, "a", cpu=2, i915=3)
        pods = "\n---\n".join(json.dumps(pod(name, main={"cpu": 1, "i915": 1})) for name in "bc")
        first, second = plan(pods, node.config.read_text(), node.root)
        assert first.containers[0].gpus[0] not in (await seen(node))["a"].gpus
    assert not second.placed


async def test_a_policy_that_is_switched_off_lets_go_of_its_journal(node):
    def journals():
        return [fd for fd in files.iterdir() if "journal" in str(fd.resolve())]

    async with node, node.agent() as process:
        files = Path(f"/proc/{process.pid}/fd")
        await node.until_served()
        await eventually(journals)
        configure(node, policy={})
        await eventually(lambda: not journals(), 5)


async def test_plan_remembers_strict_hints_and_refuses_where_the_agent_does(node):
    def planned(cpu):
        text = json.dumps(pod("new", main={"cpu": cpu}))
        return plan(text, node.config.read_text(), node.root)[0]

    strict = {"strict.topologyhints.resource-policy.nri.io": "true"}
    async with node, node.agent():
        await node.until_served()
        await run(node, "a", strict, cpu="10500m", i915=1)
        await run(node, "b", strict, cpu="10500m", i915=2)
        # They share one CPU fewer if they may leave their sockets, and then 41 CPUs are free.
        assert (planned(40).placed, (refused := planned(41)).placed) == (True, False)
        with pytest.raises(RefusedError) as refusal:
            await run(node, "new", cpu=41)
    assert refused.error in str(refusal.value)


async def test_the_cpu_policy_is_switched_off_and_on_while_containers_come_and_go(node):
    async def churn():
        for number in itertools.count():
            await run(node, f"p{number}", cpu=(2, "500m", 3)[number % 3])
            if number >= 6:
                await node.delete(f"p{number - 6}")
            await asyncio.sleep(0.01)
            if done.is_set():
                return

    def is_settled(found):
        return all(one.cpus == containers[f"{name}.main"].cpus for name, one in found.items())

    done, containers = asyncio.Event(), node.runtime.containers
    async with node, node.agent():
        await node.until_served()
        kept = (await run(node, "gpu", cpu=4, i915=1)).cpus
        churning = asyncio.create_task(churn())
        for _ in range(3):
            configure(node, policy={})
            await node.runtime.until(lambda: not node.runtime.synchronized)
            configure(node)
            await node.runtime.until_synchronized()
        done.set()
        await churning
        async with asyncio.timeout(10):
            while not is_settled(found := await seen(node)):
                pass
    assert {f"{name}.main" for name in found} == containers.keys()
    assert (found["gpu"].cpus, found["gpu"].gpus) == (kept, ("card0",))
    for name, one in found.items():
        assert not any(one.exclusive_cpus & found[other].cpus for other in found.keys() - {name})
