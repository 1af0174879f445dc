"""Each kind of data gets to its place in a plain loop, or the resume says that it cannot."""

import gc
import itertools
import json
import multiprocessing
import random

import pytest

from trainhooks import Hooks, StateError
from trainhooks._runtime.resume.generators import capture
from trainhooks._runtime.resume.quick_states import pack_generators, unpack_generators

torch = pytest.importorskip("torch")
np = pytest.importorskip("numpy")

from torch.utils import data  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

SHARED_GENERATOR = np.random.default_rng()


class Noisy(data.Dataset):
    def __init__(self, rows=20):
        self.rows = rows
        self.loaded = []

    def __len__(self):
        return self.rows

    def __getitem__(self, row):
        self.loaded.append(row)
        return torch.tensor([row, self.noise()], dtype=torch.float64)

    def noise(self):
        return random.random() + np.random.rand() + torch.rand(()).item()


class WithOwnGenerators(Noisy):
    def __init__(self):
        super().__init__()
        self.transforms = [{"generator": np.random.RandomState(5)}]
        SHARED_GENERATOR.bit_generator.state = np.random.default_rng(3).bit_generator.state

    def noise(self):
        return self.transforms[0]["generator"].rand() + SHARED_GENERATOR.random()


class Shuffling(data.IterableDataset):
    def __iter__(self):
        rows = Noisy()
        return (rows[row] for row in random.sample(range(20), 20))


class CountsItsEpochs(data.Sampler):
    def __init__(self):
        self.epoch = 0

    def __len__(self):
        return 20

    def __iter__(self):
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(range(20), 20))


class DrawsWhenOpened(CountsItsEpochs):
    def __iter__(self):
        return iter(torch.randperm(20).tolist())


class ShufflesInPlace(CountsItsEpochs):
    def __init__(self, indices):
        self.indices = indices

    def __iter__(self):
        self.indices[:] = self.indices[np.random.permutation(20)]
        return iter(self.indices.tolist())


class Buckets(data.Sampler):
    """It shuffles each bucket only when that one's turn has come."""

    def __init__(self, buckets):
        self.buckets = buckets

    def __len__(self):
        return 5

    def __iter__(self):
        for bucket in self.buckets.values() if isinstance(self.buckets, dict) else self.buckets:
            random.Random(0).shuffle(bucket)
            yield from (bucket[at : at + 4] for at in range(0, len(bucket), 4))


def in_buckets(kind):
    return data.DataLoader(Noisy(), batch_sampler=Buckets(kind(list(range(12)), list(range(12, 20)))))


