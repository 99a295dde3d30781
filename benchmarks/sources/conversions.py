"""What ONNX Runtime's own optimisers and quantisers make of a model. Each writes `target` from the original."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from benchmarks.models import Workload

CALIBRATION_RUNS = 4


def fused_transformer(original: Workload, target: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_by_fusion

    optimize_by_fusion(onnx.load(original.path()), "bert", 12, 384).save_model_to_file(str(target))


def optimised(original: Workload, target: Path) -> None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(target)
    onnxruntime.InferenceSession(original.path(), options, providers=["CPUExecutionProvider"])


def half_precision(original: Workload, target: Path) -> None:
    from onnxruntime.transformers.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(original.path()), keep_io_types=True), target)


def four_bit(original: Workload, target: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantiser = MatMulNBitsQuantizer(onnx.load(original.path()), block_size=32)
    quantiser.process()
    onnx.save(quantiser.model.model, target)


def operator_form_int8(original: Workload, target: Path) -> None:
    from onnxruntime.quantization import CalibrationDataReader, QuantFormat, quantize_static

    samples = (original.make_feeds(np.random.default_rng(100 + run), 0) for run in range(CALIBRATION_RUNS))

    class Samples(CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(samples, None)

    quantize_static(onnx.load(original.path()), target, Samples(), QuantFormat.QOperator)
