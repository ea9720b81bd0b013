"""What every driver does with the kubelet's calls, shown with the real drivers."""

import asyncio
import shutil

import pytest

from closeknit.agent.dra import claim_watch, preparer
from closeknit.cli.render.status import status_document, status_lines
from closeknit.demo.dra import allocated_claim, claiming
from closeknit.model.dra import CPU_DRIVER, GPU_DRIVER
from tests.support.dra import BOTH, claim_pod, dra_node, published, result, running
from tests.support.waiting import eventually

I915 = "gpu.intel.com/i915"


def booked(agent):
    return sorted(key.uid for key in agent.store.node.claims)


def specs(node):
    return {path.name: path.read_bytes() for path in node.dra.cdi.glob("closeknit-*")}


def claims_file(node):
    (path,) = node.root.rglob(f"{GPU_DRIVER}-claims.json")
    return path


async def test_one_claim_gets_a_gpu_and_cpus_and_status_lists_it(tmp_path):
    async with dra_node(tmp_path) as node, running(node, BOTH) as agent:
        card, numa = (await published(node))[0], (await published(node, CPU_DRIVER))[0]
        amounts = {"consumedCapacity": {"dra.cpu/cpu": "4"}, "shareID": "s"}
        results = result(card, request="gpu/one"), result(numa, CPU_DRIVER, "cpus", **amounts)
        pod = claim_pod(node, "a", *results, result("eth1", "dra.net", "nic"), cpu=4)
        assert (await node.run(pod)).refusal is None
        container = node.runtime.containers["a.main"]
        assert len(container.cpus) == 4

        reply = await node.dra.prepare(node.api.claims["a"])
        assert [(*one.request_names, one.device_name) for one in reply.devices] == [
            ("gpu", card),  # without the alternative's name, or the container would get nothing
            ("cpus", numa),
        ]
        status = await node.status()
        claims = status_document(status)["claims"]
        assert [(one["driver"], one["pods"], one["devices"][0]["holds"]) for one in claims] == [
            (GPU_DRIVER, ("default/a",), "all of card0"),
            (CPU_DRIVER, ("default/a",), f"CPUs {container.cpus}"),
        ]
        text = "\n".join(status_lines(status, node.machine))
        assert "Driver gpu.intel.com: publishes 4 devices, and has 1 claim" in text
        assert "claim default/a" in text
        gpu = status_document(status)["gpus"][0]
        whole = {"pod": None, "container": None, "claim": "default/a", "shares": gpu["shares"]}
        assert (gpu["holders"], gpu["shares_used"]) == ([whole], gpu["shares"])

        await node.delete("a")
        assert (booked(agent), specs(node)) == ([], {})


async def test_calls_are_idempotent_and_a_claim_is_saved_before_the_reply(tmp_path):
    async with dra_node(tmp_path) as node, running(node) as agent:
        claim_pod(node, "a", result((await published(node))[0]))
        claim = node.api.claims["a"]
        await node.dra.unprepare(claim)  # as for a pod that is deleted after a refusal
        first = await node.dra.prepare(claim)
        assert b'"uid": "a"' in claims_file(node).read_bytes()
        assert (first.error, await node.dra.prepare(claim), booked(agent)) == ("", first, ["a"])
        for _ in range(2):
            await node.dra.unprepare(claim)
            assert (booked(agent), b'"uid"' in claims_file(node).read_bytes()) == ([], False)


