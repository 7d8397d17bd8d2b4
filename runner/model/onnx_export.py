"""ONNX export. The graph takes encoded inputs, and returns probabilities or numbers in the target's units."""

import json
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from runner.atomic import replacing
from runner.data.schema import Target
from runner.errors import RunError, first_line
from runner.imports import require
from runner.loggers.python_logging import logging_only_errors
from runner.model.dry_run import dummy_batch
from runner.model.model import Model
from runner.model.target_layout import split_output

_HINT = "Export it to a file that does not end in .onnx."


class _Graph(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.module = model, model.module
        self.keys = [input.key for input in model.schema.inputs]

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        output = self.model.output(self.module, dict(zip(self.keys, inputs, strict=True)))
        decoded, target = self.model.decode(output), self.model.schema.target
        if target and target.kind == "mixed":
            return tuple(columns for _, columns in split_output(target, decoded))
        return (output, decoded) if target and target.raw_output else (decoded,)

    def example(self, rows: int) -> list[Tensor]:
        batch = dummy_batch(self.model.schema, rows)
        return [batch[key] for key in self.keys]


def _output_scales(target: Target | None) -> dict[str, np.ndarray]:
    """By the name of each of the graph's outputs, the scale of its numbers."""
    if target and target.kind == "mixed":
        return {f"{name}_{part.name}": scale for part in target.parts for name, scale in _output_scales(part).items()}
    if target and target.raw_output:
        return dict.fromkeys(["prediction", "probabilities"], np.ones(1))
    name = "probabilities" if target and target.labels else "prediction"
    return {name: np.array(target.scale if target and target.scale else 1.0)}


def write_onnx(model: Model, out: Path) -> None:
    """Write the graph only if onnxruntime agrees with torch, on batches of other sizes than the traced one."""
    _, _, runtime = (require(name, "onnx", "Exporting to ONNX") for name in ("onnx", "onnxscript", "onnxruntime"))
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    model.check()
    graph, target = _Graph(model).eval(), model.schema.target
    scales = _output_scales(target)
    names = [f"input_{key}" if key in scales else key for key in graph.keys]
    try:
        # Silence the exporter's many warnings. The comparison with torch below shows whether the graph is right.
        with logging_only_errors(), warnings.catch_warnings(action="ignore"):
            program = torch.onnx.export(
                graph,
                (graph.example(3),),
                input_names=names,
                output_names=list(scales),
                dynamic_shapes=([{0: torch.export.Dim.DYNAMIC} for _ in names],),
                dynamo=True,
                verbose=False,
            )
        assert program is not None
        ClearMetadataAndDocStringPass()(program.model)  # torch notes a stack trace, with local paths, on each node.
        program.model.metadata_props["labels"] = json.dumps(target.labels if target else [])
        program.model.metadata_props["targets"] = json.dumps(target.sources if target else [])
        program.model.metadata_props["schema"] = json.dumps(model.schema.to_dict())
        content = program.model_proto.SerializeToString()
        session = runtime.InferenceSession(content, providers=["CPUExecutionProvider"])
        examples = [graph.example(rows) for rows in (1, 7)]
        outputs = [session.run(None, dict(zip(names, map(Tensor.numpy, batch), strict=True))) for batch in examples]
    except Exception as error:  # The exporter and the runtime have no common base for their errors.
        cause = first_line(error.__cause__ or error)
        raise RunError(f"This model cannot be turned into ONNX: {cause}. {_HINT}") from error
    for example, answers in zip(examples, outputs, strict=True):
        for actual, output, scale in zip(answers, graph(example), scales.values(), strict=True):
            expected = output.detach().numpy()
            if actual.shape != expected.shape or not np.allclose(
                actual / scale, expected / scale, rtol=1e-3, atol=1e-4
            ):
                raise RunError(f"onnxruntime and torch give different answers for this model. {_HINT}")
    with replacing(out) as temporary:
        temporary.write_bytes(content)
