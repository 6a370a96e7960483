"""A small recurrent policy: training it, scoring it, and letting it play."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from seqloader.client.acting.processor import Processor
from seqloader.client.streams import BatchSeqLoader
from seqloader.demo.game import FORWARD, MOVES, SIZE, Doors
from seqloader.demo.recording import FAR
from seqloader.progress import progress

CUE_AGE = "monitor/cue_age"
BATCHES = 600

State = tuple[Tensor, Tensor]

_WIDTH = 64
_VECTOR = 64 + 2  # the flips add two columns


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.eye = nn.Sequential(nn.Flatten(), nn.Linear(3 * 4 * 4, _WIDTH), nn.ReLU())
        self.lstm = nn.LSTM(_WIDTH, _WIDTH)
        # The head also sees the present, which leaves the LSTM free for the past.
        self.head = nn.Linear(2 * _WIDTH + _VECTOR, len(MOVES))
        # The cells start with memories of 1 to 50 steps, by their input and forget gates.
        spans = torch.linspace(1, FAR[-1], _WIDTH).log()
        self.lstm.get_parameter("bias_hh_l0").data[: 2 * _WIDTH] = torch.cat([-spans, spans])

    def get_zero_state(self, batch_size: int) -> State:
        return torch.zeros(1, batch_size, _WIDTH), torch.zeros(1, batch_size, _WIDTH)

    def forward(self, screen: Tensor, vector: Tensor, hidden: State) -> tuple[Tensor, State]:
        coarse = nn.functional.avg_pool2d(screen.flatten(0, 1), SIZE // 4)
        seen = self.eye((coarse - 32) / 128).unflatten(0, screen.shape[:2])
        remembered, hidden = self.lstm(seen, hidden)
        return self.head(torch.cat([remembered, seen, vector], dim=2)), hidden


@dataclass(frozen=True)
class Accuracy:
    """At the doors whose lamp was several chunks earlier."""

    doors: int
    carried: float
    reset: float


def train(policy: Policy, loader: BatchSeqLoader) -> None:
    assert loader.codebook
    weights = torch.ones(len(MOVES))
    weights[loader.codebook.encode(MOVES[FORWARD]).item()] = 0.02  # 19 steps in 20 just walk on
    optimizer = torch.optim.Adam(policy.parameters(), lr=1e-2)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, BATCHES)
    for _ in progress(range(BATCHES), "training", BATCHES):
        screen, vector, _, action, _, _, hidden = loader.get_batch()
        logits, hidden = policy(screen, vector, hidden)
        loader.put_back(hidden)
        loss = nn.functional.cross_entropy(logits.flatten(0, 1), action.flatten(), weights)
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
        optimizer.step()
        schedule.step()


@torch.no_grad()
def score(policy: Policy, loader: BatchSeqLoader) -> Accuracy:
    hits = []
    for batch in loader:
        carried, hidden = policy(batch.screen, batch.vector, batch.hidden)
        loader.put_back(hidden)
        reset, _ = policy(batch.screen, batch.vector, policy.get_zero_state(len(batch.stream)))
        right = torch.stack([carried, reset]).argmax(-1) == batch.action
        hits.append(right[:, batch.extras[CUE_AGE] >= FAR.start])
    every = torch.cat(hits, dim=1).double()
    return Accuracy(every.shape[1], *every.mean(dim=1).tolist())


@torch.no_grad()
def play(policy: Policy, processor: Processor, game: Doors) -> None:
    """Play to the end, or for twice the steps that the expert would need."""
    processor.reset()
    hidden = policy.get_zero_state(1)
    for _ in range(2 * sum(it.delay + 1 for it in game.rounds)):
        inputs = processor.observe(game.observe())
        logits, hidden = policy(inputs.screen, inputs.vector, hidden)
        game.step(processor.act(logits.argmax(-1)))
        if game.done:
            return
