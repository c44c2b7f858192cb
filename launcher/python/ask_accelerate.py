"""Tells the launcher what `accelerate launch` would do with the flags that this script is given.

It runs Accelerate's own command up to the point where that would start the workers. The answer is a
list of NAME=VALUE on stdout, between NUL bytes, and the last is "end=". A name is a setting,
"env.VARIABLE", "warning", "error", or "gpus" if the file asks for those. A setting with no value is
to be unset.
"""

import argparse
import copy
import importlib.util
import logging
import os
import sys
import warnings
from typing import Any, NoReturn
from unittest import mock

Answer = list[tuple[str, object]]

# The launcher chooses the first three. The others would pin all of a machine's workers to one core.
NOT_TAKEN = {"MASTER_ADDR", "MASTER_PORT", "CUDA_VISIBLE_DEVICES", "KMP_AFFINITY", "KMP_BLOCKTIME"}


class RefusalError(Exception):
    pass


def refuse(message: str) -> NoReturn:
    raise RefusalError(message)


def refuse_the_cloud(*_: object) -> NoReturn:
    refuse("accel-launch does not start TPU or SageMaker jobs")


def was_typed(args: argparse.Namespace, name: str) -> bool:
    return name in getattr(args, "nondefault", ())


def on_one_machine(args: argparse.Namespace) -> argparse.Namespace:
    """For several, Accelerate would try their port, call mpirun, or write .deepspeed_env."""
    local = copy.copy(args)
    local.num_machines, local.main_process_port, local.mpirun_hostfile = 1, 0, None
    return local


def follow_command(launch: Any, args: argparse.Namespace) -> tuple[dict[str, str], bool]:
    """Returns the workers' environment, and whether torchrun would start them. Completes `args`."""
    found = []

    def through_torchrun(launcher: Any) -> Any:
        return lambda args: launcher(on_one_machine(args))

    def directly(args: argparse.Namespace) -> None:
        found.append((launch.prepare_simple_launcher_cmd_env(on_one_machine(args))[1], False))

    with (
        mock.patch("torch.distributed.run.run", lambda _: found.append((dict(os.environ), True))),
        mock.patch.multiple(
            launch,
            default_config_file="",
            simple_launcher=directly,
            multi_gpu_launcher=through_torchrun(launch.multi_gpu_launcher),
            deepspeed_launcher=through_torchrun(launch.deepspeed_launcher),
            tpu_launcher=refuse_the_cloud,
            tpu_pod_launcher=refuse_the_cloud,
            sagemaker_launcher=refuse_the_cloud,
        ),
    ):
        launch.launch_command(args)
    return found[0]


def changes(before: dict[str, str], after: dict[str, str]) -> Answer:
    # Accelerate repeats every inherited name in capitals, by accident.
    inherited = {(name.upper(), value) for name, value in before.items()} | set(before.items())
    # This one goes without saying, and would keep CPU workers from finding each other.
    if "ACCELERATE_USE_CPU" not in before:
        inherited.add(("ACCELERATE_USE_CPU", "False"))
    return [
        (f"env.{name}", value)
        for name, value in after.items()
        if name not in NOT_TAKEN and (name, value) not in inherited
    ]


def host_file(args: argparse.Namespace) -> str | None:
    """The file by which `accelerate launch` would reach the other machines itself."""
    by_hand = args.deepspeed_multinode_launcher in ("standard", "nossh")
    if not args.use_deepspeed or args.num_machines == 1 or by_hand:
        return None if args.use_deepspeed or args.use_fsdp else args.mpirun_hostfile
    return str(args.deepspeed_hostfile) if args.deepspeed_hostfile else None


