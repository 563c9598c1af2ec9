"""The examples under each command's help, and the groups in which the commands are listed."""

from typing import Any

import typer

_PANELS = {
    "Tune": {
        "tune": [
            "tune matmul:m=512,n=512,k=512 --seconds 20 --out tuned",
            "tune kernels.py --dim seq=64,128 --trials 200",
            "tune model.onnx --shape input_ids=1x128 --seconds 900",
        ],
        "submit": ["submit softmax:m=1024,n=1024 --trials 64 --priority 5"],
        "resume": ["resume 3fa9c1d20b7e --seconds 60 --out tuned --overwrite"],
        "watch": ["watch 3fa9c1d20b7e"],
        "status": ["status 3fa9c1d20b7e --json"],
        "cancel": ["cancel 3fa9c1d20b7e"],
        "export": ["export 3fa9c1d20b7e --out tuned"],
        "pack": ["pack 3fa9c1d20b7e round.sh --arch sm_90"],
        "import": ["import work_dir --best 32", "import results.json"],
    },
    "Look": {
        "jobs": ["jobs --limit 5", "jobs --state failed --token nightly"],
        "compare": ["compare baseline tuned --fail-slower 5%", "compare 3fa9c1d20b7e tuned"],
        "profile": ["profile tuned", "profile 3fa9c1d20b7e --each"],
        "records": ["records matmul float16"],
        "operators": ["operators --json"],
        "devices": ["devices --server http://tuner:8000"],
        "dashboard": ["dashboard"],
    },
    "Run a cluster": {
        "up": ["up", "up --devices cpu --cores 0-7 --port 8001"],
        "api": ["api --host 0.0.0.0"],
        "scheduler": ["scheduler"],
        "flower": ["flower --port 5556"],
        "migrate": ["migrate --wait 60"],
        "worker": [],
        "worker build": ["worker build --children 4"],
        "worker measure": [
            "worker measure --device cpu --cores 0-7",
            "worker measure --device cuda:0",
        ],
    },
    "Look after it": {
        "doctor": ["doctor"],
        "pack-check": ["pack-check check.sh --arch sm_90"],
        "dump": ["dump records.zip", "dump bert.zip bert.onnx"],
        "load": ["load records.zip"],
        "delete": ["delete 3fa9c1d20b7e"],
        "prune": ["prune --days 30 --jobs --dry-run"],
        "withdraw": ["withdraw 3"],
        "token": [],
        "token show": ["token show"],
        "token create": ["token create nightly --scope submit"],
        "token list": ["token list --json"],
        "token revoke": ["token revoke nightly"],
        "secrets": [],
        "secrets create": ["secrets create"],
        "secrets show": ["secrets show 10.0.0.5"],
    },
}
EXAMPLES = {name: lines for panel in _PANELS.values() for name, lines in panel.items()}


def with_help(app: typer.Typer) -> Any:
    """The app as the command that runs."""
    root: Any = typer.main.get_command(app)
    for panel, commands in _PANELS.items():
        for name, examples in commands.items():
            first, *rest = name.split()
            # Listed in this order.
            command = root.commands[first] = root.commands.pop(first)
            command.rich_help_panel = panel
            if examples:
                lines = ["Examples:", *(f"tunefleet {example}" for example in examples)]
                (command.commands[rest[0]] if rest else command).epilog = "\n\n".join(lines)
    return root
