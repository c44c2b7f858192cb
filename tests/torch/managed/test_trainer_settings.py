"""TrainingArguments are defaults, and what cannot keep the promise is named before it trains."""

import json
import re

import pytest

from e2e.saved_runs import digests
from harness import json_lines


def test_settings_override_the_arguments_and_a_second_train_is_refused(managed, tmp_path):
    job = managed(
        """
        import copy
        from tiny import *
        class Counts(TrainerCallback):
            steps = 0
            def on_step_end(self, *_, **__):
                self.steps += 1
        class Averages(TrainerCallback):
            def on_train_begin(self, *_, model, **__):
                self.model, self.average = model, copy.deepcopy(model)
            def on_step_end(self, *_, model, **__):
                for old, new in zip(self.average.parameters(), model.parameters()):
                    old.data.lerp_(new.data, 0.5)
        class Harmless(TrainerCallback):
            def on_train_begin(self, *_, model, **__):
                self.model, self.trainer = model, trainer
        parts = {"callbacks": [Counts(), Averages(), Harmless()]}
        class Twice(Trainer):  # its first pass must not be taken for the micro-batch's last
            def compute_loss(self, model, *arguments, **options):
                self.accelerator.backward(model.lm_head.weight.square().mean())
                return super().compute_loss(model, *arguments, **options)
        trainer = language_trainer(
            Twice, max_steps=99, logging_steps=1, report_to="tensorboard", parts=parts
        )
        trainer.train()
        report(trainer)
        trainer.train()
        """,
        n=1,
        training__dealing="rounds",
        training__micro_batch=3,
        training__global_batch=12,
        training__epochs=2,
        scheduler__learning_rate=0.5,
        scheduler__kind="cosine",
    ).finish(1)
    lines = json_lines(tmp_path / "run/run/metrics.jsonl")
    assert [line["samples"] for line in lines] == [12, 11, 12, 11]
    rates = [0, 0.25, 0.5, 0.25]  # the warm-up of 2 is still the script's
    assert [line["lr"] for line in lines] == pytest.approx(rates)
    assert [entry["learning_rate"] for entry in managed.history("run")[:-1]] == pytest.approx(rates)
    events = (tmp_path / "run/out").rglob("events.out.tfevents.*")
    assert sum(each.read_bytes().count(b"train/learning_rate") for each in events) == 4
    unsaved = re.findall(r"(\S+) changes, but is not saved", job.err)
    assert unsaved == ["Counts.steps", "Averages.average"]
    assert "this is a second train()" in job.err


def test_a_loss_that_needs_other_ranks_is_refused_but_callbacks_have_the_whole_group(managed):
    job = managed(
        """
        from tiny import *
        import torch.distributed as dist

        class Collectives(TrainerCallback):
            def on_log(self, args, state, control, **_):
                own, top = torch.tensor([RANK + 1.0]), torch.tensor(RANK)
                names, joined, sent = [None, None], torch.empty(2), [f"from {RANK}"]
                dist.all_gather_into_tensor(joined, own)
                dist.all_reduce(own)
                dist.all_reduce(top, dist.ReduceOp.MAX)
                dist.all_gather_object(names, "ab"[RANK])
                dist.broadcast_object_list(sent, 1)
                gloo = torch.ones(())
                dist.all_reduce(gloo, group=dist.new_group(backend="gloo"))
                gathered = trainer.accelerator.gather(torch.tensor(RANK)).tolist()
                print(dist.get_backend(), args.world_size, own.item(), top.item(), names, sent,
                      joined.tolist(), gloo.item(), gathered)

        class Contrastive(Trainer):
            def compute_loss(self, model, inputs, **options):
                loss = super().compute_loss(model, inputs, **options)
                assert self.accelerator.gather(loss[None]).shape == (1,)
                if self.state.global_step == 2:
                    dist.all_reduce(loss.detach())
                return loss

        trainer = language_trainer(Contrastive, parts={"callbacks": [Collectives()]})
        trainer.train()
        """,
        supervisor__max_restarts=0,
    ).finish(1)
    assert job.out.count("accel 2 3.0 1 ['a', 'b'] ['from 1'] [1.0, 2.0] 2.0 [0, 1]") == 2
    assert "accelerator.gather gives only that micro-batch's values" in job.err
    assert "torch.distributed.all_reduce was called in a micro-batch" in job.err


