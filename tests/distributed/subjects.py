"""A user's modules, tasks, datasets and callbacks, for the jobs of these tests."""

import os
import signal
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional

import runner
from runner.distributed import failures

RANK = int(os.environ.get("RANK", 0))


class Branching(nn.Module):
    """One layer is never used, and another only for some rows, so that in some steps only some ranks use it."""

    def __init__(self):
        super().__init__()
        self.usual, self.rare, self.unused = (nn.Linear(5, 3) for _ in range(3))

    def forward(self, x):
        output, chosen = self.usual(x), x[:, :1] > 1
        return output + chosen * self.rare(x) if chosen.any() else output


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(8, 4, sparse=True), nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.table((x[:, 0].abs() * 3).long().clamp_max(7)))


class Centring(nn.Module):
    """Training reads buffers that it changes. All but the first are strided, and have dtypes that gloo lacks."""

    def __init__(self):
        super().__init__()
        self.head = nn.Linear(5, 3)
        self.register_buffer("centre", torch.zeros(5))
        for name in "int16", "uint16", "uint32", "uint64", "float8_e4m3fn":
            self.register_buffer(name, torch.zeros(5, 2, dtype=getattr(torch, name)).t())

    def forward(self, x):
        if self.training:
            self.centre = 0.5 * (self.centre + x.mean(0))
            for buffer in list(self.buffers())[1:]:
                x = x + 0.01 * buffer[1].float()
                buffer[1] = (9 * self.centre.abs()).to(buffer.dtype)
        return self.head(x - self.centre)


class Graph(nn.Module):
    """Training reads a sparse buffer, and changes its number of entries by the rows that the rank has."""

    def __init__(self, learned=False, saves_csr=False):
        super().__init__()
        self.head = nn.Linear(5, 3)
        self.links = nn.Parameter(torch.rand(5, 5).triu().to_sparse(), requires_grad=learned)
        self.register_buffer("recent", torch.eye(5).to_sparse())
        self.register_buffer("by_rows", torch.eye(5).flip(0).to_sparse_csr(), persistent=saves_csr)

    def forward(self, x):
        output = self.head((self.links @ (self.recent @ (self.by_rows @ x.T))).T)
        if self.training:
            self.recent = (0.5 * self.recent.to_dense() + x.T @ x / 9 - 0.1).relu().to_sparse()
        return output


class Layouts(nn.Linear):
    """Each rank starts with other entries in every sparse layout, and fails unless it has been given rank 0's."""

    def __init__(self):
        super().__init__(5, 3)
        for name, buffer in self.made_by(RANK).items():
            self.register_buffer(name, buffer, persistent=False)

    @staticmethod
    def made_by(rank):
        dense = torch.arange(24).view(4, 6).triu(2 * rank - 1).to(torch.int16)
        made = {"coo": dense.to_sparse(), "csr": dense.to_sparse_csr(), "csc": dense.to_sparse_csc()}
        made |= {"bsr": dense.to_sparse_bsr((2, 3)), "bsc": dense.to_sparse_bsc((2, 3)), "rows": dense.to_sparse(1)}
        return made | {"empty": (rank * dense).to_sparse(), "repeats": torch.cat([made["coo"]] * 2)}

    def forward(self, x):
        if self.training and dist.is_initialized():
            torch.testing.assert_close(dict(self.named_buffers()), self.made_by(0), rtol=0, atol=0)
        return super().forward(x)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.head, self.decoder = nn.Linear(5, 4), nn.Linear(4, 3), nn.Linear(4, 5)

    def forward(self, x):
        return self.head(self.trunk(x).tanh())


class TwoPhases:
    """Both optimizers have the trunk, and the second phase also passes through the first one's head."""

    def __init__(self, schema):
        self.input, self.target = schema.inputs[0].key, schema.target.key

    def phases(self, model):
        return [
            runner.Phase("classify", self.classify, [*model.trunk.parameters(), *model.head.parameters()]),
            runner.Phase("rebuild", self.rebuild, [*model.trunk.parameters(), *model.decoder.parameters()]),
        ]

    def classify(self, model, batch):
        return functional.cross_entropy(model(batch[self.input]), batch[self.target])

    def rebuild(self, model, batch):
        x = batch[self.input]
        return functional.mse_loss(model.decoder(model.trunk(x)), x) + 0.1 * model(x).square().mean()


