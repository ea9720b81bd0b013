import asyncio

from closeknit import read_machine
from closeknit.nri.ways import Way
from closeknit.placement import decide
from closeknit.services.cpu_policy.courier import Courier
from tests.support.placement import empty_ledger, workload
from tests.support.waiting import eventually


async def test_a_push_that_a_reply_may_have_overtaken_is_repeated_with_the_newest():
    ledgers, pushed = (
        [decide.admit(empty_ledger(read_machine("sample:server")), workload("x", "B", 40))],
        [],
    )

    class Plugin:
        def open_way(self):
            return Way.PUSH

        async def push(self, updates):
            pushed.append(updates["x"].cpus)
            if len(pushed) == 1:
                ledgers.append(decide.admit(ledgers[0], workload("a", "G", 2)))
                courier.check(["x"], hurry=False)
                assert courier.collect().keys() == {"x"}
            return set()

    courier = Courier(lambda: ledgers[-1])
    courier.check(["x"])
    task = asyncio.create_task(courier.run(Plugin()))
    await eventually(lambda: len(pushed) == 2)
    task.cancel()
    assert pushed[1] == pushed[0] - ledgers[-1].placed["a"].placement.exclusive != pushed[0]
