import copy

import pytest

from trainhooks import ConfigError, Hooks, gradient_norm, hookimpl
from trainhooks.testing import Recorder

torch = pytest.importorskip("torch")


class Skip:
    all_ranks = True

    def __init__(self, step):
        self.step, self.norms = step, []

    @hookimpl
    def on_gradients(self, run, optimizer, step):
        self.norms.append(gradient_norm(optimizer))
        if step == self.step:
            run.skip_update()


def updates(recorder):
    return [f"{e.name[0]}{e.details['step']}@{e.iteration}" for e in recorder.events if "step" in e.details]


def backward(model):
    model.zero_grad()
    loss = (model(torch.ones(2)) - 5).square().sum()
    loss.backward()
    return loss


class Derived(torch.optim.AdamW):
    def step(self, closure=None):
        return super().step(closure)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.LBFGS, Derived])
@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_skip_inside_a_closure_leaves_weights_and_state_and_the_schedule_goes_on(kind, by_keyword):
    model, recorder, seen = torch.nn.Linear(2, 1), Recorder(live=True), []
    torch.optim.AdamW(model.parameters())  # which makes the base's step run the hooks too
    optimizer = kind(model.parameters(), lr=0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with Hooks([Skip(2), recorder], strict=True).loop(model=model, optimizers=[optimizer]) as loop:
        for _ in loop.iterations(range(3)):
            optimizer.step(closure=lambda: backward(model)) if by_keyword else optimizer.step(
                lambda: backward(model)
            )
            schedule.step()
            state = {k: v for k, v in optimizer.state[model.weight].items() if k != "func_evals"}
            seen.append(copy.deepcopy((model.weight, state)))
            assert model.weight.grad is not None
    assert updates(recorder) == ["g1@1", "u1@1", "g2@2", "g3@3", "u3@3"]
    torch.testing.assert_close(seen[0], seen[1], rtol=0, atol=0)
    assert (not torch.equal(seen[1][0], seen[2][0]), schedule.get_last_lr()) == (True, [0.00125])


def test_several_optimizers_share_a_step_and_a_leftover_update_belongs_to_the_last_batch():
    model, recorder = torch.nn.Linear(2, 1), Recorder(live=True)
    optimizers, hooks = (
        [torch.optim.SGD([one], lr=0.1) for one in model.parameters()],
        Hooks(["grad-norm", recorder]),
    )
    with hooks.loop(model=model, optimizers=optimizers) as loop:
        for _ in loop.epochs(1):
            for batch in loop.iterations([1, 2, 3]):
                backward(model)
                for optimizer in optimizers if batch == 2 else ():
                    optimizer.step()
            optimizers[0].step()
    assert updates(recorder) == ["g1@2", "u1@2", "g1@2", "u1@2", "g2@3", "u2@3"]
    assert [[at for at, _ in recorder.series(n, "system")] for n in ("grad_norm", "grad_norm_2")] == [
        [2, 3],
        [2],
    ]
    assert (hooks.state_dict()["step"], loop.run.step) == (2, 2)


def test_a_failed_batch_counts_if_it_was_stepped_and_unknown_steps_are_iterations():
    model, hooks = torch.nn.Linear(2, 1), Hooks()
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(MemoryError), hooks.loop(optimizers=optimizer) as loop:
        for batch in loop.iterations([1, 2]):
            optimizer.step()
            if batch == 2:
                raise MemoryError
    assert (hooks.state_dict()["step"], hooks.state_dict()["progress"]["iteration"]) == (2, 2)
    with hooks.loop() as loop:
        list(loop.iterations("abc"))
    assert (loop.run.step, hooks.state_dict()["step"]) == (3, None)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("named", [False, True])
def test_a_scalers_step_announces_unscaled_gradients_by_itself(fused, named):
    model, skip, scaler = torch.nn.Linear(2, 1, bias=False), Skip(0), torch.amp.GradScaler("cpu")
    optimizer, recorder = torch.optim.AdamW(model.parameters(), fused=fused), Recorder(live=True)
    with Hooks([skip, recorder]).loop(
        model=model, optimizers=[optimizer], scaler=scaler if named else None
    ) as loop:
        for size in loop.iterations([3.0, 1e38, 3.0]):
            optimizer.zero_grad()
            scaler.scale(model(torch.tensor([size, 4.0])).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert (skip.norms, updates(recorder)) == ([5, float("inf"), 5], ["g1@1", "u1@1", "g2@2", "g3@3", "u3@3"])
    assert loop.run.scaler is scaler


def norms_seen(change, scaler=None, accumulate=1):
    """Three updates, whose gradient is (3, 4) until `change(parameters, loop)`. Returns what is logged."""
    model = torch.nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    recorder = Recorder()
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    with Hooks(["grad-norm", recorder]).loop(model=model, optimizers=[optimizer]) as loop:
        for number in loop.iterations(range(1, 3 * accumulate + 1)):
            scaler.scale(model(torch.tensor([3.0, 4.0])).sum()).backward()
            scaler.unscale_(optimizer)
            change(list(model.parameters()), loop)
            if number % accumulate == 0:
                scaler.step(optimizer)
                scaler.update()
                optimizer.zero_grad()
    assert loop.run.step == 3
    return [
        [norm for _, norm in recorder.series(name, "system")] for name in ("grad_norm", "changed_grad_norm")
    ]


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("clip", ["clip_grad_norm_", "clip_grad_value_"])
def test_gradients_are_announced_before_torch_clips_them(clip, scaled):
    imported_before_the_run = getattr(torch.nn.utils, clip)
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    assert norms_seen(lambda weights, _: imported_before_the_run(weights, 1), scaler) == [[5, 5, 5], []]


@pytest.mark.parametrize("scaled", [False, True])
def test_gradients_that_were_clipped_by_hand_are_not_logged_as_the_norm(scaled, caplog):
    def clip(weights, loop):
        weights[0].grad.data.mul_(0.2)

    def announce_and_clip(weights, loop):
        loop.gradients_ready()
        clip(weights, loop)

    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    assert norms_seen(announce_and_clip, scaler) == [[5, 5, 5], []]
    assert not caplog.messages
    assert norms_seen(clip, scaler) == [[], pytest.approx([1, 1, 1])]
    assert caplog.text.count("call gradients_ready()") == 1


def test_a_clip_after_each_accumulated_batch_makes_no_step_and_no_false_norm():
    found = norms_seen(lambda weights, _: torch.nn.utils.clip_grad_norm_(weights, 1), accumulate=2)
    assert found == [[5, 5, 5], pytest.approx([6, 6, 6])]


def test_torch_is_as_it_was_after_a_run():
    def functions():
        clipping = vars(torch.nn.utils.clip_grad).copy()
        return [torch.autograd.backward, vars(torch.amp.GradScaler).copy(), clipping]

    before = functions()
    norms_seen(lambda *_: None)
    assert functions() == before


def test_an_optimizer_that_steps_a_copy_is_refused_but_its_weights_can_be_averaged():
    from tests.support.optimizers import StepsACopy

    model = torch.nn.Linear(2, 1)
    parts = {"model": model, "optimizers": [StepsACopy(model)]}
    for plugin in ("grad-norm", Skip(1)):
        with pytest.raises(ConfigError, match="step a copy"):
            Hooks([plugin]).loop(**parts).start()
    with Hooks(["ema"]).loop(**parts) as loop:
        assert loop.run.optimizers == (parts["optimizers"][0].optimizer,)
    parts["optimizers"][0].param_groups[0]["params"].clear()  # as ZeRO's third stage keeps it between steps
    with pytest.raises(ConfigError, match="step a copy"):
        Hooks(["grad-norm"]).loop(**parts).start()


def test_updates_that_no_step_makes_are_refused():
    model = torch.nn.Linear(2, 1)
    parts = {"model": model, "optimizers": [torch.optim.SGD(model.parameters())]}
    with pytest.raises(ConfigError, match="no step"), Hooks(["ema"]).loop(**parts) as loop:
        for _ in loop.iterations(range(5)):
            backward(model)
            model.bias.data += 1


@pytest.mark.slow
def test_a_compiled_optimizer_step_is_heard_and_skipped():
    model, recorder, weights = torch.nn.Linear(2, 1), Recorder(live=True), []
    optimizer = torch.optim.AdamW(model.parameters())
    step = torch.compile(optimizer.step, backend="eager")
    with Hooks([Skip(2), recorder], strict=True).loop(model=model, optimizers=[optimizer]) as loop:
        for _ in loop.iterations(range(3)):
            backward(model)
            step()
            weights.append(model.weight.tolist())
    assert (updates(recorder), weights[0] == weights[1] != weights[2]) == (
        ["g1@1", "u1@1", "g2@2", "g3@3", "u3@3"],
        True,
    )


def test_the_norm_takes_in_sparse_and_half_precision_gradients():
    table, half = torch.nn.Embedding(3, 1, sparse=True), torch.nn.Parameter(torch.zeros(4, dtype=torch.half))
    (table(torch.tensor([1, 1])).sum() * 30_000).backward()
    half.grad = torch.full_like(half, 40_000)
    assert gradient_norm(torch.optim.SGD([table.weight, half])) == pytest.approx(100_000)


@pytest.mark.parametrize("name", ["grad-norm", "spike-guard", "ema"])
def test_a_plugin_that_needs_the_model_says_how_to_name_it(name):
    with pytest.raises(ConfigError, match=rf"{name} needs .*hooks.loop\(model=model, optimizers="):
        Hooks([name]).loop().start()


def test_other_slips_are_named(caplog):
    class FirstRankOnly(Skip):
        all_ranks = False

    with pytest.raises(ConfigError, match="all_ranks = True"):
        Hooks([FirstRankOnly(1)]).loop(rank=1, world_size=2)
    with pytest.raises(ConfigError, match="torch optimizers"):
        Hooks().loop(optimizers=["sgd"])
    with Hooks([Skip(1)]).loop() as loop:
        with pytest.raises(RuntimeError, match="only in on_gradients"):
            loop.run.skip_update()
        loop.run.request_checkpoint()
        list(loop.iterations("ab"))
    assert "will not fire without the optimizers" in caplog.text
    assert "never asked loop.should_save()" in caplog.text


def test_a_requested_save_waits_while_the_batch_in_hand_is_not_stepped():
    model, answers = torch.nn.Linear(2, 1), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with Hooks().loop(optimizers=[optimizer]) as loop:
        loop.run.request_checkpoint()
        for batch in loop.iterations(range(1, 5)):
            backward(model)
            if batch % 2 == 0:
                optimizer.step()
            if batch > 2:
                answers.append(loop.should_save())
    assert answers == [False, True]


@pytest.mark.slow
def test_a_whole_step_that_is_compiled_gives_the_norm_before_its_clip():
    model = torch.nn.Linear(2, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters())
    recorder = Recorder()

    @torch.compile(backend="eager")
    def step():
        optimizer.zero_grad()
        model(torch.tensor([3.0, 4.0])).sum().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()

    with Hooks(["grad-norm", recorder]).loop(model=model, optimizers=[optimizer]) as loop:
        for _ in loop.iterations(range(3)):
            step()
    assert recorder.series("grad_norm", "system") == [(1, 5), (2, 5), (3, 5)]
