"""A small GPT that learns to spell Python from the standard library.

It is ordinary single-process PyTorch, and knows nothing of ranks or of dmon:

    python examples/train_gpt.py                        # one process
    python -m harness --nproc 2 examples/train_gpt.py   # two ranks, logged to logs/
"""

import argparse
import math
import sysconfig
from itertools import chain, repeat
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset

VOCABULARY = 128
CONTEXT = 64


class Windows(Dataset[tuple[Tensor, Tensor]]):
    """Stretches of text, each with the same stretch one character on."""

    def __init__(self, text: Tensor) -> None:
        self.text = text

    def __len__(self) -> int:
        return (len(self.text) - 1) // CONTEXT

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        window = self.text[index * CONTEXT : (index + 1) * CONTEXT + 1].long()
        return window[:-1], window[1:]


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        x = torch.add(x, self.mix(attended))
        return torch.add(x, self.mlp(self.mlp_norm(x)))


class GPT(nn.Module):
    def __init__(self, width: int = 64, heads: int = 4, layers: int = 2) -> None:
        super().__init__()
        self.characters, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*(Block(width, heads) for _ in range(layers)), nn.LayerNorm(width))
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, text: Tensor, following: Tensor) -> Tensor:
        """The loss of predicting each following character."""
        x = self.characters(text) + self.positions(torch.arange(text.shape[1], device=text.device))
        return F.cross_entropy(self.head(self.blocks(x)).flatten(0, 1), following.flatten())


def load_text() -> tuple[Windows, Windows]:
    """Text to train on, and text to evaluate on."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = b"".join(file.read_bytes() for file in files)
    text = torch.frombuffer(bytearray(source), dtype=torch.uint8).clamp(max=VOCABULARY - 1)
    held_out = 64 * CONTEXT + 1
    return Windows(text[held_out:]), Windows(text[:held_out])


@torch.no_grad()
def evaluate(model: GPT, loader: DataLoader[tuple[Tensor, Tensor]], device: str) -> float:
    model.eval()
    losses = [model(text.to(device), following.to(device)).item() for text, following in loader]
    model.train()
    return float(sum(losses) / len(losses))


def warm_up_then_cosine(step: int, steps: int) -> float:
    return min((step + 1) / 20, 0.55 + 0.45 * math.cos(math.pi * step / steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--lr", type=float, default=4e-3)
    parser.add_argument("--eval-every", type=int, default=100)
    parser.add_argument("--save", type=Path, help="where to save the weights after each evaluation")
    args = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    training, held_out = load_text()
    loader = DataLoader(training, batch_size=args.batch_size, shuffle=True, drop_last=True)
    eval_loader = DataLoader(held_out, batch_size=32)
    model = GPT().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: warm_up_then_cosine(step, args.steps)
    )

    batches = chain.from_iterable(repeat(loader))
    for step in range(1, args.steps + 1):
        text, following = next(batches)
        loss = model(text.to(device), following.to(device))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 10 == 0:
            print(f"step {step}  loss {loss.item():.4f}")
        if step % args.eval_every == 0:
            print(f"step {step}  eval_loss {evaluate(model, eval_loader, device):.4f}")
            if args.save:
                torch.save(model.state_dict(), args.save)


if __name__ == "__main__":
    main()
