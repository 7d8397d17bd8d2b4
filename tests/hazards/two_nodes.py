"""What each node in test_stale_nodes.py does. For every case, it works in a copy of the project of its own."""

import importlib
import json
import os
import sys
from pathlib import Path

from PIL import Image

from runner.cli.composing import Composer
from tests.distributed.cases import run_case
from tests.editing import JOB, NET, forget_imports, write, write_net, write_table

BY_NAME = "import importlib\ndef Net(in_features, out_features):\n"
BY_NAME += "    return importlib.import_module('z' + 'oo').Net(in_features, out_features)\n"
ROWS = """
import torch
class Rows(torch.utils.data.TensorDataset):
    def __init__(self, path):
        super().__init__(torch.arange(40.0)[:, None], torch.arange(40) % 2)
"""
OWN_DATASET = ["data=custom", "data.train._target_=rows.Rows", *JOB[:2], *JOB[5:]]


def prepare(case, is_stale):
    """Write this node's files, and return its overrides."""
    activation = "Tanh" if is_stale else "ReLU"
    write_net()
    write_table()
    match case:
        case "data":
            write_table(rule=is_stale)
        case "one part":
            write({"parts/a.csv": Path("d.csv").read_text()})
            write_table(rule=is_stale)
            os.rename("d.csv", "parts/b.csv")
            return [*JOB, "data.path=parts"]
        case "images":
            for row in range(20):
                Image.new("L", (8, 8), row + is_stale).save(f"{row}.png")
            write({"d.csv": "image,y\n" + "".join(f"{row}.png,{row % 2}\n" for row in range(20))})
            return JOB[2:]
        case "dataset's other folder":
            write({"rows.py": ROWS, f"{activation}/rows.txt": ""})
            return [*OWN_DATASET, f"+data.train.path={activation}"]
        case "more rows" if is_stale:
            write({"d.csv": (text := Path("d.csv").read_text()) + text.partition("\n")[2]})
        case "budget":
            return [*JOB, f"train.epochs={2 + is_stale}"]
        case "shared value":
            return [*JOB, f"+node={int(is_stale)}"]
        case "path" if is_stale:
            os.rename("d.csv", "copy.csv")
            return [*JOB, "data.path=copy.csv"]
        case "plain import":
            write_net(activation)
        case "early import":
            write_net(activation)
            importlib.import_module("net")
        case "comment":
            write_net(comment="# A note.\n" * is_stale)
            importlib.import_module("net")
        case "import by name":
            write({"net.py": BY_NAME, "zoo.py": NET.replace("ReLU", activation)})
        case "dataset's file":
            write({"rows.py": ROWS, "rows.txt": activation})
            return [*OWN_DATASET, "+data.train.path=rows.txt"]
        case "dataset's folder":
            write({"rows.py": ROWS, "rows/cache.txt": activation})
            return [*OWN_DATASET, "+data.train.path=rows"]
    return JOB


if __name__ == "__main__":
    rank, top, outcomes = int(os.environ["RANK"]), Path.cwd(), {}
    for case in sys.argv[1:]:
        (folder := top / case / str(rank)).mkdir(parents=True)
        os.chdir(folder)
        sys.path.insert(0, str(folder))
        raw = Composer().job([*prepare(case, rank == 1), "run.device=cpu"]).raw
        outcomes[case] = [run_case(raw, []) for _ in range(2)]
        forget_imports()
        sys.path.remove(str(folder))
    (top / f"outcomes-{rank}.json").write_text(json.dumps(outcomes))
