"""A keyword spotter: two convolutions over log-mel features, then a GRU over time."""

from torch import Tensor, nn


class KeywordSpotter(nn.Module):
    def __init__(self, words: int = 4, mels: int = 32, width: int = 64) -> None:
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(1, 16, 3, stride=2, padding=1),
            nn.BatchNorm2d(16),
            nn.ReLU(),
            nn.Conv2d(16, 32, 3, stride=2, padding=1),
            nn.BatchNorm2d(32),
            nn.ReLU(),
        )
        self.gru = nn.GRU(32 * mels // 4, width, batch_first=True)
        self.head = nn.Linear(width, words)

    def forward(self, log_mel: Tensor) -> Tensor:  # [batch, frames, mels]
        x = self.features(log_mel.unsqueeze(1))  # [batch, channels, frames / 4, mels / 4]
        states, _ = self.gru(x.transpose(1, 2).flatten(2))
        return self.head(states[:, -1])
