"""Train the keyword spotter, and write its weights and samples: python train.py

To need no download, the four "words" are made here: a rising, a falling, a low and a high tone,
as log-mel features in noise. Put your own features in their place.
"""

import runpy
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

HERE, FRAMES, MELS = Path(__file__).parent, 32, 32
TONES = torch.tensor([[8, 24], [24, 8], [8, 8], [24, 24]])  # each word's first and last mel


def utterances(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    words = torch.randint(len(TONES), (count,))
    first, last = (TONES[words] + 2 * torch.randn(count, 2)).T[..., None]
    pitch = first + (last - first) * torch.linspace(0, 1, FRAMES)  # [count, frames]
    tone = torch.exp(-((torch.arange(MELS) - pitch[..., None]) ** 2) / 4)
    return 2 * tone + torch.randn(count, FRAMES, MELS), words


if __name__ == "__main__":
    torch.manual_seed(0)
    model = runpy.run_path(str(HERE / "models/kws.py"))["KeywordSpotter"]()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(100):
        log_mel, words = utterances(32)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(log_mel), words).backward()
        optimizer.step()
    (HERE / "data").mkdir(exist_ok=True)
    save_file(model.state_dict(), HERE / "data/kws.safetensors")
    np.savez(HERE / "data/samples.npz", log_mel=utterances(64)[0].numpy())