class ShuffledByEpoch(data.IterableDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return (Noisy()[row] for row in random.Random(self.epoch).sample(range(20), 20))


def accelerated(loader):
    from accelerate import Accelerator

    return Accelerator(cpu=True).prepare(loader)


def in_fabric(loader):
    from lightning.fabric import Fabric

    return Fabric(accelerator="cpu").setup_dataloaders(loader)


def with_a_bar(loader):
    from tqdm import tqdm

    return tqdm(loader, disable=True)


def stateful(**options):
    loaders = pytest.importorskip("torchdata.stateful_dataloader")
    return loaders.StatefulDataLoader(Noisy(), 4, shuffle=True, **options)


def shuffled(dataset=None, **options):
    return data.DataLoader(dataset or Noisy(), 4, shuffle=True, **options)


EXACT = {
    "weighted": lambda: data.DataLoader(Noisy(), 4, sampler=data.WeightedRandomSampler(range(1, 21), 20)),
    "seeded": lambda: shuffled(generator=torch.Generator().manual_seed(1)),
    "one row at a time": lambda: data.DataLoader(Noisy(5), batch_size=None, shuffle=True),
    "a sampler that counts": lambda: data.DataLoader(Noisy(), 4, sampler=CountsItsEpochs()),
    "a sampler that draws when opened": lambda: data.DataLoader(Noisy(), 4, sampler=DrawsWhenOpened()),
    "own generators": lambda: shuffled(WithOwnGenerators()),
    "an array shuffled in place": lambda: data.DataLoader(Noisy(), 4, sampler=ShufflesInPlace(np.arange(20))),
    "a tensor shuffled in place": lambda: data.DataLoader(
        Noisy(), 4, sampler=ShufflesInPlace(torch.arange(20))
    ),
    "a list of buckets": lambda: in_buckets(lambda *buckets: list(buckets)),
    "a dict of buckets": lambda: in_buckets(lambda short, long: {"short": short, "long": long}),
    "own generators in workers": lambda: shuffled(
        WithOwnGenerators(), num_workers=2, persistent_workers=True
    ),
    "iterable": lambda: data.DataLoader(Shuffling(), 4),
    "iterable in a worker": lambda: data.DataLoader(Shuffling(), 4, num_workers=1),
    "stateful": stateful,
    "tqdm": lambda: with_a_bar(shuffled()),
    "accelerate": lambda: accelerated(shuffled()),
    "accelerate with a sampler's epochs": lambda: accelerated(
        data.DataLoader(rows := Noisy(), 4, sampler=data.DistributedSampler(rows, 1, 0))
    ),
    "accelerate with workers": lambda: accelerated(shuffled(num_workers=2)),
    "accelerate over an iterable": lambda: accelerated(data.DataLoader(Shuffling(), 4)),
    "accelerate with an iterable's epochs": lambda: accelerated(data.DataLoader(ShuffledByEpoch(), 4)),
    "fabric": lambda: in_fabric(
        data.DataLoader(rows := Noisy(), 4, sampler=data.DistributedSampler(rows, 1, 0))
    ),
}


def train(make, state=None, *, each_epoch=lambda batches, loop: batches, epochs=3, **settings):
    """Returns each batch with a draw that stands for dropout, and the state after each batch and epoch."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(2 if state else 1)
    batches = make()
    hooks = Hooks(**settings)
    if state:
        hooks.load_state_dict(json.loads(json.dumps(state)))
    seen = []
    states = {}
    with hooks.loop() as loop:
        for epoch in loop.epochs(epochs):
            for batch in loop.iterations(each_epoch(batches, loop)):
                seen.append((batch.tolist(), torch.rand(()).item()))
                states[loop.run.iteration] = hooks.state_dict()
            loop.end_epoch()
            states[f"epoch {epoch}"] = hooks.state_dict()
    return seen, {
        state["progress"]["iteration"] if type(key) is int else key: state for key, state in states.items()
    }


def rows_in(seen):
    return [[int(row[0]) for row in batch] for batch, _ in seen]


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[pytest.mark.slow] * (kind not in list(EXACT)[:10])) for kind in EXACT]
)
def test_it_resumes_to_the_same_batches_and_draws(kind, caplog):
    whole, states = train(EXACT[kind])
    for moment, done in ((5, 5), ("epoch 1", 5), (8, 8)):
        rest, later = train(EXACT[kind], states[moment])
        assert rest == whole[done:], moment
    assert train(EXACT[kind], later[9])[0] == whole[9:]
    assert "not exact" not in caplog.text


def test_batches_that_are_drawn_at_each_epochs_start_are_drawn_alike():
    options = {"each_epoch": lambda batches, loop: torch.randperm(20).split(4)}
    whole, states = train(list, **options)
    assert train(list, states[7], **options)[0] == whole[7:]


@pytest.mark.parametrize(
    "wrap",
    [
        iter,
        lambda loader: itertools.islice(loader, 5),
        lambda loader: (batch for batch in loader),
        lambda loader: map(torch.cat, zip(loader, loader, strict=True)),
    ],
)
def test_an_iterator_that_starts_again_gets_to_its_place(wrap, caplog):
    options = {"each_epoch": lambda loader, loop: wrap(loader)}
    whole, states = train(shuffled, **options)
    for moment, done in ((2, 2), (5, 5), ("epoch 1", 5), (8, 8)):
        rest, later = train(shuffled, states[moment], **options)
        assert rest == whole[done:], moment
    assert train(shuffled, later[9], **options)[0] == whole[9:]
    assert "not exact" not in caplog.text
    # After one batch, the second is spent on telling whether the iterator starts again.
    assert rows_in(train(shuffled, states[6], epochs=2, **options)[0]) == rows_in(whole[6:10])
    assert caplog.text.count("draws other random numbers") == 1


@pytest.mark.parametrize(
    "wrap", [iter, lambda loader: itertools.islice(loader, 5), lambda loader: (batch for batch in loader)]
)
def test_an_iterator_over_a_loader_with_its_own_generator_gets_to_its_place(wrap):
    options = {"each_epoch": lambda loader, loop: wrap(loader), "epochs": 2}
    whole, states = train(EXACT["seeded"], **options)
    assert train(EXACT["seeded"], states[7], **options)[0] == whole[7:]


def test_an_iterator_that_draws_only_its_order_is_exact_after_one_batch(caplog):
    def make():
        return data.DataLoader(torch.arange(20).view(20, 1), 4, shuffle=True)

    options = {"each_epoch": lambda loader, loop: iter(loader)}
    whole, states = train(make, **options)
    assert train(make, states[6], **options)[0] == whole[6:]
    assert "not exact" not in caplog.text


@pytest.mark.parametrize("make", [torch.ones, torch.rand])
@pytest.mark.parametrize("done", [1, 2, 4])
def test_an_iterator_whose_batches_tell_no_place_is_left_alone(make, done):
    def the_rest(_, loop):
        return (make(1, 1) for _ in range(loop.run.iteration, 6))

    _, states = train(list, each_epoch=the_rest, epochs=1)
    assert len(train(list, states[done], each_epoch=the_rest, epochs=1)[0]) == 6 - done


def test_an_order_that_the_steps_draws_have_a_part_in_is_refused():
    class Buffered:
        def __iter__(self):
            rows = list(range(40))
            while rows:
                yield torch.tensor([[rows.pop(torch.randint(len(rows), ()))]])

    whole, states = train(Buffered, epochs=1)
    assert train(Buffered, states[3], epochs=1)[0] == whole[3:]
    with pytest.raises(StateError, match="a generator that the step does not use"):
        train(Buffered, states[20])


def test_augmentation_that_is_drawn_far_ahead_is_said_and_not_refused(caplog):
    class ReadsAhead:
        def __iter__(self):
            waiting = []
            for row in range(40):
                waiting.append({"row": row, "noise": torch.rand(())})
                yield from [waiting.pop(0)] if len(waiting) > 8 else ()

    def rows(state=None):
        hooks = Hooks()
        if state:
            hooks.load_state_dict(state)
        with hooks.loop() as loop:
            return [(one["row"], torch.rand(()), hooks.state_dict()) for one in loop.iterations(ReadsAhead())]

    assert [row for row, *_ in rows(rows()[19][2])] == list(range(20, 32))
    assert caplog.text.count("partly other batches") == 1


def test_a_samplers_list_that_is_made_for_each_epoch_stands():
    def with_new_buckets(loader, loop):
        loader.batch_sampler.buckets = [random.Random(loop.run.epoch).sample(range(20), 20)]
        return loader

    def make():
        return in_buckets(lambda *buckets: list(buckets))

    whole, states = train(make, each_epoch=with_new_buckets)
    for moment, done in (("epoch 1", 5), (7, 7), ("epoch 2", 10)):
        assert train(make, states[moment], each_epoch=with_new_buckets)[0] == whole[done:]


def test_no_finished_row_is_loaded_again():
    whole, states = train(shuffled)
    dataset = Noisy()
    train(lambda: shuffled(dataset), states[13])
    assert dataset.loaded == [row for rows in rows_in(whole[13:]) for row in rows]


class FromAStart(data.Sampler):
    start = 0

    def __len__(self):
        return 20

    def __iter__(self):
        start, self.start = self.start, 0
        return iter(range(start, 20))


def skip_first(batches, loop):
    from accelerate import skip_first_batches

    return skip_first_batches(batches, loop.run.iteration % 5)


def set_the_start(batches, loop):
    batches.sampler.start = loop.run.iteration % 5 * 4
    return batches


def only_the_rest(batches, loop):
    return data.DataLoader(data.Subset(batches.dataset, range(loop.run.iteration % 5 * 4, 20)), 4)


def an_iterator(batches, loop):
    return iter(list(batches)[loop.run.iteration % 5 :])


@pytest.mark.parametrize(
    ("make", "move_on"),
    [
        pytest.param(shuffled, skip_first, marks=pytest.mark.slow),
        (lambda: data.DataLoader(Noisy(), 4, sampler=FromAStart()), set_the_start),
        (lambda: data.DataLoader(Noisy(), 4), only_the_rest),
        (shuffled, an_iterator),
    ],
)
def test_data_that_the_user_has_moved_on_is_not_skipped_twice(make, move_on):
    whole, states = train(make, each_epoch=move_on)
    rest, later = train(make, states[7], each_epoch=move_on)
    assert rows_in(rest) == rows_in(whole[7:])
    assert rows_in(train(make, later[8], each_epoch=move_on)[0]) == rows_in(whole[8:])


@pytest.mark.slow
def test_a_stateful_loader_with_workers_has_the_right_rows_and_says_what_it_lacks(caplog):
    whole, states = train(lambda: stateful(num_workers=2), epochs=2)
    rest, _ = train(lambda: stateful(num_workers=2), states[3], epochs=2)
    assert (rows_in(rest), caplog.text.count("workers' generators")) == (rows_in(whole[3:]), 1)


class Unrepeatable(data.Sampler):
    def __len__(self):
        return 20

    def __iter__(self):
        return iter(random.SystemRandom().sample(range(20), 20))


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": Unrepeatable()},
        pytest.param({"num_workers": 2, "in_order": False}, marks=pytest.mark.slow),
    ],
)
def test_rows_that_cannot_be_told_are_refused_with_the_fix(options):
    def make():
        return data.DataLoader(Noisy(), 4, **options)

    _, states = train(make, epochs=1)
    with pytest.raises(StateError, match="resume from an epoch's end"):
        train(make, states[2])
    assert len(train(make, states["epoch 1"], epochs=2)[0]) == 5
    assert len(train(make, states[2], epochs=1, exact_resume=False)[0]) == 3


def test_another_batch_size_gets_the_rows_that_are_left(caplog):
    whole, states = train(shuffled, epochs=1)
    rest, later = train(lambda: data.DataLoader(Noisy(), 3, shuffle=True), states[2], epochs=1)
    last, _ = train(lambda: data.DataLoader(Noisy(), 5, shuffle=True), later[3], epochs=1)
    rows = [row for batch in rows_in(whole) for row in batch]
    assert [[row for batch in rows_in(one) for row in batch] for one in (rest, last)] == [rows[8:], rows[11:]]
    assert "shared out anew" in caplog.text


@pytest.mark.parametrize(
    ("other", "said", "batches"),
    [
        pytest.param(lambda: shuffled(num_workers=1), "another number of workers", 3, marks=pytest.mark.slow),
        (lambda: shuffled(Noisy(40)), "another length", 8),
    ],
)
def test_what_is_not_exact_is_said(other, said, batches, caplog):
    options = {"epochs": 1, "each_epoch": lambda make, loop: make()}
    _, states = train(lambda: shuffled, **options)
    assert (len(train(lambda: other, states[2], **options)[0]), caplog.text.count(said)) == (batches, 1)


def test_generators_come_back_only_when_a_fit_goes_on_with_its_job():
    whole, states = train(shuffled, epochs=1)
    hooks = Hooks()
    before = torch.get_rng_state()
    hooks.load_state_dict(states[2])
    with hooks.loop("test"):
        pass
    assert torch.equal(torch.get_rng_state(), before)
    renamed, _ = train(shuffled, states[2], epochs=1, name="another job")
    assert rows_in(renamed) == rows_in(whole[2:])
    assert not {draw for _, draw in renamed} & {draw for _, draw in whole}


def test_a_scheduler_that_is_stepped_after_a_stop_is_said(caplog):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1)
    hooks = Hooks()
    for _ in range(2):
        with hooks.loop(optimizers=[optimizer]) as loop:
            for _ in loop.epochs(1):
                for _ in loop.iterations("abc"):
                    loop.run.stop()
                optimizer.param_groups[0]["lr"] /= 2
        hooks.load_state_dict(hooks.state_dict())
    assert caplog.text.count("a scheduler was stepped after the stop") == 1


@pytest.mark.slow
def test_workers_end_when_their_loop_is_left_and_torch_is_left_as_it_was():
    loader = shuffled(num_workers=2)
    before = dict(vars(loader)), data.DataLoader._get_iterator, set(multiprocessing.active_children())
    gc.disable()
    try:
        with Hooks().loop() as loop:
            for _ in loop.iterations(loader):
                break
            assert set(multiprocessing.active_children()) == before[2]
    finally:
        gc.enable()
    assert (vars(loader), data.DataLoader._get_iterator) == before[:2]


@pytest.mark.parametrize("draws", [0, 1, 2, 311, 700])
def test_a_workers_quick_snapshot_equals_the_generators_own_and_changes_nothing(draws):
    random.seed(0)
    np.random.seed(0)
    for _ in range(draws):
        random.gauss()
        np.random.standard_normal()
    before = capture({})
    np.testing.assert_equal(unpack_generators(pack_generators({})), before)
    np.testing.assert_equal(capture({}), before)


@pytest.mark.slow
def test_a_loader_that_reads_ahead_on_a_thread_resumes_at_the_right_row(caplog):
    def make():
        return pytest.importorskip("monai.data").ThreadDataLoader(Noisy(), batch_size=4, shuffle=True)

    seen, states = train(make, epochs=2)
    assert rows_in(train(make, states[7], epochs=2)[0]) == rows_in(seen[7:])
    assert caplog.text.count("reads ahead on a thread") == 1


def test_a_loader_with_one_endless_iterator_is_read_again():
    class Endless(data.DataLoader):
        def __init__(self):
            super().__init__(Noisy(), 4, sampler=data.RandomSampler(range(20), num_samples=60))
            self.iterator = super().__iter__()

        def __len__(self):
            return 5

        def __iter__(self):
            return (next(self.iterator) for _ in range(5))

    seen, states = train(Endless, epochs=1)
    assert train(Endless, states[2], epochs=1)[0] == seen[2:]


@pytest.mark.parametrize("make", [lambda: range(5), shuffled], ids=["range", "loader"])
def test_the_index_of_a_batch_goes_on_after_a_resume(make):
    def indices(state=None):
        hooks = Hooks()
        if state:
            hooks.load_state_dict(state)
        with hooks.loop() as loop:
            return [(at, hooks.state_dict()) for _ in loop.epochs(2) for at, _ in loop.numbered(make(), 1)]

    whole = indices()
    assert [at for at, _ in whole] == [1, 2, 3, 4, 5] * 2
    assert [at for at, _ in indices(whole[1][1])] == [3, 4, 5, 1, 2, 3, 4, 5]
