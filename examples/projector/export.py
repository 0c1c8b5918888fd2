"""Exports SmolVLM's own connector as a projector: python -m examples.projector.export FOLDER"""

import sys

from examples.projector.smolvlm import SmolVlm, save_projector


def export(smol, folder):
    weight = smol.model.model.connector.modality_projection.proj.weight
    tokens = smol.processor.image_seq_len
    save_projector(folder, {"layers.0.weight": weight}, inputShape=[tokens, weight.shape[1]], tokensPerImage=tokens)


if __name__ == "__main__":
    export(SmolVlm(), sys.argv[1])
