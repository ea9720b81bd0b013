"""The policy as a process, against the fake runtime."""

import json

import pytest
from msgspec.structs import replace

from closeknit.cpupolicy import journal_format
from closeknit.demo.runtime import RefusedError
from closeknit.model.idset import CpuSet
from tests.support.cli import closeknit, closeknit_json
from tests.support.placement import annotations
from tests.support.policy_node import PolicyNode
from tests.support.waiting import eventually


@pytest.fixture
def node(tmp_path):
    node = PolicyNode(tmp_path)
    yield node
    assert "Traceback" not in node.log


async def test_only_containers_that_change_are_updated(node):
    async with node.runtime, node.plugin():
        await node.run("x"), await node.run("y")
        own = await node.run("a", "G", 2)
        (neighbour,) = node.runtime.updated
        assert not own & node.cpus(neighbour)
        await node.run("z", "G", 0.5)
        assert node.runtime.updated == [neighbour]
        with pytest.raises(RefusedError, match="cannot place default/big/big: it needs 70 excl"):
            await node.run("big", "G", 70)


@pytest.mark.parametrize("state", ["kept", "lost", "corrupt", "newer"])
async def test_a_kill_moves_nothing_and_what_happened_meanwhile_is_put_right(node, state):
    async with node.runtime:
        async with node.plugin():
            await node.run("x"), await node.run("gone", "G", 20), await node.run("mixed", "G", 1.5)
            before = await node.run("a", "G", 3)
        journal = node.state / "placements.journal"
        if state == "lost":
            journal.unlink()
        elif state != "kept":
            journal.write_bytes(b"\0\xff junk" if state == "corrupt" else b'{"format": 99}\n')
        await node.runtime.stop("gone")
        await node.run("late", "G", 4)
        async with node.plugin():
            assert (node.cpus("a"), len(node.cpus("late"))) == (before, 4)
            assert not (node.cpus("a") | node.cpus("late")) & (node.cpus("x") | node.cpus("mixed"))
            assert node.runtime.containers["mixed"].cgroup.shares == 512
            assert len(await node.run("rest", "G", 53)) == 53  # of 62, with one left to share
    assert (journal.read_bytes() == b'{"format": 99}\n') == (state == "newer")


async def test_a_resize_while_it_was_away_is_noticed(node):
    async with node.runtime:
        async with node.plugin():
            before = await node.run("a", "G", 2)
        await node.runtime.resize("a", node.cgroup("G", 4))
        async with node.plugin():
            assert len(node.cpus("a")) == 4
            assert before <= node.cpus("a")


@pytest.mark.parametrize(("runtime", "count"), [("cri-o", 4), ("containerd", 2)])
async def test_only_cri_o_is_not_believed_when_it_shows_a_container_as_created(
    node, runtime, count
):
    node.runtime.name = runtime
    async with node.runtime:
        async with node.plugin():
            await node.run("a", "G", 2)
            created = node.runtime.containers["a"]
            await node.runtime.resize("a", node.cgroup("G", 4))
            node.runtime.containers["a"] = created
            await node.runtime.restart()
            await node.runtime.until_synchronized()
            assert len(node.cpus("a")) == count
        node.runtime.containers["a"] = created
        async with node.plugin():
            assert len(node.cpus("a")) == count


async def test_cpus_that_come_back_without_a_reply_are_sent_unasked(node):
    async with node.runtime, node.plugin():
        everything = await node.run("x", "B", 40)
        await node.run("a", "G", 2)
        await node.runtime.vanish("a")
        await eventually(lambda: node.cpus("x") == everything)


async def test_an_update_that_the_runtime_dropped_is_repeated_at_the_start(node):
    async with node.runtime, node.plugin():
        await node.run("x", "B", 40)
        stale = replace(node.runtime.containers["x"], started=False)
        own = await node.run("a", "G", 2)
        node.runtime.containers["x"] = stale
        await node.runtime.start("x")
        await eventually(lambda: not node.cpus("x") & own)


@pytest.mark.parametrize("then", ["start", "reconnect", "start and reconnect", "kill"])
async def test_an_update_that_only_reached_the_spec_is_sent_again(node, then):
    async with node.runtime:
        async with node.plugin():
            await node.run("x", "B", 40, start=False)
            await node.run("a", "G", 2)
            assert node.runtime.updated == ["x"]
            if "start" in then:
                await node.runtime.start("x")
            if "reconnect" in then:
                await node.runtime.restart()
                await node.runtime.until_synchronized()
            if then != "kill":
                await node.runtime.resize("a", node.cgroup("G", 2))  # for a reply to travel in
                assert node.runtime.updated.count("x") == 2
                return
        async with node.plugin():
            assert node.runtime.updated == ["x", "x"]


