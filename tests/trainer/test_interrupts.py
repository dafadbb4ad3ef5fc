"""Ctrl-C at each line of ours that runs during a fit. The checkpoint that it leaves must resume exactly."""

import signal
import sys
from collections import defaultdict
from contextlib import contextmanager, suppress

import pytest
from lightning.pytorch.callbacks import OnExceptionCheckpoint

from lightning_latents import LatentDataModule
from tests.support.data import numbered
from tests.trainer.judge import Judge, SaveAlways, fit

ACCOUNTING = ("trainer/resume/", "trainer/internals.py", "loading/feeds/", "order/cursor.py")


class Interrupter:
    """Numbers the lines that run in these files from the start of the fit loop, and raises at the one numbered `at`."""

    def __init__(self, files, at=None):
        self.files = [f"lightning_latents/{name}" for name in files]
        self.at = at
        self.lines = []
        self.has_begun = False
        self.is_ours = {}

    def on_call(self, frame, *_):
        code = frame.f_code
        self.has_begun |= code.co_name == "_run_fit"
        if code.co_filename not in self.is_ours:
            self.is_ours[code.co_filename] = any(name in code.co_filename for name in self.files)
        return self.on_line if self.has_begun and self.is_ours[code.co_filename] else None

    def on_line(self, frame, event, _):
        if event == "line" and self.has_begun:
            self.lines.append((frame.f_code.co_filename, frame.f_lineno))
            if len(self.lines) - 1 == self.at:
                raise KeyboardInterrupt
        return self.on_line

    @contextmanager
    def tracing(self):
        handler = signal.getsignal(signal.SIGINT)
        sys.settrace(self.on_call)
        try:
            with suppress(SystemExit):  # how Lightning ends on an interrupt
                yield
        finally:
            sys.settrace(None)
            signal.signal(signal.SIGINT, handler)


def visits_of_each_line(lines, places):
    """`places` choose among the times that a line runs, from 0 for its first to 1 for its last."""
    visits = defaultdict(list)
    for number, line in enumerate(lines):
        visits[line].append(number)
    return sorted({numbers[round(place * (len(numbers) - 1))] for numbers in visits.values() for place in places})


def steps(model):
    return [event for event in model.history if event[0] == "step"]


def check_interrupts(tmp_path, files, places, manual=None, resume_in=None):
    train = numbered(tmp_path / "train", 17)
    val = numbered(tmp_path / "val", 2, first=200)

    def run(*callbacks, ckpt=None):
        data = LatentDataModule(train, val=val, batch_size=4)
        model = Judge(size=204, manual=manual, every=2, plateau=True)
        return fit(data, *callbacks, model=model, ckpt=ckpt, accumulate_grad_batches=1 if manual else 2)

    class Stepping(SaveAlways):
        """Its first checkpoint falls between the first epoch's last update and the schedulers."""

        def on_before_optimizer_step(self, trainer, model, optimizer):
            if resume_in == "schedulers" and trainer.is_last_batch:
                model.lr_scheduler_step = self.save_once(trainer, model)

        def save_once(self, trainer, model):
            def step(scheduler, metric):
                del model.lr_scheduler_step
                self.act(trainer, f"schedulers-{trainer.current_epoch}")
                model.lr_scheduler_step(scheduler, metric)

            return step

    saver = Stepping(tmp_path, [resume_in])
    unstopped = steps(run(saver))
    assert len(unstopped) == 4
    start = saver.paths[0] if resume_in else None

    census = Interrupter(files)
    with census.tracing():
        assert steps(run(OnExceptionCheckpoint(tmp_path), ckpt=start)) == unstopped
    visits = visits_of_each_line(census.lines, places)
    assert visits
    failures = []
    unnoticed = []
    for visit in visits:
        on_exception = OnExceptionCheckpoint(tmp_path / str(visit))
        model = None
        with Interrupter(files, visit).tracing():
            model = run(on_exception, ckpt=start)
        if (tmp_path / str(visit)).exists():
            model = run(ckpt=on_exception.ckpt_path)
        else:
            unnoticed.append(census.lines[visit])
        if model is None or steps(model) != unstopped:
            failures.append(census.lines[visit])
    assert not failures
    # Python ignores an exception in a generator that is being thrown away, and the run then goes on.
    assert all(name.endswith("feeds/training.py") for name, _ in unnoticed)


@pytest.mark.parametrize("manual", [None, "raw"])
def test_an_interrupt_while_a_step_is_noted_loses_and_repeats_nothing(tmp_path, manual):
    check_interrupts(tmp_path, ["trainer/resume/steps.py"], [0.5], manual)


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("files", "places", "resume_in"),
    [
        (ACCOUNTING, [0.3, 0.7], None),
        (["trainer/resume/"], [0], "schedulers"),
        (["trainer/resume/driver.py"], [0], "on_train_epoch_end"),
    ],
    ids=["fresh", "resumed_before_the_schedulers", "resumed_at_an_epochs_end"],
)
def test_an_interrupt_at_each_line_loses_and_repeats_nothing(tmp_path, files, places, resume_in):
    check_interrupts(tmp_path, files, places, resume_in=resume_in)