def machines(args: argparse.Namespace) -> Answer:
    from accelerate.utils import is_port_in_use

    answer: Answer = [("cluster.nodes", args.num_machines)]
    port = args.main_process_port
    if hosts := host_file(args):
        return [*answer, ("cluster.hosts", os.path.join(".", hosts))]
    if args.num_machines == 1:
        # Accelerate moves to a free port too.
        return [
            *answer,
            ("launch.master_port", "auto" if not port or is_port_in_use(port) else port),
        ]
    if args.main_process_ip:
        answer += [("launch.master_addr", args.main_process_ip)]
        answer += [("cluster.rendezvous", ""), ("cluster.hosts", "")]
    if port:
        answer.append(("launch.master_port", port))
    # A file that all machines share says 0 on each, and Slurm or mpirun knows better.
    is_placed = "SLURM_JOB_ID" in os.environ or "OMPI_COMM_WORLD_SIZE" in os.environ
    is_ranked = args.rdzv_backend == "static" and (
        args.machine_rank or was_typed(args, "machine_rank") or not is_placed
    )
    return [*answer, ("cluster.node_rank", args.machine_rank if is_ranked else "auto")]


def layout(args: argparse.Namespace, kind: str, has_count: bool, uses_torchrun: bool) -> Answer:
    """What a configuration file of this distributed_type says about where the workers run."""
    answer: Answer = []
    if not uses_torchrun and (args.cpu or args.use_cpu or kind == "MULTI_CPU"):
        answer.append(("launch.gpus", "none"))
    elif args.gpu_ids != "all":
        answer.append(("launch.gpus", args.gpu_ids))
    if uses_torchrun:
        answer.append(("gpus", ""))
    elif kind != "MULTI_CPU":
        if has_count and args.num_processes > 1:
            text = f"starting 1 process, not {args.num_processes}, as Accelerate does for"
            why = "--cpu" if args.cpu else f"distributed_type {kind}"
            answer.append(("warning", f"{text} {why} with {args.config_file}"))
        return [*answer, ("launch.workers", 1), ("cluster.nodes", 1)]
    if has_count:
        answer.append(("launch.workers", args.num_processes))
    return answer + machines(args)


def check_deepspeed_flags(args: argparse.Namespace) -> Answer:
    for name in ("deepspeed_inclusion_filter", "deepspeed_exclusion_filter"):
        if args.use_deepspeed and args.num_machines > 1 and getattr(args, name):
            refuse(f"{name} is not supported; choose machines with --hosts and GPUs with --gpus")
    return [
        ("warning", f"--{name} does nothing without DeepSpeed, as under `accelerate launch`")
        for name in ("gradient_accumulation_steps", "gradient_clipping")
        if not args.use_deepspeed and was_typed(args, name)
    ]


def ask(words: list[str]) -> Answer:
    if not importlib.util.find_spec("accelerate"):
        refuse(f"it needs Accelerate, which {sys.executable} lacks")
    # Otherwise Accelerate divides the cores among CPU workers, and the bits follow their number.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    before = dict(os.environ)
    from accelerate.commands import launch

    parser = launch.launch_command_parser()
    with mock.patch.object(parser, "error", refuse):
        args = parser.parse_args([*words, "program"])
    file = launch.load_config_from_file(args.config_file) if args.config_file else None
    has_count = args.num_processes is not None or getattr(file, "num_processes", -1) != -1
    if not has_count:
        args.num_processes = 2  # which Accelerate insists on, while we have a default of our own

    environment, uses_torchrun = follow_command(launch, args)
    answer = changes(before, environment) + check_deepspeed_flags(args)
    answer.append(("launch.rank_variables", "always" if uses_torchrun else "several"))
    if file:
        kind = file.distributed_type.value if file.distributed_type else "NO"  # YAML's bare NO
        answer += layout(args, kind, has_count, uses_torchrun)
    elif hosts := host_file(args):
        answer.append(("cluster.hosts", os.path.join(".", hosts)))
    return answer


def main() -> None:
    # What the libraries say as they are imported is not the answer, and the workers will repeat it.
    out = os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    logging.disable(logging.CRITICAL)
    warnings.simplefilter("ignore")
    try:
        answer = ask(sys.argv[1:])
    except RefusalError as refusal:
        answer = [("error", refusal)]
    except Exception as error:
        answer = [("error", f"Accelerate says: {type(error).__name__}: {error}")]
    with out:
        out.write(os.fsencode("".join(f"\0{name}={value}" for name, value in answer) + "\0end=\0"))
    # Unloading PyTorch would keep the job waiting for most of a second.
    os._exit(0)


if __name__ == "__main__":
    main()