@pytest.mark.parametrize("cpus", [2, 70])
async def test_a_container_that_was_created_unseen_is_placed_when_it_starts(node, cpus):
    async with node.runtime, node.plugin():
        own = await node.run("a", "G", 2)
        first = node.runtime.containers["a"]
        unseen = {"id": "b", "name": "b", "cpus": CpuSet(), "cgroup": node.cgroup("G", cpus)}
        node.runtime.containers["b"] = replace(first, **unseen)
        await node.runtime.start("b")
        await eventually(lambda: node.cpus("b"))
        assert (node.cpus("a"), own & node.cpus("b")) == (own, CpuSet())
        assert len(node.cpus("b")) == min(cpus, 60)


async def test_a_second_synchronize_does_not_read_the_pods_again(node):
    async with node.runtime, node.plugin():
        own = await node.run("a", "G", 2)
        before = node.runtime.containers["a"]
        changed = replace(before.pod, annotations=annotations({"hide-hyperthreads": "true"}))
        node.runtime.pods["a"], node.runtime.containers["a"] = changed, replace(before, pod=changed)
        await node.runtime.restart()
        await node.runtime.until_synchronized()
        assert node.cpus("a") == own  # no real runtime changes them, so this shows what was read


@pytest.mark.parametrize("created_at", [0, 5])
async def test_an_instance_that_runs_outranks_one_that_never_started(node, created_at):
    async with node.runtime:
        await node.run("x", "B", 40)
        running = node.runtime.containers["x"]
        stale = replace(running, id="stale", started=False, created_at=created_at)
        node.runtime.containers["stale"] = stale
        async with node.plugin():
            own = await node.run("a", "G", 2)
            assert node.cpus("x")
            assert not node.cpus("x") & own


@pytest.mark.parametrize("restart", ["runtime", "plugin", "plugin without state"])
@pytest.mark.parametrize(("old", "new"), [(1, 1.5), (40, 40)])
async def test_a_leftover_that_never_started_takes_no_cpu_from_what_runs(node, old, new, restart):
    """The runtime lists it after its pod has gone, with the CPUs that it was created with."""
    async with node.runtime:
        async with node.plugin():
            await node.run("old", "G", old, start=False)
            leftover = node.runtime.containers["old"]
            await node.runtime.vanish("old")
            assert await node.run("new", "G", new) & leftover.cpus
            journal = node.state / journal_format.NAME
            own = journal_format.decode(journal.read_bytes(), "")["new"].placement.exclusive
            node.runtime.pods["old"] = leftover.pod
            node.runtime.containers = {"old": leftover, **node.runtime.containers}
            if restart == "runtime":
                await node.runtime.restart()
                await node.runtime.until_synchronized()
                assert own <= node.cpus("new") - node.cpus("old")
                return
        if restart == "plugin without state":
            journal.unlink()
        async with node.plugin():
            assert own <= node.cpus("new") - node.cpus("old")


async def test_a_container_that_is_about_to_start_keeps_its_cpus_without_a_record(node):
    async with node.runtime:
        async with node.plugin():
            await node.run("gone", "G", 2), await node.run("a", "G", 2), await node.run("x")
            own = await node.run("b", "G", 2, start=False)
            await node.runtime.vanish("gone")
        (node.state / "placements.journal").unlink()
        async with node.plugin():
            assert node.cpus("b") == own


async def test_it_places_even_if_it_cannot_write_its_state(node):
    node.state.write_text("a file where the directory should be")
    async with node.runtime, node.plugin():
        assert len(await node.run("a", "G", 2)) == 2
        assert node.runtime.added_mounts["a"] == []
    assert "placements.journal" in node.log


async def test_resources_sh_is_mounted_and_kept_current(node):
    async with node.runtime, node.plugin():
        await node.run("x", "B", 40)
        (mount,) = node.runtime.added_mounts["x"]
        assert mount.destination == "/.nri-resource-policy"
        file = node.state / "containers/x/resources.sh"
        assert str(file.parent) == mount.source
        await node.run("a", "G", 2)
        await eventually(lambda: f'SHARED_CPUS="{node.cpus("x")}"' in file.read_text())
        await node.runtime.stop("x")
        await eventually(lambda: not file.parent.exists())


