import pytest

from flyology_sim.kernel.core import NS_PER_S, RUNNING, Deadlock, Kernel
from flyology_sim.kernel.posting import posting
from flyology_sim.kernel.waiting import Mailbox, Token


def here():
    return RUNNING.get().current.context.name


@posting("body")
async def locate(log=None):
    if log is not None:
        log.append("callee")
    return here()


@posting("body")
async def fail():
    raise KeyError(here())


class Device:
    name = "eye"

    @posting("world")
    async def attach(self, port):
        return self.name, port, here()


@pytest.fixture
def kernel():
    with Kernel() as kernel:
        yield kernel


def test_a_call_posts_to_its_tag_or_its_explicit_target_and_posts_back(kernel):
    async def main():
        other = kernel.context("other")
        calls = locate(), locate.to(other)(), Device().attach(1), Device().attach.to(other)(2)
        return [(await call, here()) for call in calls]

    assert kernel.run(main()) == [
        ("body", "main"), ("other", "main"), (("eye", 1, "world"), "main"), (("eye", 2, "other"), "main"),
    ]  # fmt: skip


def test_a_call_is_queued_at_once_and_never_run_inline(kernel):
    async def main(log):
        call = locate.to(kernel.context("main"))(log)
        log.append("caller")
        await kernel.sleep(1)
        log.append("slept")
        locate.to(kernel.context("main"))(log)
        await call  # it has finished, so the caller goes on inline, ahead of the second callee
        return [*log, "inline"]

    assert kernel.run(main([])) == ["caller", "callee", "slept", "inline"]


def test_an_exception_is_raised_at_the_await_on_the_callers_context(kernel):
    async def main():
        call = fail()
        await kernel.sleep(1)
        with pytest.raises(KeyError, match="body"):
            await call
        return here()

    assert kernel.run(main()) == "main"


def test_a_callback_always_posts_back_to_the_context_of_the_call(kernel):
    log = []

    async def attach_callback(call):
        call.then(lambda done: log.append((done.result(), here())))
        log.append("attached")

    async def main():
        call = locate()
        await call
        await kernel.context("third").post(attach_callback(call))
        await kernel.sleep(1)

    kernel.run(main())
    assert log == ["attached", ("body", "main")]


def test_nothing_is_queued_for_a_coroutine_that_has_not_suspended(kernel):
    async def main():
        kernel.current.wake()
        return len(kernel.context("main").queue)

    assert kernel.run(main()) == 0


def test_the_seed_interleaves_contexts_and_each_stays_first_in_first_out():
    def order(seed):
        log = []

        async def note(name):
            log.append(name)

        with Kernel(seed) as kernel:
            for name in ("a1", "a2", "b1", "b2"):
                kernel.context(name[0]).spawn(note(name))
            kernel.run(kernel.sleep(1))
        return tuple(log)

    orders = {order(seed) for seed in range(100)}
    assert len(orders) == 6 and order(5) == order(5)
    assert all(log.index("a1") < log.index("a2") and log.index("b1") < log.index("b2") for log in orders)


def test_time_is_virtual_and_a_wait_with_no_end_is_an_error(kernel):
    began_ns = kernel.now_ns
    kernel.run(kernel.sleep(86_400))
    assert kernel.now_ns - began_ns == 86_400 * NS_PER_S
    with pytest.raises(Deadlock):
        kernel.run(kernel.sleep(-1))


def test_an_exception_that_nobody_awaits_ends_the_run(kernel):
    async def crash():
        raise KeyError

    kernel.context("other").spawn(crash())
    with pytest.raises(KeyError):
        kernel.run(kernel.sleep(1))


def test_a_mailbox_and_a_token_wake_their_waiters(kernel):
    mailbox, token = Mailbox(kernel), Token(kernel)

    async def relay():
        await kernel.sleep(1)
        token.request()
        await kernel.sleep(1)
        mailbox.put("first")
        mailbox.put("second")

    async def main():
        token.watch()
        await kernel.park()
        return token.requested, await mailbox.get(), await mailbox.get()

    kernel.context("other").spawn(relay())
    assert kernel.run(main()) == (True, "first", "second")
