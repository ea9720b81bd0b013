"""`nri-policy` with a BalloonsPolicy, as a process beside the fake runtime."""

import json

import pytest

from tests.support.cli import closeknit_json
from tests.support.policy_node import PolicyNode

OWN = {
    "name": "own",
    "preferNewBalloons": True,
    "matchExpressions": [{"key": "pod/name", "operator": "Matches", "values": ["own-*"]}],
}


def configure(node, *types, **more):
    spec = more | {"reservedResources": {"cpu": "1"}, "balloonTypes": types}
    node.config.write_text(json.dumps({"kind": "BalloonsPolicy", "spec": spec}))


async def test_balloons_outlast_a_kill_a_lost_journal_and_a_switch_of_policy(tmp_path):
    node = PolicyNode(tmp_path)
    configure(node, OWN, {"name": "default", "shareIdleCPUsInSame": "package"})
    async with node.runtime:
        async with node.plugin():
            await node.run("other", "B", 1)
            own = await node.run("own-a", "G", 4)
            before = node.cpus("other")
        assert (len(own), len(before), len(own & before)) == (4, 27, 0)
        for _ in range(2):
            async with node.plugin():
                assert (node.cpus("own-a"), node.cpus("other")) == (own, before)
            (node.state / "placements.journal").unlink(missing_ok=True)
        async with node.plugin():
            node.configure()
            await node.runtime.until(lambda: node.cpus("other") != before)
            assert (node.cpus("own-a"), len(own & node.cpus("other"))) == (own, 0)


async def test_a_container_that_became_preserved_while_the_policy_was_down_is_let_go(tmp_path):
    node = PolicyNode(tmp_path)
    configure(node, OWN)
    async with node.runtime:
        async with node.plugin():
            await node.run("own-a", "G", 4)
        configure(node, OWN, preserve={"matchExpressions": OWN["matchExpressions"]})
        async with node.plugin():
            assert str(node.cpus("own-a")) == "0-63"


async def test_plan_starts_from_the_balloons_in_the_journal(tmp_path):
    node = PolicyNode(tmp_path)
    configure(node, OWN | {"maxBalloons": 1})
    async with node.runtime, node.plugin():
        own = await node.run("own-a", "G", 4)
    pod = {"kind": "Pod", "metadata": {"name": "own-b"}, "spec": {"containers": [{"name": "c"}]}}
    (tmp_path / "pod.json").write_text(json.dumps(pod))
    places = "--root", tmp_path, "--state-dir", node.state
    plan = closeknit_json("plan", tmp_path / "pod.json", "--config", node.config, *places)
    [container] = plan["pods"][0]["containers"]
    assert (container["pool"], container["cpus"]) == ("own[0]", list(own))


@pytest.mark.parametrize("has_state", [True, False])
@pytest.mark.parametrize(("old", "new"), [(2, 4), (4, 4), (6, 4)])
async def test_a_leftover_that_never_started_changes_no_balloon(tmp_path, old, new, has_state):
    node = PolicyNode(tmp_path)
    configure(node, OWN)
    async with node.runtime:
        async with node.plugin():
            await node.run("own-old", "G", old, start=False)
            leftover = node.runtime.containers["own-old"]
            await node.runtime.vanish("own-old")
            own = await node.run("own-new", "G", new)
            assert own & leftover.cpus
        node.runtime.pods["own-old"], node.runtime.containers["own-old"] = leftover.pod, leftover
        if not has_state:
            (node.state / "placements.journal").unlink()
        async with node.plugin():
            assert node.cpus("own-new") == own
            assert not node.cpus("own-old") & own