async def test_reloading(node):
    async with node.runtime, node.plugin():
        own = await node.run("a", "G", 30)
        await node.run("x")
        node.configure(availableResources={"cpu": "cpuset:0-9,32"})
        await eventually(lambda: "no room for the exclusive CPUs of default/a/a" in node.log)
        node.config.write_text("spec: [")
        await eventually(lambda: node.log.count("The configuration stays as it was") >= 2)
        node.configure(availableResources={"cpu": f"cpuset:{own},0,32,1"})
        await eventually(lambda: node.cpus("x") == CpuSet.of([1]))
        assert node.cpus("a") == own
        node.configure(pinCPU=False)
        await eventually(lambda: len(node.cpus("a")) == 64)


async def test_a_pod_cannot_talk_itself_into_more_cpus(node):
    allocation = {"containers": {"a": {"requests": {"cpu": "30"}, "limits": {"cpu": "30"}}}}
    async with node.runtime, node.plugin():
        own = await node.run(
            "a", "G", 1, raw={"noderesource.dev/resources": json.dumps(allocation)}
        )
    assert len(own) == 1


async def test_it_stands_down_for_the_kubelets_manager_and_ends_cleanly(node):
    state = node.root / "var/lib/kubelet/cpu_manager_state"
    state.write_text('{"policyName": "static", "defaultCpuSet": "0-63"}')
    async with node.runtime, node.plugin(f"-pid-file={node.root}/pid") as process:
        assert (node.root / "pid").read_text() == f"{process.pid}\n"
        assert not await node.run("a", "G", 1)
        process.terminate()
        assert await process.wait() == 0
    assert not (node.root / "pid").exists()


async def test_plan_gives_the_daemons_placements(node):
    sizes = {"a": 3, "b": 0.5, "c": 1.5, "d": 40}

    def manifests(*names):
        limits = ({"cpu": sizes[name], "memory": "100Mi"} for name in names)
        specs = ({"containers": [{"name": "c", "resources": {"limits": one}}]} for one in limits)
        return "\n".join(
            json.dumps({"kind": "Pod", "metadata": {"name": "p"}, "spec": s}) for s in specs
        )

    def planned(*names, options=()):
        options = ("--root", node.root, "--config", node.config, *options)
        pods = closeknit_json("plan", "-", *options, stdin=manifests(*names))["pods"]
        return [pod["containers"][0]["cpus"] for pod in pods]

    async with node.runtime, node.plugin():
        for name in "abc":
            await node.run(name, "G", sizes[name])
        assert planned(*"abc") == [list(node.cpus(name)) for name in "abc"]
        foreseen = planned("d", options=("--state-dir", node.state))
        assert foreseen == [list(await node.run("d", "G", 40))]


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("-nri-plugin-index=5", "two digits"),
        ("-config-file=", "is needed"),
        ("-config-file=/none", "cannot be read"),
    ],
)
def test_bad_flags(tmp_path, flag, words):
    node = PolicyNode(tmp_path)
    result = closeknit("nri-policy", f"-config-file={node.config}", f"-host-root={tmp_path}", flag)
    assert (result.exit_code, words in result.stderr) == (2, True)


async def test_classes_follow_the_container_and_the_originals_survive_a_kill(node):
    def setting(cpu, name):
        return (node.root / f"sys/devices/system/cpu/cpu{cpu}/cpufreq/scaling_{name}").read_text()

    original = setting(1, "max_freq"), setting(1, "governor")
    classes = [{"name": "idle", "maxFreq": "1GHz"}, {"name": "fast", "freqGovernor": "performance"}]
    node.configure(cpuClasses=classes, sharedPoolCPUClass="idle")
    async with node.runtime:
        async with node.plugin():
            await eventually(lambda: int(setting(16, "max_freq") or 0) == 1_000_000)
            cpu = (await node.run("a", "G", 2, says={"cpu-class": "fast"})).first
            await eventually(lambda: setting(cpu, "governor").strip() == "performance")
            await eventually(lambda: setting(cpu, "max_freq") == original[0])
        async with node.plugin():
            node.configure(cpuClasses=classes[:1], sharedPoolCPUClass="idle")
            await eventually(lambda: "fast, which is in use by default/a/a" in node.log)
            node.configure()
            await eventually(lambda: "back at their original settings" in node.log)
    assert {(setting(n, "max_freq"), setting(n, "governor")) for n in range(64)} == {original}
