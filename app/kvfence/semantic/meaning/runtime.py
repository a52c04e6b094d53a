"""Finds the local models' files, and opens their ONNX Runtime sessions.

A ConfigError's message has no subject: the caller prefixes the name of the setting that gave the model.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from kvfence.errors import ConfigError
from kvfence.upstream.vocabularies import model_file


def first_file(model: str, *names: str, kind: str) -> Path:
    # Some mirrors of the hub refuse a file that does not exist, so a refusal counts only if every name fails.
    refusal = None
    for name in names:
        try:
            if path := model_file(model, name):
                return path
        except ConfigError as error:
            refusal = error
    raise refusal or ConfigError(f"has no {' or '.join(names)}; name {kind}")


def new_session(
    graph: Path | bytes, weights: Mapping[str, NDArray[np.float32]] | None = None
) -> onnxruntime.InferenceSession:
    """Returns a session that runs on the calling thread only. `weights` are the graph's external tensors."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    # ONNX Runtime would keep a memory plan for each input shape, and an arena as large as the longest text needed.
    # Either would reveal the lengths of other tenants' questions through timing.
    options.enable_mem_pattern = options.enable_cpu_mem_arena = False
    options.log_severity_level = 4
    values = {name: onnxruntime.OrtValue.ortvalue_from_numpy(array) for name, array in (weights or {}).items()}
    if values:
        options.add_external_initializers(list(values), list(values.values()))
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


@contextmanager
def loading(kind: str) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except Exception as error:  # the errors of onnxruntime, tokenizers and safetensors share no other base
        raise ConfigError(
            f"has files that cannot be run as {kind} ({type(error).__name__}); fetch them again"
        ) from None
