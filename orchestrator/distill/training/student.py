"""Tunes a student by LoRA, and has it and its base answer the held-out examples."""

import gc
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, set_seed

from .answering import answers_of
from .chat import IGNORED, Chat
from .events import Refusal, is_first_process, read_lines, tell
from .progress import Checkpoints, Progress, last_checkpoint

Settings = Mapping[str, Any]
_TOKENS_AT_ONCE = 8192  # on a device; the rest of a batch is accumulated
_MEANINGS_KEPT = 64  # of the items under one code, whose words give its first embedding


def run(settings: Settings) -> None:
    out, work = Path(settings["out"]), Path(settings["work"])
    chat, codes = Chat(_tokenizer(settings)), json.loads((work / "codes.json").read_bytes())
    plain = Chat(_tokenizer(settings))
    chat.tokenizer.add_tokens(list(codes))
    context = getattr(
        AutoConfig.from_pretrained(settings["student"]).get_text_config(), "max_position_embeddings", None
    )
    limit = min(settings["max_tokens"], context or settings["max_tokens"])
    rows, held_out = ([_tokenized(chat, it, limit) for it in read_lines(work / name)] for name in settings["parts"])
    losses = _train(settings, chat.tokenizer, rows, codes, plain.tokenizer)
    if not is_first_process():
        return

    gc.collect()
    examples = list(read_lines(work / settings["parts"][1]))
    lengths = [sum(label != IGNORED for label in row["labels"]) for row in held_out]
    most = int(1.5 * max(lengths)) + 16
    prompts = [chat.prompt(it["messages"], it["options"]) for it in examples]
    taught = [plain.prompt(it["teachers_messages"], it["options"]) for it in examples]
    base = _loaded(settings["student"])
    # With the teacher's instruction, where that fits: its best chance.
    asked = [
        long if len(long) + most <= (context or limit) else plain.prompt(it["messages"], it["options"])
        for long, it in zip(taught, examples, strict=True)
    ]
    answers = {"base": answers_of(base, plain.tokenizer, asked, most, "Asking the base")}
    student = _as_saved(base, out, is_merged=settings["merge"])
    answers["student"] = answers_of(student, chat.tokenizer, prompts, most, "Asking the student")
    answers["teacher"] = [
        {"text": it["answer"], "input_tokens": len(prompt), "output_tokens": length}
        for it, prompt, length in zip(examples, taught, lengths, strict=True)
    ]
    measured = {"answers": answers, "losses": losses, "device": student.device.type, "answer_limit": most}
    (work / "measured.json").write_text(json.dumps(measured))


def _tokenizer(settings: Settings) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(settings["student"])
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    tokenizer.chat_template = settings["chat_template"] or tokenizer.chat_template
    return tokenizer


def _tokenized(chat: Chat, example: Mapping[str, Any], limit: int) -> dict[str, list[int]]:
    prompt = chat.prompt(example["messages"], example["options"])
    answer = chat.answer(example["messages"], example["options"], example["answer"])
    if (length := len(prompt) + len(answer)) > limit:
        fix = "shorten or remove it, or raise --max-tokens if the student's context allows"
        raise Refusal(
            f"{example['place']}: with its answer it has {length:,} tokens, and the limit is {limit:,}; {fix}"
        )
    return {"input_ids": prompt + answer, "labels": [IGNORED] * len(prompt) + answer}


def _has_bfloat16() -> bool:
    return bool(torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False))


def _loaded(folder: str | Path) -> Any:
    dtype = torch.bfloat16 if _has_bfloat16() else torch.float32
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(PartialState().device)


def _as_saved(base: Any, out: Path, *, is_merged: bool) -> Any:
    """From the files that will serve."""
    from peft import PeftModel

    return _loaded(out) if is_merged else PeftModel.from_pretrained(base, out).merge_and_unload()


def _train(
    settings: Settings, tokenizer: Any, rows: list[dict[str, list[int]]], codes: Mapping[str, list[str]], plain: Any
) -> list[tuple[int, float]]:
    from datasets import Dataset
    from peft import LoraConfig
    from trl import SFTConfig, SFTTrainer

    set_seed(settings["seed"])
    model, checkpoints = _loaded(settings["student"]), Path(settings["work"], "checkpoints")
    new = _add_embeddings(model, tokenizer, codes, plain) if codes else None
    each = -(-settings["batch_size"] // PartialState().num_processes)
    fitting = max(_TOKENS_AT_ONCE // max(len(row["input_ids"]) for row in rows), 1)
    at_once = next(size for size in range(min(each, fitting), 0, -1) if not each % size)
    arguments = SFTConfig(
        output_dir=str(checkpoints),
        num_train_epochs=settings["epochs"],
        learning_rate=settings["learning_rate"],
        lr_scheduler_type="cosine",
        warmup_steps=0.05,
        per_device_train_batch_size=at_once,
        gradient_accumulation_steps=each // at_once,
        train_sampling_strategy="group_by_length",
        max_length=None,
        bf16=_has_bfloat16(),
        gradient_checkpointing=torch.cuda.is_available(),
        ddp_find_unused_parameters=False,
        logging_steps=1,
        save_strategy="no",
        save_total_limit=2,
        report_to="none",
        disable_tqdm=True,
        seed=settings["seed"],
    )
    rank = settings["rank"]
    lora = LoraConfig(
        "CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear", trainable_token_indices=new
    )
    trainer = SFTTrainer(
        model,
        arguments,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        peft_config=lora,
        callbacks=[Progress("Training"), Checkpoints()],
    )
    if last := last_checkpoint(checkpoints):
        tell(news=f"Going on from step {last.name.rpartition('-')[2]}")
    trainer.train(resume_from_checkpoint=last and str(last))
    if is_first_process():
        _save(trainer.model, tokenizer, settings)
    return [(entry["step"], entry["loss"]) for entry in trainer.state.log_history if "loss" in entry]


def _add_embeddings(model: Any, tokenizer: Any, codes: Mapping[str, list[str]], plain: Any) -> list[int]:
    """Each begins as the mean of its items' words, so the student has an idea even of codes that no example has."""
    if len(tokenizer) > model.get_input_embeddings().num_embeddings:
        model.resize_token_embeddings(len(tokenizer), pad_to_multiple_of=64)
    # TRL cannot train an output layer's rows, which a tied one would share with the codes.
    head = model.get_output_embeddings()
    head.weight, model.config.tie_word_embeddings = torch.nn.Parameter(head.weight.detach().clone()), False
    embeddings, ids = model.get_input_embeddings().weight, tokenizer.convert_tokens_to_ids(list(codes))
    with torch.no_grad():
        known = embeddings[: len(plain)].float()
        centre = known.mean(0)
        spread = (known - centre).norm(dim=1).median()
        for token, texts in zip(ids, codes.values(), strict=True):
            words = plain.encode(" ".join(texts[:_MEANINGS_KEPT]), add_special_tokens=False)
            direction = known[words].mean(0) - centre if words else torch.randn_like(centre)
            embeddings[token] = centre + spread * direction / direction.norm()
    return list(ids)


def _save(model: Any, tokenizer: Any, settings: Settings) -> None:
    if settings["merge"]:
        model.merge_and_unload().save_pretrained(settings["out"])
        tokenizer.save_pretrained(settings["out"])
        return
    model.peft_config["default"].base_model_name_or_path = settings["source"]
    model.save_pretrained(settings["out"], save_embedding_layers=False)