async def test_each_claims_cdi_file_outlives_the_agent_and_comes_back_after_a_reboot(tmp_path):
    async with dra_node(tmp_path) as node:
        async with running(node):
            for name, card in zip("ab", await published(node), strict=False):
                await node.run(claim_pod(node, name, result(card)))
            written, reply = specs(node), await node.dra.prepare(node.api.claims["a"])
            for name in written:  # a spec is written on every Prepare
                (node.dra.cdi / name).write_text("{}")
            for name in "ab":
                await node.dra.prepare(node.api.claims[name])
        assert (len(written), specs(node)) == (2, written)

        shutil.rmtree(node.dra.cdi)
        node.dra.cdi.mkdir()
        node.api.forbidden.add("resourceclaims")  # the saved claims are enough
        async with running(node):
            await eventually(lambda: specs(node) == written)
            assert await node.dra.prepare(node.api.claims["a"]) == reply
            assert "/dev/dri/card0" in node.dra.edits(reply.devices[0].cdi_device_ids).nodes


async def test_a_conflict_waits_for_the_old_unprepare_before_it_is_refused(tmp_path, monkeypatch):
    async with dra_node(tmp_path) as node, running(node) as agent:
        card = (await published(node))[0]
        await node.run(claim_pod(node, "old", result(card)))
        node.api.requests.clear()
        waiting = asyncio.create_task(node.run(claim_pod(node, "new", result(card))))
        await eventually(lambda: ("GET", "resourceclaims") in node.api.requests)
        await node.status()
        assert not waiting.done()
        await node.delete("old")
        assert ((await waiting).refusal, booked(agent)) == (None, ["new"])

        monkeypatch.setattr(preparer, "WAIT_SECONDS", 0.01)
        refusal = (await node.run(claim_pod(node, "third", result(card)))).refusal
        assert "other claims took it first" in refusal
        assert booked(agent) == ["new"]


async def test_a_claim_that_cannot_be_served_is_refused_in_words_and_books_nothing(tmp_path):
    def with_config(claim, **config):
        entry = {"opaque": {"driver": GPU_DRIVER, "parameters": {"a": 1}}} | config
        claim["status"]["allocation"]["devices"]["config"] = [entry]
        return claim

    async with dra_node(tmp_path) as node, running(node) as agent:
        card = (await published(node))[0]

        def good():
            return allocated_claim("a", ["a"], result(card))

        for stored, words in [
            (None, "has been deleted"),
            (good() | {"metadata": {"uid": "another"}}, "has been deleted"),
            (good() | {"status": {}}, "has no device of gpu.intel.com"),
            (allocated_claim("a", ["a"], result(card, pool="far")), "on the node sample"),
            (with_config(good()), "but the claim gives some. Remove the entry"),
            (with_config(good(), source="FromClass"), "but its DeviceClass gives some"),
            (good() | {"status": 7}, "cannot read the claim"),
        ]:
            node.api.claims = {"a": stored} if stored else {}
            assert words in (await node.dra.prepare(good())).error
            assert (booked(agent), specs(node)) == ([], {})
            (shown,) = (await node.status()).claims
            assert words in shown.refusal

        node.api.claims["a"] = with_config(good(), requests=["another"])
        assert (await node.dra.prepare(good())).error == ""
        assert [one.refusal for one in (await node.status()).claims] == [None]


async def test_a_claim_that_was_allocated_anew_gets_its_new_device(tmp_path):
    async with dra_node(tmp_path) as node, running(node) as agent:
        for card in await published(node):
            claim_pod(node, "a", result(card))
            assert (await node.dra.prepare(node.api.claims["a"])).devices[0].device_name == card
        assert booked(agent) == ["a"]


async def test_a_cdi_file_that_cannot_be_written_refuses_the_claim(tmp_path):
    async with dra_node(tmp_path) as node, running(node) as agent:
        card = (await published(node))[0]
        shutil.rmtree(node.dra.cdi)
        node.dra.cdi.touch()
        assert (
            "cannot write the CDI" in (await node.run(claim_pod(node, "a", result(card)))).refusal
        )
        assert booked(agent) == []
        assert "claim_cdi_failed" in [one.kind for one in agent.parts().problems()]


