"""A dataset whose workers fail on request. Tests ask through `FAULT`, which forked workers inherit."""

import os
import signal
import time

import torch

FAULT = {}
"""`kind` happens to a worker when it reads its `after`th row of the set with `rows` rows, if it can delete `fuse`."""
CONFIG = [
    *("data=custom", f"data.train._target_={__name__}.Rows", "+data.train.rows=200", "run.workers=1", "run.device=cpu"),
    f"data.val={{_target_:{__name__}.Rows,rows:30}}",
    *("model.width=8", "model.depth=1", "model.dropout=0.3", "model.batch_norm=true", "train.batch_size=10"),
    *("train.max_steps=12", "run.eval_batch_size=10", "run.checkpoint.every_seconds=null"),
]


def arm(kind, after, rows=200):
    FAULT.update(kind=kind, after=after, rows=rows, fuse=f"fuse-{os.getpid()}")
    open(FAULT["fuse"], "w").close()


class Rows:
    def __init__(self, rows):
        self.rows, self.read = rows, 0

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        self.read += bool(torch.utils.data.get_worker_info())
        if (self.rows, self.read) == (FAULT.get("rows"), FAULT.get("after")) and os.path.exists(FAULT["fuse"]):
            os.unlink(FAULT["fuse"])
            if FAULT["kind"] == "hang":
                time.sleep(3600)
            else:
                os.kill(os.getpid(), getattr(signal, FAULT["kind"]))
        return torch.tensor([index % 2, index / 200]), index % 2