class Counting:
    """Its weight is a count that is zero for many micro-batches, and where it is, there is no weight at all."""

    def __init__(self, schema):
        self.input, self.target = schema.inputs[0].key, schema.target.key

    def __call__(self, model, batch):
        losses = functional.cross_entropy(model(batch[self.input]), batch[self.target], reduction="none")
        counted = batch[self.target] > 0
        if counted.all():
            return losses.mean()
        return runner.Loss((losses * counted).sum() / counted.sum().clamp_min(1), counted.sum())


class Baseline(Counting):
    """Its state follows from the rows that its rank saw, and its score is drawn at random."""

    level = 1.0

    def __call__(self, model, batch):
        loss = functional.cross_entropy(model(batch[self.input]), batch[self.target])
        if model.training:
            self.level = 0.5 * (self.level + loss.item())
        return loss / self.level

    def score(self):
        return {"luck": torch.rand(()).item()}

    def state_dict(self):
        return self.level

    def load_state_dict(self, state):
        self.level = state


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows, self.position = rows, 0

    def __iter__(self):
        while self.position < self.rows:
            x = torch.randn(5, generator=torch.Generator().manual_seed(self.position))
            self.position += 1
            yield x, int(x[:3].argmax())

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class FailsToBuild(nn.Linear):
    def __init__(self):
        if RANK == 1:
            raise KeyError("no such layer")
        super().__init__(5, 3)


class Fault:
    """Does one harmful thing, on one rank, in the middle of step 5."""

    def __init__(self, kind, rank):
        self.kind, self.rank = kind, rank

    def on_before_step(self, run):
        if run.step == 4 and run.rank == self.rank:
            getattr(self, self.kind)(run)

    def error(self, run):
        raise ValueError("out of cheese")

    def mistake(self, run):
        raise runner.UsageError("task.cheese: there is none.")

    def sigterm(self, run):
        os.kill(os.getpid(), signal.SIGTERM)

    def pause(self, run):
        run.pause("asked")

    def full_disk(self, run):
        def refuse(step, state):
            raise runner.RunError("No space left on device.")

        run.checkpointer.saver.checkpoints.save = refuse

    def hasty_error(self, run):
        failures.GRACE_SECONDS = 1
        self.error(run)

    def freeze(self, run):
        failures.GRACE_SECONDS = 1
        time.sleep(3600)


class Dawdle:
    """Rank 0 keeps the others waiting for longer than a failure's grace, and than an ordinary collective may take.

    Both stay short for the rest of the job.
    """

    def on_end(self, run):
        failures.GRACE_SECONDS = 0.1
        for group in dist.group.WORLD, run.policy.distributed.groups.object_group:
            group.set_timeout(timedelta(seconds=3))
        if run.rank == 0:
            time.sleep(4)


class Collectives:
    """Counts the collectives within each step, and between steps."""

    def __init__(self):
        self.within, self.between = [], []

    def on_start(self, run):
        run.policy.clock = lambda: 0.0  # As if steps took no time: how often the ranks meet depends on the clock.
        self.groups = (
            dist.group.WORLD,
            run.policy.distributed.groups.object_group,
            run.policy.distributed.groups.barrier_group,
        )
        self.since(0)

    def since(self, count):
        self.count = sum(group._get_sequence_number_for_group() for group in self.groups)
        return self.count - count

    def on_before_step(self, run):
        self.between.append(self.since(self.count))

    def on_after_step(self, run):
        self.within.append(self.since(self.count))

    def on_end(self, run):
        self.seen = {"within": self.within, "between": self.between}


class Sums:
    """Keeps each rank's own view of the end of a run."""

    def on_end(self, run):
        self.seen = {"metrics": run.metrics, "weights": [param.to_dense().tolist() for param in run.model.parameters()]}


def uneven_batches(dataset):
    return torch.randperm(len(dataset)).split([1, 20, 2, 13, 8])


def unseeded_order(dataset):
    return torch.randperm(len(dataset), generator=torch.Generator().manual_seed(os.getpid()))


def log_on_rank_zero(run):
    if run.rank == 0:
        run.log({"bleu": -abs(run.step - 7)})