@pytest.mark.parametrize("content", [None, "{"])
async def test_a_lost_file_is_rebuilt_before_the_plugin_offers_a_card(tmp_path, content):
    async with dra_node(tmp_path) as node:
        async with running(node):
            await node.run(claim_pod(node, "a", result((await published(node))[0])))
        claims_file(node).write_text(content) if content else claims_file(node).unlink()
        node.kubelet.plugins.clear()
        node.api.forbidden.add("resourceclaims")
        async with running(node) as agent:
            await eventually(lambda: "403" in " ".join(map(str, agent.parts().problems())))
            assert not node.kubelet.plugins
            node.api.forbidden.clear()
            await node.kubelet.until(node.kubelet.capacity)
            first = node.kubelet.plugins[I915].lists[0]
            assert [one.id for one in first if one.health != "Healthy"] == ["card0-0"]
            assert booked(agent) == ["a"]


async def test_a_peers_claims_are_taken_over_with_its_cdi_names(tmp_path):
    async with dra_node(tmp_path) as node:
        amounts = {"consumedCapacity": {"dra.cpu/cpu": "2"}}
        pod = claim_pod(node, "a", result("cpudevnuma000", CPU_DRIVER, **amounts))
        node.api.put(pod, "Running")
        leftover = node.dra.cdi / "dra.k8s.io-cpu_claim-a.json"
        leftover.write_text('{"kind": "dra.k8s.io/cpu", "devices": [{"name": "claim-a"}]}')
        (foreign := node.dra.cdi / "other.json").write_text('{"kind": "a/b", "name": "claim-a"}')
        async with running(node, BOTH) as agent:
            await eventually(lambda: specs(node))
            assert (booked(agent), leftover.exists(), foreign.exists()) == (["a"], False, True)
            assert "DRA_CPUSET_a" in node.dra.edits(["dra.k8s.io/cpu=claim-a"]).env


async def test_only_a_claim_that_has_ended_is_dropped_without_unprepare(tmp_path, monkeypatch):
    monkeypatch.setattr(claim_watch, "GRACE_SECONDS", 0.01)
    async with dra_node(tmp_path) as node, running(node) as agent:
        cards = await published(node)
        claim_pod(node, "unseen", result(cards[0]))  # the watch on pods lags
        await node.dra.prepare(node.api.claims["unseen"])
        await node.run(claim_pod(node, "no-container-yet", result(cards[1])), create=False)
        await node.run(claim_pod(node, "forced", result(cards[2])))
        node.api.delete("forced")
        del node.api.claims["forced"]
        await eventually(lambda: "forced" not in booked(agent))
        assert booked(agent) == ["no-container-yet", "unseen"]


async def test_a_second_pod_is_noticed_without_a_second_prepare(tmp_path):
    async with dra_node(tmp_path) as node, running(node) as agent:
        device = result((await published(node))[0])
        await node.run(pod := claim_pod(node, "a", device))
        node.api.claims["a"] = allocated_claim("a", ["a", "b"], device)
        node.api.put(claiming(pod | {"metadata": {"name": "b"}}, "a"), "Pending")
        await eventually(lambda: agent.store.node.claims_of(GPU_DRIVER)[0].pod_uids == ("a", "b"))


async def test_an_agent_starts_on_saved_claims_without_an_error(tmp_path, caplog):
    async with dra_node(tmp_path) as node:
        async with running(node, BOTH):
            await node.run(claim_pod(node, "a", result((await published(node))[0])))
        caplog.clear()
        async with running(node, BOTH) as agent:
            assert booked(agent) == ["a"]
            await published(node)
    assert "because of a fault" not in caplog.text


async def test_an_agent_without_the_device_plugin_does_not_wait_for_it(tmp_path):
    config = {"gpu": {}, "dra": {"gpu": True, "devicePlugin": False}}
    async with dra_node(tmp_path) as node, running(node, config):
        await published(node)
        parts = (await node.status()).parts
    own = [(one.state, one.fine) for one in parts if one.name == "GPU plugin"]
    assert own == [("leaves the GPUs to claims", True)]
