"""Fits a projector from one vector per picture to one visual token: python -m examples.projector.fit FOLDER

It first finds, for each colour, a token from which the frozen model names that colour. A ridge regression then maps
pictures' vectors to those tokens. It knows these colours and this question, and nothing else.
"""

import sys

import torch

from examples.projector.smolvlm import SmolVlm, save_projector
from orchestrator.traffic.pictures import COLOURS, QUESTION, picture

STEPS, PICTURES, RIDGE = 30, 200, 1.0
COUNTS = (1, 10, 1)  # of images in a prompt, so that the tokens work alone and in a row


def colour_tokens(smol):
    tokenizer, embed = smol.processor.tokenizer, smol.model.get_input_embeddings()
    message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}
    before, after = (
        embed(torch.tensor(tokenizer.encode(text, add_special_tokens=False))).expand(len(COLOURS), -1, -1)
        for text in smol.processor.apply_chat_template([message], add_generation_prompt=True).split("<image>")
    )
    answers = torch.tensor([tokenizer.encode(f" {colour.title()}", add_special_tokens=False)[0] for colour in COLOURS])
    tokens = embed(answers).clone().requires_grad_()
    optimizer = torch.optim.Adam([tokens], lr=0.02)
    for step in range(STEPS):
        # The noise leaves room for the regression's errors.
        images = tokens[:, None] + 0.03 * torch.randn(len(COLOURS), COUNTS[step % len(COUNTS)], tokens.shape[1])
        hidden = smol.model.model.text_model(inputs_embeds=torch.cat([before, images, after], 1)).last_hidden_state
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(smol.model.lm_head(hidden[:, -1]), answers).backward()
        optimizer.step()
    return tokens.detach()


def fit(smol, folder):
    torch.manual_seed(0)
    labels = [seed % len(COLOURS) for seed in range(PICTURES)]
    vectors = smol.compact_embeddings([picture(seed, list(COLOURS)[label]) for seed, label in enumerate(labels)])
    targets = colour_tokens(smol)[labels]
    x, y = vectors - vectors.mean(0), targets - targets.mean(0)
    weight = torch.linalg.solve(x.T @ x + RIDGE * torch.eye(x.shape[1]), x.T @ y).T
    tensors = {"layers.0.weight": weight, "layers.0.bias": targets.mean(0) - weight @ vectors.mean(0)}
    save_projector(folder, tensors, inputShape=[x.shape[1]], tokensPerImage=1, markers=False)


if __name__ == "__main__":
    fit(SmolVlm(), sys.argv[1])
