"""The way into Accelerate. An Accelerator is taken over, or not, at its first prepare()."""

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from accel._managed import group, obstacles
from accel._managed.job import Level, job
from accel._managed.loops import gathering, scheduler
from accel._managed.loops.loader import DealtLoader
from accel._managed.loops.replica import prepare_model
from accel._managed.loops.saving import States
from accel._managed.loops.training import Training
from accel._managed.patching import wrap
from accel._managed.watched import watch

_PREPARING = "prepare", "prepare_model", "prepare_data_loader", "prepare_scheduler"
_PRIVATE = "_do_sync", "_dataloaders", "_models", "_optimizers", "_save_model_state_pre_hook"

_training: Training | None = None


def _obstacle(accelerator: Any, objects: tuple[Any, ...]) -> str | None:
    found = obstacles.untested("accelerate") or obstacles.in_environment()
    if found := found or obstacles.missing(accelerator, "Accelerator", _PRIVATE):
        return found
    kind, loaders = accelerator.distributed_type.value, accelerator.dataloader_config
    if kind not in ("NO", "MULTI_CPU", "MULTI_GPU") or accelerator.device.type not in (
        "cpu",
        "cuda",
    ):
        return f"it uses {kind} on {accelerator.device.type}"
    unusual = {
        "a parallelism_config": accelerator.parallelism_config,
        "fp8": accelerator.mixed_precision == "fp8",
        "split_batches": loaders.split_batches,
        "dispatch_batches": loaders.dispatch_batches,
        "even_batches=False": not loaders.even_batches,
        "use_stateful_dataloader": loaders.use_stateful_dataloader,
        "sync_with_dataloader=False": not accelerator.gradient_state.sync_with_dataloader,
    }
    if found := next((name for name, is_used in unusual.items() if is_used), None):
        return f"its Accelerator uses {found}"
    models = (each for each in objects if isinstance(each, nn.Module))
    return next(filter(None, map(obstacles.in_model, models)), None)


def _take_over(accelerator: Any, training: Training) -> None:
    states = States(accelerator, training)
    wrap(accelerator, "prepare_model", lambda *a, **k: prepare_model(training, *a, **k))
    wrap(accelerator, "prepare_data_loader", lambda _, *a, **k: training.deal(accelerator, *a, **k))
    wrap(
        accelerator, "prepare_scheduler", lambda stock, each: scheduler.pace(stock(each), training)
    )
    wrap(accelerator, "_do_sync", lambda _: training.begin_iteration(accelerator))
    wrap(accelerator, "backward", lambda _, loss, **k: training.backward(accelerator, loss, **k))
    wrap(
        accelerator, "gather_for_metrics", lambda *a, **k: gathering.for_metrics(training, *a, **k)
    )
    wrap(accelerator, "save_state", states.save)
    wrap(accelerator, "load_state", states.load)


def _decide(accelerator: Any, objects: tuple[Any, ...]) -> None:
    global _training
    if job.has_own_run or job.level in (Level.TRAINER, Level.WATCHED):
        return
    if not _training and (why := _obstacle(accelerator, objects)):
        watch(why)
        return
    if not _training:
        group.give_back()
        _training = Training(accelerator.device)
        gathering.install(_training)
    _take_over(accelerator, _training)


def _make_accelerator(make: Callable[..., None], accelerator: Any, *rest: Any, **more: Any) -> None:
    make(accelerator, *rest, **more)
    if job.is_building_trainer:
        return

    def prepare_first(stock: Callable[..., Any], *objects: Any, **options: Any) -> Any:
        for name in _PREPARING:
            vars(accelerator).pop(name, None)
        _decide(accelerator, (*objects, *options.values()))
        return getattr(accelerator, stock.__name__)(*objects, **options)

    for name in _PREPARING:
        wrap(accelerator, name, prepare_first)


def _skip(stock: Callable[..., Any], dataloader: Any, num_batches: int = 0) -> Any:
    if isinstance(dataloader, DealtLoader):
        return dataloader.skipping(num_batches)
    return stock(dataloader, num_batches)


def hook_accelerate(module: Any) -> None:
    wrap(module.Accelerator, "__init__", _make_accelerator)
    # Accelerate's own modules have imported this function by name, and so may the script.
    stock = module.skip_first_batches
    wrap(module, "skip_first_batches", _skip)
    for each in list(sys.modules.values()):
        if getattr(each, "__dict__", {}).get("skip_first_batches") is stock:
            vars(each)["skip_first_batches"] = module.skip_first_batches
