"""Run by the engine's Python: makes the projectors, embeddings and tiny model that the vision tests use."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import (
    AutoTokenizer,
    Qwen2VLConfig,
    Qwen2VLForConditionalGeneration,
    Qwen2VLImageProcessor,
    Qwen2VLProcessor,
    Qwen2VLVideoProcessor,
)

from examples.projector.export import export
from examples.projector.fit import fit
from examples.projector.smolvlm import SmolVlm, save_projector
from orchestrator.traffic.pictures import COLOURS, QUESTION, picture

UNSEEN = 10_000  # the first seed; fitting uses those below
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{% if m['content'] is string %}{{ m['content'] }}{% else %}"
    "{% for p in m['content'] %}{% if p['type'] == 'text' %}{{ p['text'] }}{% else %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% endif %}{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n"
)


def smolvlm(folder, *words):
    """Embeddings of unseen pictures, whose colours take turns. Full ones are slow, so only those named are made."""
    smol, indexes = SmolVlm(), [int(word) for word in words if word.isdecimal()]
    export(smol, folder / "full")
    pictures = [picture(UNSEEN + index, list(COLOURS)[index % len(COLOURS)]) for index in range(1000)]
    made = smol.full_embeddings([pictures[index] for index in indexes]).half().numpy()
    full = np.zeros((max(indexes) + 1, *made.shape[1:]), np.float16)
    full[indexes] = made
    np.save(folder / "full.npy", full)
    if "--compact" in words:
        fit(smol, folder / "compact")
        np.save(folder / "compact.npy", smol.compact_embeddings(pictures).numpy())


def qwen(folder):
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    specials = {
        "vision_start": "<|vision_start|>",
        "vision_end": "<|vision_end|>",
        "image": "<|image_pad|>",
        "video": "<|video_pad|>",
    }
    tokenizer.add_tokens(list(specials.values()), special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    rope = {"rope_type": "default", "rope_theta": 10_000.0, "mrope_section": [8, 12, 12]}
    text = {
        "vocab_size": len(tokenizer), "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2,
        "num_attention_heads": 2, "num_key_value_heads": 2, "rope_parameters": rope, "initializer_range": 0.1,
        "bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id,
    }  # fmt: skip
    vision = {"depth": 2, "embed_dim": 128, "num_heads": 2, "hidden_size": 128}
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(token) for name, token in specials.items()}
    torch.manual_seed(0)
    model = Qwen2VLForConditionalGeneration(Qwen2VLConfig(text_config=text, vision_config=vision, **ids)).eval()
    images = Qwen2VLImageProcessor(min_pixels=56 * 56, max_pixels=896 * 896)
    processor = Qwen2VLProcessor(images, tokenizer, Qwen2VLVideoProcessor(), chat_template=TEMPLATE)
    for part in (model, processor):
        part.save_pretrained(folder / "model")
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
    inputs = processor(
        text=[processor.apply_chat_template([message])], images=[picture(UNSEEN, "red")], return_tensors="pt"
    )
    with torch.no_grad():
        answer = model.generate(
            **inputs, max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        (tokens,) = model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output
    (folder / "logprobs.json").write_text(
        json.dumps([logits[0].log_softmax(-1).max().item() for logits in answer.logits])
    )
    np.save(folder / "tokens.npy", tokens.numpy())
    save_projector(
        folder / "same", {"layers.0.weight": torch.eye(128)}, inputShape=list(tokens.shape), tokensPerImage=len(tokens)
    )


if __name__ == "__main__":
    {"smolvlm": smolvlm, "qwen": qwen}[sys.argv[1]](Path(sys.argv[2]), *sys.argv[3:])
