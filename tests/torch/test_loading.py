"""What accel.load and transformers make of a run's checkpoints."""

import json

from e2e.saved_runs import digests, resumes


def test_from_pretrained_loads_a_single_file_and_parts_with_tied_weights(python, tmp_path):
    text = """
        from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

        for folder, width in {"single": 16, "parts": 24576}.items():
            in_folder(folder)
            config = LlamaConfig(vocab_size=32, hidden_size=32, intermediate_size=width,
                num_hidden_layers=1, num_attention_heads=2, tie_word_embeddings=True,
                dtype="bfloat16")  # as after loading in that type, and then model.float()
            model = LlamaForCausalLM(config).float()
            model.model.layers[0].mlp.requires_grad_(False)
            before = digest(model)
            with accel.Run(model, sgd(model), torch.arange(32).view(8, 4), micro_batch=2) as run:
                for step in run:
                    for ids in step:
                        step.backward(model(ids, labels=ids).loss)
                    step.update()
            loaded, report = AutoModelForCausalLM.from_pretrained(
                f"{folder}/checkpoints/latest", output_loading_info=True)
            assert not any(report.values()), report
            assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
            assert loaded.config.architectures == ["LlamaForCausalLM"]
            accel.load(other := LlamaForCausalLM(config).float(), folder)
            assert digest(loaded) == digest(other) == digest(model) != before

        from peft import LoraConfig, get_peft_model, inject_adapter_in_model
        from accel._state.pretrained import config_of

        adapter = LoraConfig(target_modules=["q_proj"])
        assert config_of(torch.compile(model)) == config_of(model) != ""
        assert config_of(get_peft_model(model, adapter)) == ""
        assert config_of(inject_adapter_in_model(adapter, other)) == ""
    """
    python(text).finish()
    for folder, is_single in {"single": True, "parts": False}.items():
        manifest = json.loads((tmp_path / folder / "checkpoints/latest/manifest.json").read_text())
        assert ("model.safetensors" in manifest["files"]) == is_single
        assert ("model.safetensors.index.json" in manifest["files"]) != is_single


def test_a_frozen_teacher_that_changes_is_saved_as_it_is(python):
    text = """
        student, teacher = nn.Linear(4, 1), nn.Linear(4, 1).requires_grad_(False)
        teacher.table = nn.Parameter(torch.zeros(9 << 18), requires_grad=False)
        model = nn.ModuleDict({"student": student, "teacher": teacher})
        with accel.Run(model, sgd(student), rows(40), micro_batch=2, global_batch=4) as run:
            for step in run:
                die_once(run, step, KILL)
                for x, y in step:
                    step.backward(mse_loss(student(x), y + teacher(x) + teacher.table[54321]))
                step.update()
                if step.number > 4:  # until then it has looked constant
                    teacher.weight.data.lerp_(student.weight.data, 0.5)
                    teacher.table.data[54321] += 1
        done(run, model)
        loaded = copy.deepcopy(model)
        loaded.teacher.table.zero_()
        accel.load(loaded, run.folder)
        assert digest(loaded) == digest(model)
    """
    alone = python(text.replace("KILL", "0"))
    job = python(text.replace("KILL", "8"), n=1, checkpoint__every_steps=1)
    assert digests(job) == digests(alone)
    assert resumes(job) in ([6], [7])  # the kill may overtake the save of step 7


def test_the_newest_checkpoint_is_found_without_the_link(python):
    text = """
        import shutil

        model, latest = nn.Linear(4, 1), Path("run/checkpoints/latest")

        def go(steps, score):
            with accel.Run(model, sgd(model), rows(40), micro_batch=2, steps=steps,
                settings={"checkpoint.every_steps": 1}) as run:
                train(run, model)
                latest.unlink()
                run.save_best(score)

        def loads(path):
            accel.load(loaded := nn.Linear(4, 1), path)
            return digest(loaded)

        in_folder("run")
        go(9, score=1)
        best = digest(model)
        go(10, score=2)  # its checkpoint has no record of the earlier score
        assert loads("run/checkpoints/best") == best != digest(model)

        for target in (None, "step-9", "step-11"):
            latest.unlink(missing_ok=True)
            if target:
                latest.symlink_to(target)
            assert loads("run") == loads(latest) == digest(model)
        Path("run/checkpoints/step-8/manifest.json").write_text("{")
        assert loads("run") == digest(model)
        Path("run/checkpoints/step-10/manifest.json").write_text("{")
        with raises(accel.Error, "step-10 is damaged"):
            loads("run")
        for each in Path("run/checkpoints").glob("step-*"):
            shutil.rmtree(each)
        with raises(accel.Error, "run holds no checkpoint"):
            loads("run")
    """
    python(text).finish()