def test_auto_find_batch_size_is_only_watched_and_has_stock_bits(managed):
    script = """
        from tiny import *
        early = TrainingArguments(**USUAL)  # which gets our group, until it turns out not to suit
        trainer = language_trainer(max_steps=3, auto_find_batch_size=True)
        trainer.train()
        report(trainer)
        print("backend", torch.distributed.get_backend())
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
        """
    job, stock = managed(script), managed(script, name="stock", launch__managed="off")
    assert digests(job) == digests(stock)
    assert "managed: only watched, because auto_find_batch_size" in job.err
    assert "backend gloo" in job.out
    assert "managed:" not in stock.err


def test_every_obstacle_is_named_and_the_tested_versions_are_the_ends(either):
    job = either(
        """
        import copy, datasets, importlib, peft, trl
        from tiny import *
        from accel._managed import obstacles as common
        from accel._managed.trainer import obstacles

        class OwnLoop(Trainer):
            def _run_epoch(self): ...

        class Tuned(trl.SFTTrainer): ...

        def with_arguments(**changes):
            changed = copy.copy(trainer.args)
            vars(changed).update(changes)
            return obstacles.in_arguments(changed)

        trainer = language_trainer()
        kinds = trl.GRPOTrainer, trl.KTOTrainer, trl.RewardTrainer, OwnLoop
        found = [obstacles.in_class(kind) for kind in kinds]
        found += [with_arguments(fsdp="full_shard"), with_arguments(deepspeed="a.json")]
        found.append(with_arguments(optim="lomo"))
        found.append(common.in_model(torch.nn.SyncBatchNorm(2)))
        allowed = [obstacles.in_trainer(trainer), obstacles.in_class(Tuned)]
        versions = {name: importlib.import_module(name).__version__ for name in common.TESTED}
        importlib.import_module("transformers").__version__ = "6.0.0"
        print(json.dumps([found, allowed, obstacles.in_trainer(trainer), versions, common.TESTED]))
        """,
        n=1,
    ).finish()
    found, allowed, untested, versions, tested = json.loads(job.out[job.out.index("[[") :])
    words = "GRPO", "KTO", "Reward", "_run_epoch", "FSDP", "DeepSpeed", "lomo", "SyncBatchNorm"
    assert all(word in reason for word, reason in zip(words, found, strict=True)), found
    assert allowed == [None, None]
    assert "transformers 6.0.0 is untested" in untested
    end = either.end == "newest"
    for name, version in versions.items():
        assert list(map(int, version.split(".")[:2])) == tested[name][end]


def test_the_metrics_take_what_they_can_of_trainers_logs_down_to_the_last(managed, tmp_path):
    script = """
        from tiny import *

        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                return iter(tokenized(16))

        class Many(TrainerCallback):
            def on_step_end(self, args, state, control, **_):
                own = {f"rank{RANK}/{i}": i for i in range(200)}
                trainer.log({"x" * 64: 1, "words": "text", **own})

            # The stream shows its end only in a third step, which this gives up.
            def on_epoch_end(self, args, state, control, **_):
                trainer.log({"last": 7})
                control.should_training_stop = True

        trainer = language_trainer(data=Stream(), max_steps=9, parts={"callbacks": [Many()]})
        trainer.train()
    """
    said = managed(script).finish().err
    assert said.count("leaves out names of over 63 bytes") == 1
    assert said.count("keeps only 256 of the values") == 1
    *steps, last = json_lines(tmp_path / "run/run/metrics.jsonl")
    assert [len(line["user"]) for line in steps] == [256, 256]
    assert all(name.startswith("rank") for name in steps[0]["user"])
    assert last == {"step": 2, "after_loop": True, "user": {"last": 7}}
