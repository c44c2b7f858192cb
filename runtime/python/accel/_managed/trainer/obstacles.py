"""What keeps a Trainer script from the promise. Each function gives the reason, or None."""

import inspect
import sys
from typing import Any

from accel._managed import obstacles

_TRL_TRAINERS = "SFTTrainer", "DPOTrainer"
_NEED_OTHER_BATCHES = "GRPOTrainer", "RLOOTrainer", "KTOTrainer"
# A managed run has a loop of its own, and would pass over whatever these were changed to do.
_REPLACED = "_inner_training_loop", "_run_epoch", "_clip_grad_norm"
_CALLED = (
    "_evaluate", "_finalize_training", "_get_learning_rate", "_get_output_dir",
    "_init_training_state", "_load_optimizer_and_scheduler", "_load_scaler",
    "_maybe_log_save_evaluate", "_prepare_for_training", "_save_checkpoint", "_save_rng_state",
    "_track_num_input_tokens",
)  # fmt: skip
_ARGUMENTS = {
    "fsdp": "it uses FSDP",
    "deepspeed": "it uses DeepSpeed",
    "parallelism_config": "it uses a parallelism_config",
    "auto_find_batch_size": "auto_find_batch_size would change the batch with the memory at hand",
    "enable_jit_checkpoint": "enable_jit_checkpoint saves in mid-step, and accel has no need of it",
    "precompute_ref_log_probs": "precompute_ref_log_probs pads batches by the number of workers",
}
# These update inside the backward pass, swap the weights, or keep state that is no plain tensor.
_OPTIMIZERS = "lomo", "layerwise", "galore", "apollo", "schedule_free", "paged"


def in_arguments(args: Any) -> str | None:
    if found := obstacles.untested("transformers", "accelerate") or obstacles.in_environment():
        return found
    for name, why in _ARGUMENTS.items():
        if getattr(args, name, None):
            return why
    if getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
        return "batch_rebalance forms its batches by the number of workers"
    optimizer = getattr(args.optim, "value", args.optim)
    if any(word in optimizer for word in _OPTIMIZERS):
        return f"the optimizer {optimizer} does not make one plain update a step"
    return None


def in_class(kind: type) -> str | None:
    if found := obstacles.untested("transformers", "accelerate"):
        return found
    from_trl = [each.__name__ for each in kind.__mro__ if each.__module__.startswith("trl.")]
    if found := next((name for name in from_trl if name in _NEED_OTHER_BATCHES), None):
        return f"{found}'s loss needs the other workers' batches"
    if from_trl and from_trl[0] not in _TRL_TRAINERS:
        return f"of TRL's trainers accel knows {' and '.join(_TRL_TRAINERS)}, not {from_trl[0]}"
    found = obstacles.untested("trl") if from_trl else None
    if found := found or obstacles.missing(kind, "Trainer", (*_REPLACED, *_CALLED)):
        return found
    stock = sys.modules["transformers.trainer"].__file__
    for name in _REPLACED:
        code = getattr(inspect.getattr_static(kind, name), "__code__", None)
        if not code or code.co_filename != stock:
            return f"{kind.__name__} has its own {name}"
    return None


def in_trainer(trainer: Any) -> str | None:
    args, accelerator = trainer.args, trainer.accelerator
    if found := in_class(type(trainer)) or in_arguments(args):
        return found
    if found := next((name for name in _REPLACED if name in vars(trainer)), None):
        return f"its trainer has been given another {found}"
    if args.n_gpu > 1:
        return "it uses DataParallel; accel-launch would start one worker for each GPU"
    if args.device.type not in ("cpu", "cuda") or accelerator.mixed_precision == "fp8":
        return f"accel does not know {accelerator.mixed_precision} precision on {args.device.type}"
    if accelerator.split_batches:
        return "split_batches cuts each batch by the number of workers"
    return obstacles.in_model(trainer.model)
