"""train.bin's recipe in PyTorch: accel-launch -n 2 examples/train.py"""

import argparse
import gzip
import hashlib
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import TensorDataset

import accel


def fashion_mnist(folder: Path, part: str, count: int | None = None) -> TensorDataset:
    """By Zalando Research. Pixels stay bytes until they are used."""

    def read(kind: str, header: int) -> torch.Tensor:
        content = gzip.decompress((folder / f"{part}-{kind}-ubyte.gz").read_bytes())
        return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=header)

    images, labels = read("images-idx3", 16).view(-1, 784), read("labels-idx1", 8).long()
    return TensorDataset(images[:count], labels[:count])


class Network(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(784, hidden), nn.Linear(hidden, 10)

    def forward(self, pixels: torch.Tensor) -> torch.Tensor:
        hidden = nn.functional.dropout(self.fc1(pixels / 255).relu(), 0.1, self.training)
        return self.fc2.forward(hidden)


def make_optimizers(kind: str, model: Network) -> Optimizer | list[Optimizer]:
    if kind == "sgd":
        return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    if kind == "adafactor":
        return torch.optim.Adafactor(model.parameters(), lr=0.05)
    if kind == "muon":  # which takes only matrices
        return [
            torch.optim.Muon([model.fc1.weight, model.fc2.weight], lr=0.02),
            torch.optim.AdamW([model.fc1.bias, model.fc2.bias], lr=2e-3),
        ]
    return torch.optim.AdamW(model.parameters(), lr=2e-3, fused=True)


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    parser.add_argument("--data", type=Path, default="/usr/share/datasets/fashion-mnist")
    parser.add_argument("--samples", type=int)
    parser.add_argument("--hidden", type=int, default=256)
    parser.add_argument(
        "--optimizer", choices=["adamw", "sgd", "adafactor", "muon"], default="adamw"
    )
    return parser.parse_args()


def main() -> None:
    arguments = read_arguments()
    training = fashion_mnist(arguments.data, "train", arguments.samples)
    model = Network(arguments.hidden).to(accel.device())
    optimizer = make_optimizers(arguments.optimizer, model)
    run = accel.Run(
        model,
        optimizer,
        training,
        micro_batch=64,
        global_batch=256,
        epochs=5,
        schedule="cosine",
        warmup=50,
        batch_norm="all",  # these two matter once a model has BatchNorm or uses f16
        weighting="gradient",
    )
    torch.manual_seed(run.seed)
    model.fc1.reset_parameters()
    model.fc2.reset_parameters()

    with run:
        for step in run:  # resumes by itself
            for pixels, labels in step:
                step.backward(nn.functional.cross_entropy(model(pixels), labels))
            step.update()
            if step.ends_epoch and run.rank == 0:
                print(
                    f"epoch {step.epoch}: step {step.number} of {step.total}, loss {step.loss:.4f}"
                )
        test = fashion_mnist(arguments.data, "t10k")
        right = run.evaluate(lambda batch: model(batch[0]).argmax(1) == batch[1], test)

    if run.rank == 0:
        weights = b"".join(p.detach().cpu().numpy().tobytes() for p in model.parameters())
        digest = hashlib.sha256(weights).hexdigest()[:16]
        print(f"done steps={run.steps_done} accuracy={right.float().mean():.4f} digest={digest}")


if __name__ == "__main__":
    main()
