"""Exports a PyTorch model, with a sample to check it on. It needs torch and onnxscript.

python examples/from_pytorch.py
tunefleet tune net.onnx --inputs net.npz --seconds 60 --out tuned
python examples/run_model.py tuned net.npz
"""

import numpy as np
import torch
from torch import nn


def block(channels: int, wider: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels, channels, 3, stride=2, padding=1, groups=channels, bias=False),
        nn.BatchNorm2d(channels),
        nn.ReLU6(),
        nn.Conv2d(channels, wider, 1),
        nn.SiLU(),
    )


def main() -> None:
    torch.manual_seed(0)
    stem, head = nn.Conv2d(3, 16, 3, padding=1), (nn.AdaptiveAvgPool2d(1), nn.Flatten())
    net = nn.Sequential(stem, block(16, 32), block(32, 64), *head, nn.Linear(64, 10)).eval()
    image = torch.rand(1, 3, 64, 64)
    torch.onnx.export(net, (image,), "net.onnx", input_names=["image"])
    np.savez("net.npz", image=image.numpy())
    np.save("expected.npy", net(image).detach().numpy())


if __name__ == "__main__":
    main()
