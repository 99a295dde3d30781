# The Builder's operators, generated from the registry by `make catalogue`.
# fmt: off
# ruff: noqa
from collections.abc import Iterable, Sequence
from typing import Any

from opruntime.ir.graph import Value

class OperatorMethods:
    def Abs(self, X: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Abs. Gives Y."
    def Acos(self, input: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Acos. Gives output."
    def Acosh(self, input: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Acosh. Gives output."
    def Adagrad(self, R: Any, T: Any, *inputs: Any, decay_factor: float | None = 0.0, epsilon: float | None = 1e-06, norm_coefficient: float | None = 0.0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's Adagrad. Gives outputs."
    def Adam(self, R: Any, T: Any, *inputs: Any, alpha: float | None = 0.9, beta: float | None = 0.999, epsilon: float | None = 1e-06, norm_coefficient: float | None = 0.0, norm_coefficient_post: float | None = 0.0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's Adam. Gives outputs."
    def Add(self, A: Any, B: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Add. Gives C."
    def AddContainers(self, A: Any, B: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        'Adds two gradients of a sequence or an optional, item by item. Gives C.'
    def AffineGrid(self, theta: Any, size: Any, *, align_corners: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's AffineGrid. Gives grid."
    def After(self, X: Any, event: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "Passes X on once `event` has been computed. A plan neither merges what follows with X's other readers nor runs it sooner, which is what lets a backward pass compute values again instead of keeping them. Gives Y."
    def Allreduce(self, *inputs: Any, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        'Sums each input over the ranks of the MPI job, and gives every rank the sums. Gives sums.'
    def And(self, A: Any, B: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's And. Gives C."
    def ArgMax(self, data: Any, *, axis: int | None = 0, keepdims: int | None = 1, select_last_index: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ArgMax. Gives reduced."
    def ArgMin(self, data: Any, *, axis: int | None = 0, keepdims: int | None = 1, select_last_index: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ArgMin. Gives reduced."
    def ArrayFeatureExtractor(self, X: Any, Y: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ArrayFeatureExtractor. Gives Z."
    def Asin(self, input: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Asin. Gives output."
    def Asinh(self, input: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Asinh. Gives output."
    def Atan(self, input: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Atan. Gives output."
    def Atanh(self, input: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Atanh. Gives output."
    def Attend(self, Q: Any, K: Any, V: Any, bias: Any = None, starts: Any = None, stops: Any = None, sinks: Any = None, *, scale: float | None = None, softcap: float | None = 0.0, zeros_for: str | None = 'nothing', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "Softmax(Q K' * scale + bias) V, on tensors of [batch, heads, sequence, head size]. Neighbouring heads of Q may share one of K and V. A query sees the keys from its entry of `starts` up to that of `stops`, both [batch, queries]; a key that none sees is never read, and may hold anything. A head's sink is one more logit, with no value. `zeros_for` puts zeros for the results of `blind` queries, which see no key, or for weights that are `nan`. Gives Y."
    def Attention(self, Q: Any, K: Any, V: Any, attn_mask: Any = None, past_key: Any = None, past_value: Any = None, nonpad_kv_seqlen: Any = None, *, is_causal: int | None = 0, kv_num_heads: int | None = None, left_window_size: int | None = -1, q_num_heads: int | None = None, qk_matmul_output_mode: int | None = 0, right_window_size: int | None = -1, scale: float | None = None, softcap: float | None = 0.0, softmax_precision: int | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's Attention. Gives Y, present_key, present_value, qk_matmul_output."
    def AveragePool(self, X: Any, *, auto_pad: str | None = 'NOTSET', ceil_mode: int | None = 0, count_include_pad: int | None = 0, dilations: int | Iterable[int] | None = None, divisor_override: int | None = None, kernel_shape: int | Iterable[int], order: str | None = 'NCHW', overhang: int | None = 0, pads: int | Iterable[int] | None = None, strides: int | Iterable[int] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's AveragePool. Gives Y."
    def AveragePoolGradient(self, dY: Any, input_shape: Any, *, auto_pad: str | None = 'NOTSET', ceil_mode: int | None = 0, count_include_pad: int | None = 0, dilations: int | Iterable[int] | None = None, divisor_override: int | None = None, kernel_shape: int | Iterable[int], order: str | None = 'NCHW', overhang: int | None = 0, pads: int | Iterable[int] | None = None, strides: int | Iterable[int] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "The adjoint of AveragePool: each window's share of dY goes to every real cell of that window. Gives dX."
    def BatchNormalization(self, X: Any, scale: Any, B: Any, input_mean: Any, input_var: Any, *, epsilon: float | None = 1e-05, momentum: float | None = 0.9, order: str | None = 'NCHW', training_mode: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's BatchNormalization. Gives Y, running_mean, running_var."
    def Bernoulli(self, input: Any, *, dtype: Any = None, seed: float | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Bernoulli. Gives output."
    def Binarizer(self, X: Any, *, threshold: float | None = 0.0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Binarizer. Gives Y."
    def BitCast(self, input: Any, *, to: Any, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's BitCast. Gives output."
    def BitShift(self, X: Any, Y: Any, *, direction: str, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's BitShift. Gives Z."
    def BitwiseAnd(self, A: Any, B: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's BitwiseAnd. Gives C."
    def BitwiseNot(self, X: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's BitwiseNot. Gives Y."
    def BitwiseOr(self, A: Any, B: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's BitwiseOr. Gives C."
    def BitwiseXor(self, A: Any, B: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's BitwiseXor. Gives C."
    def BlackmanWindow(self, size: Any, *, output_datatype: Any = 1, periodic: int | None = 1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's BlackmanWindow. Gives output."
    def BlockQuantizedGather(self, indices: Any, data: Any, scales: Any, zero_points: Any = None, *, bits: int | None = 4, block_size: int, by_columns: int | None = 0, fills_outside: int | None = 0, levels: Iterable[float] | None = None, shape: Iterable[int], name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "Y = W[indices]. W has the given `shape`, and each of its rows is cut into blocks of `block_size`, the last perhaps shorter. W = (quantised value - its block's zero point) * its block's scale. `data` holds the rows in turn, each a stream of `bits` bits for a value, lowest first, and perhaps padding; with `by_columns` it holds the columns so. It is int8 if the values are signed. Zero points are packed by rows, or are floats; without them they are the middle of the range. With `levels`, a quantised value is an index into that list, and the zero point is 0 unless given. With `fills_outside`, an index out of range gives a row of zeros. Gives Y."
    def BlockQuantizedMatMul(self, A: Any, data: Any, scales: Any, zero_points: Any = None, *, accuracy_level: int | None = 0, bits: int | None = 4, block_size: int, by_columns: int | None = 0, levels: Iterable[float] | None = None, shape: Iterable[int], transB: int | None = 1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "Y = A @ W.T, or A @ W if `transB` is 0. W has the given `shape`, and each of its rows is cut into blocks of `block_size`, the last perhaps shorter. W = (quantised value - its block's zero point) * its block's scale. `data` holds the rows in turn, each a stream of `bits` bits for a value, lowest first, and perhaps padding; with `by_columns` it holds the columns so. It is int8 if the values are signed. Zero points are packed by rows, or are floats; without them they are the middle of the range. With `levels`, a quantised value is an index into that list, and the zero point is 0 unless given. Empty `data` is a matrix of zeros. With `accuracy_level` 4, a kernel may round A to 8 bits, in blocks no longer than W's. Gives Y."
    def Cast(self, input: Any, *, round_mode: str | None = 'up', saturate: int | None = 1, to: Any, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Cast. Gives output."
    def CastLike(self, input: Any, target_type: Any, *, round_mode: str | None = 'up', saturate: int | None = 1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's CastLike. Gives output."
    def CastMap(self, X: Any, *, cast_to: str | None = 'TO_FLOAT', map_form: str | None = 'DENSE', max_map: int | None = 1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's CastMap. Gives Y."
    def CategoryMapper(self, X: Any, *, cats_int64s: Iterable[int] | None = None, cats_strings: Iterable[str] | None = None, default_int64: int | None = -1, default_string: str | None = '_Unused', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's CategoryMapper. Gives Y."
    def CausalConvWithState(self, input: Any, weight: Any, bias: Any = None, past_state: Any = None, *, activation: str | None = 'none', dilation: int | None = 1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's CausalConvWithState. Gives output, present_state."
    def Ceil(self, X: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Ceil. Gives Y."
    def Celu(self, X: Any, *, alpha: float | None = 1.0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Celu. Gives Y."
    def CenterCropPad(self, input_data: Any, shape: Any, *, axes: Iterable[int] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's CenterCropPad. Gives output_data."
    def CheckBounds(self, X: Any, limit: Any, *, bound: str | None = 'the limit', counted: str | None = 'an entry', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        'Passes X on if it lies from 0 to `limit`, inclusive. The attributes name the two in the error otherwise. Gives Y.'
    def CheckShape(self, X: Any, shape: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        'Passes X on if it has this shape, and is an error otherwise. Gives Y.'
    def Clip(self, input: Any, min: Any = None, max: Any = None, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Clip. Gives output."
    def Cofactors(self, X: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        'The cofactors of square matrices: the gradient of Det. Gives Y.'
    def Col2Im(self, input: Any, image_shape: Any, block_shape: Any, *, dilations: int | Iterable[int] | None = None, pads: int | Iterable[int] | None = None, strides: int | Iterable[int] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Col2Im. Gives output."
    def Compress(self, input: Any, condition: Any, *, axis: int | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Compress. Gives output."
    def Concat(self, *inputs: Any, axis: int, skip_if_empty: Iterable[int] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Concat. Gives concat_result."
    def ConcatFromSequence(self, input_sequence: Any, *, axis: int, new_axis: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ConcatFromSequence. Gives concat_result."
    def Constant(self, *, sparse_value: Any = None, value: Any = None, value_float: float | None = None, value_floats: Iterable[float] | None = None, value_int: int | None = None, value_ints: Iterable[int] | None = None, value_string: str | None = None, value_strings: Iterable[str] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Constant. Gives output."
    def ConstantOfShape(self, input: Any, *, value: Any = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ConstantOfShape. Gives output."
    def Conv(self, X: Any, W: Any, B: Any = None, *, auto_pad: str | None = 'NOTSET', dilations: int | Iterable[int] | None = None, group: int | None = 1, kernel_shape: int | Iterable[int] | None = None, order: str | None = 'NCHW', pads: int | Iterable[int] | None = None, strides: int | Iterable[int] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Conv. Gives Y."
    def ConvInputGradient(self, dY: Any, W: Any, input_shape: Any, *, auto_pad: str | None = 'NOTSET', dilations: int | Iterable[int] | None = None, group: int | None = 1, kernel_shape: int | Iterable[int] | None = None, order: str | None = 'NCHW', pads: int | Iterable[int] | None = None, strides: int | Iterable[int] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        'The adjoint of Conv in its images, which had the shape `input_shape`. Gives dX.'
    def ConvInteger(self, x: Any, w: Any, x_zero_point: Any = None, w_zero_point: Any = None, *, auto_pad: str | None = 'NOTSET', dilations: int | Iterable[int] | None = None, group: int | None = 1, kernel_shape: int | Iterable[int] | None = None, pads: int | Iterable[int] | None = None, strides: int | Iterable[int] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ConvInteger. Gives y."
    def ConvTranspose(self, X: Any, W: Any, B: Any = None, *, auto_pad: str | None = 'NOTSET', dilations: int | Iterable[int] | None = None, group: int | None = 1, kernel_shape: int | Iterable[int] | None = None, order: str | None = 'NCHW', output_padding: int | Iterable[int] | None = None, output_shape: Iterable[int] | None = None, pads: int | Iterable[int] | None = None, strides: int | Iterable[int] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ConvTranspose. Gives Y."
    def ConvWeightGradient(self, X: Any, dY: Any, weight_shape: Any, *, auto_pad: str | None = 'NOTSET', dilations: int | Iterable[int] | None = None, group: int | None = 1, kernel_shape: int | Iterable[int] | None = None, order: str | None = 'NCHW', pads: int | Iterable[int] | None = None, strides: int | Iterable[int] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        'The adjoint of Conv in its weights, which had the shape `weight_shape`. Gives dW.'
    def Cos(self, input: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Cos. Gives output."
    def Cosh(self, input: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Cosh. Gives output."
    def CumProd(self, x: Any, axis: Any, *, exclusive: int | None = 0, reverse: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's CumProd. Gives y."
    def CumSum(self, x: Any, axis: Any, *, exclusive: int | None = 0, reverse: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's CumSum. Gives y."
    def DFT(self, input: Any, dft_length: Any = None, axis: Any = None, *, inverse: int | None = 0, onesided: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's DFT. Gives output."
    def Deferred(self, *inputs: Any, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        'Gradients whose nodes depend on a rank that is not known yet. `recipe` builds them once it is. Gives outputs.'
    def DeformConv(self, X: Any, W: Any, offset: Any, B: Any = None, mask: Any = None, *, dilations: int | Iterable[int] | None = None, group: int | None = 1, kernel_shape: int | Iterable[int] | None = None, offset_group: int | None = 1, pads: int | Iterable[int] | None = None, strides: int | Iterable[int] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's DeformConv. Gives Y."
    def DepthToSpace(self, input: Any, *, blocksize: int, mode: str | None = 'DCR', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's DepthToSpace. Gives output."
    def DequantizeLinear(self, x: Any, x_scale: Any, x_zero_point: Any = None, *, axis: int | None = 1, block_size: int | None = 0, output_dtype: Any = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's DequantizeLinear. Gives y."
    def DequantizePacked(self, x: Any, *, format: str, output_dtype: Any = 1, shape: Iterable[int], name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's DequantizePacked. Gives y."
    def Det(self, X: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Det. Gives Y."
    def DictVectorizer(self, X: Any, *, int64_vocabulary: Iterable[int] | None = None, string_vocabulary: Iterable[str] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's DictVectorizer. Gives Y."
    def Div(self, A: Any, B: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Div. Gives C."
    def Dropout(self, data: Any, ratio: Any = None, training_mode: Any = None, *, seed: int | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's Dropout. Gives output, mask."
    def DynamicQuantizeLinear(self, x: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's DynamicQuantizeLinear. Gives y, y_scale, y_zero_point."
    def Einsum(self, *Inputs: Any, equation: str, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Einsum. Gives Output."
    def Elu(self, X: Any, *, alpha: float | None = 1.0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Elu. Gives Y."
    def Equal(self, A: Any, B: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Equal. Gives C."
    def Erf(self, input: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Erf. Gives output."
    def EvictRows(self, X: Any, counts: Any, length: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        'Each batch entry of X, which is [batch, heads, rows, size], drops its count of first rows and keeps `length`. Gives Y.'
    def Exp(self, input: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Exp. Gives output."
    def Expand(self, input: Any, shape: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Expand. Gives output."
    def Expm1(self, input: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Expm1. Gives output."
    def EyeLike(self, input: Any, *, dtype: Any = None, k: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's EyeLike. Gives output."
    def FeatureVectorizer(self, *X: Any, inputdimensions: Iterable[int] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's FeatureVectorizer. Gives Y."
    def Flatten(self, input: Any, *, axis: int | None = 1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Flatten. Gives output."
    def FlexAttention(self, Q: Any, K: Any, V: Any, *captured: Any, prob_mod: Any = None, scale: float | None = None, score_mod: Any = None, softmax_precision: int | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's FlexAttention. Gives Y."
    def Floor(self, X: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Floor. Gives Y."
    def GRU(self, X: Any, W: Any, R: Any, B: Any = None, sequence_lens: Any = None, initial_h: Any = None, *, activation_alpha: Iterable[float] | None = None, activation_beta: Iterable[float] | None = None, activations: Iterable[str] | None = None, clip: float | None = None, direction: str | None = 'forward', hidden_size: int | None = None, layout: int | None = 0, linear_before_reset: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's GRU. Gives Y, Y_h."
    def Gather(self, data: Any, indices: Any, *, axis: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Gather. Gives output."
    def GatherElements(self, data: Any, indices: Any, *, axis: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's GatherElements. Gives output."
    def GatherGradient(self, dY: Any, indices: Any, input_shape: Any, *, axis: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        'The adjoint of Gather: zeros of `input_shape`, with each slice of dY added where Gather reads it. Gives dX.'
    def GatherND(self, data: Any, indices: Any, *, batch_dims: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's GatherND. Gives output."
    def GeGLU(self, A: Any, B: Any, *, approximate: str | None = 'none', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's GeGLU. Gives Y."
    def Gelu(self, X: Any, *, approximate: str | None = 'none', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Gelu. Gives Y."
    def Gemm(self, A: Any, B: Any, C: Any = None, *, alpha: float | None = 1.0, beta: float | None = 1.0, transA: int | None = 0, transB: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Gemm. Gives Y."
    def GlobalAveragePool(self, X: Any, *, order: str | None = 'NCHW', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's GlobalAveragePool. Gives Y."
    def GlobalLpPool(self, X: Any, *, order: str | None = 'NCHW', p: int | None = 2, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's GlobalLpPool. Gives Y."
    def GlobalMaxPool(self, X: Any, *, order: str | None = 'NCHW', ties: str | None = 'first', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's GlobalMaxPool. Gives Y."
    def Greater(self, A: Any, B: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Greater. Gives C."
    def GreaterOrEqual(self, A: Any, B: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's GreaterOrEqual. Gives C."
    def GridSample(self, X: Any, grid: Any, *, align_corners: int | None = 0, mode: str | None = 'linear', normalized: int | None = 1, padding_mode: str | None = 'zeros', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's GridSample. Gives Y."
    def GroupNormalization(self, X: Any, scale: Any, bias: Any, *, epsilon: float | None = 1e-05, num_groups: int, order: str | None = 'NCHW', stash_type: int | None = 1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's GroupNormalization. Gives Y."
    def GroupedMatMul(self, input: Any, weights: Any, group_indices: Any, bias: Any = None, *, transB: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's GroupedMatMul. Gives output."
    def HammingWindow(self, size: Any, *, alpha: float | None = 0.54, beta: float | None = 0.46, output_datatype: Any = 1, periodic: int | None = 1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's HammingWindow. Gives output."
    def HannWindow(self, size: Any, *, output_datatype: Any = 1, periodic: int | None = 1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's HannWindow. Gives output."
    def HardSigmoid(self, X: Any, *, alpha: float | None = 0.2, beta: float | None = 0.5, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's HardSigmoid. Gives Y."
    def HardSwish(self, X: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's HardSwish. Gives Y."
    def Hardmax(self, input: Any, *, axis: int | None = -1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Hardmax. Gives output."
    def Identity(self, input: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Identity. Gives output."
    def If(self, cond: Any, *captured: Any, else_branch: Any, then_branch: Any, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's If. Gives outputs."
    def ImageDecoder(self, encoded_stream: Any, *, pixel_format: str | None = 'RGB', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ImageDecoder. Gives image."
    def Imputer(self, X: Any, *, imputed_value_floats: Iterable[float] | None = None, imputed_value_int64s: Iterable[int] | None = None, replaced_value_float: float | None = 0.0, replaced_value_int64: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Imputer. Gives Y."
    def InstanceNormalization(self, input: Any, scale: Any, B: Any, *, epsilon: float | None = 1e-05, order: str | None = 'NCHW', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's InstanceNormalization. Gives output."
    def IsInf(self, X: Any, *, detect_negative: int | None = 1, detect_positive: int | None = 1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's IsInf. Gives Y."
    def IsNaN(self, X: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's IsNaN. Gives Y."
    def KeyedUniformLike(self, X: Any, key: Any, *, stream: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "Uniform float32 numbers in [0, 1), in X's shape. The same key and stream give the same numbers. Gives Y."
    def LRN(self, X: Any, *, alpha: float | None = 0.0001, beta: float | None = 0.75, bias: float | None = 1.0, order: str | None = 'NCHW', size: int, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's LRN. Gives Y."
    def LSTM(self, X: Any, W: Any, R: Any, B: Any = None, sequence_lens: Any = None, initial_h: Any = None, initial_c: Any = None, P: Any = None, *, activation_alpha: Iterable[float] | None = None, activation_beta: Iterable[float] | None = None, activations: Iterable[str] | None = None, clip: float | None = None, direction: str | None = 'forward', hidden_size: int | None = None, input_forget: int | None = 0, layout: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's LSTM. Gives Y, Y_h, Y_c."
    def LabelEncoder(self, X: Any, *, default_float: float | None = -0.0, default_int64: int | None = -1, default_string: str | None = '_Unused', default_tensor: Any = None, keys_floats: Iterable[float] | None = None, keys_int64s: Iterable[int] | None = None, keys_strings: Iterable[str] | None = None, keys_tensor: Any = None, values_floats: Iterable[float] | None = None, values_int64s: Iterable[int] | None = None, values_strings: Iterable[str] | None = None, values_tensor: Any = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's LabelEncoder. Gives Y."
    def LayerNormalization(self, X: Any, Scale: Any, B: Any = None, *, axis: int | None = -1, epsilon: float | None = 1e-05, stash_type: int | None = 1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's LayerNormalization. Gives Y, Mean, InvStdDev."
    def LeakyRelu(self, X: Any, *, alpha: float | None = 0.01, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's LeakyRelu. Gives Y."
    def Less(self, A: Any, B: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Less. Gives C."
    def LessOrEqual(self, A: Any, B: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's LessOrEqual. Gives C."
    def LinearAttention(self, query: Any, key: Any, value: Any, past_state: Any = None, decay: Any = None, beta: Any = None, *, chunk_size: int | None = 64, kv_num_heads: int, q_num_heads: int, scale: float | None = 0.0, update_rule: str | None = 'gated_delta', v_num_heads: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's LinearAttention. Gives output, present_state, states."
    def LinearClassifier(self, X: Any, *, classlabels_ints: Iterable[int] | None = None, classlabels_strings: Iterable[str] | None = None, coefficients: Iterable[float], intercepts: Iterable[float] | None = None, multi_class: int | None = 0, post_transform: str | None = 'NONE', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's LinearClassifier. Gives Y, Z."
    def LinearRecurrence(self, A: Any, B: Any, axis: Any, *, reverse: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        'Y[t] = A[t] * Y[t - 1] + B[t] along an axis, from Y[0] = B[0]. With `reverse` it starts from the end. Gives Y.'
    def LinearRegressor(self, X: Any, *, coefficients: Iterable[float] | None = None, intercepts: Iterable[float] | None = None, post_transform: str | None = 'NONE', targets: int | None = 1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's LinearRegressor. Gives Y."
    def Log(self, input: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Log. Gives output."
    def Log1p(self, input: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Log1p. Gives output."
    def LogCumSumExp(self, X: Any, *, axis: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's LogCumSumExp. Gives Y."
    def LogSoftmax(self, input: Any, *, axis: int | None = -1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's LogSoftmax. Gives output."
    def Loop(self, M: Any = None, cond: Any = None, *v_initial: Any, body: Any, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's Loop. Gives v_final_and_scan_outputs."
    def LpNormalization(self, input: Any, *, axis: int | None = -1, p: int | None = 2, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's LpNormalization. Gives output."
    def LpPool(self, X: Any, *, auto_pad: str | None = 'NOTSET', ceil_mode: int | None = 0, dilations: int | Iterable[int] | None = None, kernel_shape: int | Iterable[int], order: str | None = 'NCHW', overhang: int | None = 0, p: int | None = 2, pads: int | Iterable[int] | None = None, strides: int | Iterable[int] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's LpPool. Gives Y."
    def MapToRow(self, X: Any, *, dtype: Any, int64_vocabulary: Iterable[int] | None = None, string_vocabulary: Iterable[str] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "DictVectorizer, told the element type of the map's values, which a dict does not record. Gives Y."
    def MatMul(self, A: Any, B: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's MatMul. Gives Y."
    def MatMulInteger(self, A: Any, B: Any, a_zero_point: Any = None, b_zero_point: Any = None, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's MatMulInteger. Gives Y."
    def Max(self, *data_0: Any, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Max. Gives max."
    def MaxPool(self, X: Any, *, auto_pad: str | None = 'NOTSET', ceil_mode: int | None = 0, dilations: int | Iterable[int] | None = None, kernel_shape: int | Iterable[int], order: str | None = 'NCHW', overhang: int | None = 0, pads: int | Iterable[int] | None = None, storage_order: int | None = 0, strides: int | Iterable[int] | None = None, ties: str | None = 'first', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's MaxPool. Gives Y, Indices."
    def MaxPoolGradient(self, X: Any, dY: Any, *, auto_pad: str | None = 'NOTSET', ceil_mode: int | None = 0, dilations: int | Iterable[int] | None = None, kernel_shape: int | Iterable[int], order: str | None = 'NCHW', overhang: int | None = 0, pads: int | Iterable[int] | None = None, strides: int | Iterable[int] | None = None, ties: str | None = 'first', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "MaxPool's gradient: each window's dY goes to its first maximum, or in full to each one if `ties` says all. Gives dX."
    def MaxRoiPool(self, X: Any, rois: Any, *, pooled_shape: Iterable[int], spatial_scale: float | None = 1.0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's MaxRoiPool. Gives Y."
    def MaxUnpool(self, X: Any, I: Any, output_shape: Any = None, *, kernel_shape: int | Iterable[int], pads: int | Iterable[int] | None = None, strides: int | Iterable[int] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's MaxUnpool. Gives output."
    def Mean(self, *data_0: Any, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Mean. Gives mean."
    def MeanVarianceNormalization(self, X: Any, *, axes: Iterable[int] | None = (0, 2, 3), epsilon: float | None = 1e-09, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's MeanVarianceNormalization. Gives Y."
    def MelWeightMatrix(self, num_mel_bins: Any, dft_length: Any, sample_rate: Any, lower_edge_hertz: Any, upper_edge_hertz: Any, *, output_datatype: Any = 1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's MelWeightMatrix. Gives output."
    def Min(self, *data_0: Any, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Min. Gives min."
    def Mish(self, X: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Mish. Gives Y."
    def Mod(self, A: Any, B: Any, *, fmod: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Mod. Gives C."
    def Momentum(self, R: Any, T: Any, *inputs: Any, alpha: float, beta: float, mode: str, norm_coefficient: float, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's Momentum. Gives outputs."
    def Mul(self, A: Any, B: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Mul. Gives C."
    def Multinomial(self, input: Any, *, dtype: Any = 6, sample_size: int | None = 1, seed: float | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Multinomial. Gives output."
    def Neg(self, X: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Neg. Gives Y."
    def NegativeLogLikelihoodLoss(self, input: Any, target: Any, weight: Any = None, *, ignore_index: int | None = None, reduction: str | None = 'mean', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's NegativeLogLikelihoodLoss. Gives loss."
    def NonMaxSuppression(self, boxes: Any, scores: Any, max_output_boxes_per_class: Any = None, iou_threshold: Any = None, score_threshold: Any = None, *, center_point_box: int | None = 0, room: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's NonMaxSuppression. Gives selected_indices."
    def NonZero(self, X: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's NonZero. Gives Y."
    def Normalizer(self, X: Any, *, norm: str | None = 'MAX', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Normalizer. Gives Y."
    def Not(self, X: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Not. Gives Y."
    def OneHot(self, indices: Any, depth: Any, values: Any, *, axis: int | None = -1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's OneHot. Gives output."
    def OneHotEncoder(self, X: Any, *, cats_int64s: Iterable[int] | None = None, cats_strings: Iterable[str] | None = None, zeros: int | None = 1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's OneHotEncoder. Gives Y."
    def Optional(self, input: Any = None, *, type: Any = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Optional. Gives output."
    def OptionalGetElement(self, input: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's OptionalGetElement. Gives output."
    def OptionalHasElement(self, input: Any = None, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's OptionalHasElement. Gives output."
    def Or(self, A: Any, B: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Or. Gives C."
    def PRelu(self, X: Any, slope: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's PRelu. Gives Y."
    def Pack(self, X: Any, *, axis: int | None = -1, bits: int | None = None, group_size: int | None = None, output_type: int | None = 2, radix: int | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Pack. Gives Y."
    def Pad(self, data: Any, pads: Any, constant_value: Any = None, axes: Any = None, *, mode: str | None = 'constant', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Pad. Gives output."
    def PadGradient(self, dY: Any, pads: Any, axes: Any = None, *, mode: str | None = 'constant', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        'The adjoint of Pad: adds each cell of dY into the cell that Pad read it from. Gives dX.'
    def PadImage(self, X: Any, *, mode: str | None = 'constant', order: str | None = 'NCHW', pads: int | Iterable[int], value: Any = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        'Pads or crops the spatial axes of an image. `pads` lists all begins, then all ends. Gives Y.'
    def PadImageGradient(self, dY: Any, *, mode: str | None = 'constant', order: str | None = 'NCHW', pads: int | Iterable[int], name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        'The adjoint of PadImage: adds each cell of dY into the cell that PadImage read it from. Gives dX.'
    def Pow(self, X: Any, Y: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Pow. Gives Z."
    def QLinearConv(self, x: Any, x_scale: Any, x_zero_point: Any, w: Any, w_scale: Any, w_zero_point: Any, y_scale: Any, y_zero_point: Any, B: Any = None, *, auto_pad: str | None = 'NOTSET', dilations: int | Iterable[int] | None = None, group: int | None = 1, kernel_shape: int | Iterable[int] | None = None, pads: int | Iterable[int] | None = None, strides: int | Iterable[int] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's QLinearConv. Gives y."
    def QLinearMatMul(self, a: Any, a_scale: Any, a_zero_point: Any, b: Any, b_scale: Any, b_zero_point: Any, y_scale: Any, y_zero_point: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's QLinearMatMul. Gives y."
    def QuantizeLinear(self, x: Any, y_scale: Any, y_zero_point: Any = None, *, axis: int | None = 1, block_size: int | None = 0, output_dtype: Any = 0, precision: int | None = 0, saturate: int | None = 1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's QuantizeLinear. Gives y."
    def RMSNormalization(self, X: Any, scale: Any, *, axis: int | None = -1, epsilon: float | None = 1e-05, stash_type: int | None = 1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's RMSNormalization. Gives Y."
    def RNN(self, X: Any, W: Any, R: Any, B: Any = None, sequence_lens: Any = None, initial_h: Any = None, *, activation_alpha: Iterable[float] | None = None, activation_beta: Iterable[float] | None = None, activations: Iterable[str] | None = ('Tanh', 'Tanh'), clip: float | None = None, direction: str | None = 'forward', hidden_size: int | None = None, layout: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's RNN. Gives Y, Y_h."
    def RandomNormal(self, *, dtype: Any = 1, mean: float | None = 0.0, scale: float | None = 1.0, seed: float | None = None, shape: Iterable[int], name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's RandomNormal. Gives output."
    def RandomNormalLike(self, input: Any, *, dtype: Any = None, mean: float | None = 0.0, scale: float | None = 1.0, seed: float | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's RandomNormalLike. Gives output."
    def RandomUniform(self, *, dtype: Any = 1, high: float | None = 1.0, low: float | None = 0.0, seed: float | None = None, shape: Iterable[int], name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's RandomUniform. Gives output."
    def RandomUniformLike(self, input: Any, *, dtype: Any = None, high: float | None = 1.0, low: float | None = 0.0, seed: float | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's RandomUniformLike. Gives output."
    def Range(self, start: Any, limit: Any, delta: Any, *, stash_type: int | None = 1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Range. Gives output."
    def Reciprocal(self, X: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Reciprocal. Gives Y."
    def RecurrentGradient(self, X: Any, W: Any, R: Any, B: Any = None, sequence_lens: Any = None, initial_h: Any = None, initial_c: Any = None, P: Any = None, dY: Any = None, dY_h: Any = None, dY_c: Any = None, *, activation_alpha: Iterable[float] | None = None, activation_beta: Iterable[float] | None = None, activations: Iterable[str] | None = None, clip: float | None = None, direction: str | None = 'forward', hidden_size: int | None = None, input_forget: int | None = 0, layer: str, layout: int | None = 0, linear_before_reset: int | None = 0, wanted: Iterable[int], name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        'The gradients of the inputs at the `wanted` positions of the RNN, GRU or LSTM that `layer` names. Gives gradients.'
    def ReduceL1(self, data: Any, axes: Any = None, *, keepdims: int | None = 1, noop_with_empty_axes: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ReduceL1. Gives reduced."
    def ReduceL2(self, data: Any, axes: Any = None, *, keepdims: int | None = 1, noop_with_empty_axes: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ReduceL2. Gives reduced."
    def ReduceLogSum(self, data: Any, axes: Any = None, *, keepdims: int | None = 1, noop_with_empty_axes: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ReduceLogSum. Gives reduced."
    def ReduceLogSumExp(self, data: Any, axes: Any = None, *, keepdims: int | None = 1, noop_with_empty_axes: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ReduceLogSumExp. Gives reduced."
    def ReduceMax(self, data: Any, axes: Any = None, *, keepdims: int | None = 1, noop_with_empty_axes: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ReduceMax. Gives reduced."
    def ReduceMean(self, data: Any, axes: Any = None, *, keepdims: int | None = 1, noop_with_empty_axes: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ReduceMean. Gives reduced."
    def ReduceMin(self, data: Any, axes: Any = None, *, keepdims: int | None = 1, noop_with_empty_axes: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ReduceMin. Gives reduced."
    def ReduceProd(self, data: Any, axes: Any = None, *, keepdims: int | None = 1, noop_with_empty_axes: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ReduceProd. Gives reduced."
    def ReduceSum(self, data: Any, axes: Any = None, *, keepdims: int | None = 1, noop_with_empty_axes: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ReduceSum. Gives reduced."
    def ReduceSumSquare(self, data: Any, axes: Any = None, *, keepdims: int | None = 1, noop_with_empty_axes: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ReduceSumSquare. Gives reduced."
    def RegexFullMatch(self, X: Any, *, pattern: str | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's RegexFullMatch. Gives Y."
    def Relu(self, X: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Relu. Gives Y."
    def Reshape(self, data: Any, shape: Any, *, allowzero: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Reshape. Gives reshaped."
    def Resize(self, X: Any, roi: Any = None, scales: Any = None, sizes: Any = None, *, antialias: int | None = 0, axes: Iterable[int] | None = None, coordinate_transformation_mode: str | None = 'half_pixel', cubic_coeff_a: float | None = -0.75, exclude_outside: int | None = 0, extrapolation_value: float | None = 0.0, keep_aspect_ratio_policy: str | None = 'stretch', mode: str | None = 'nearest', nearest_mode: str | None = 'round_prefer_floor', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Resize. Gives Y."
    def ResizeGradient(self, dY: Any, input_shape: Any, roi: Any = None, scales: Any = None, sizes: Any = None, *, antialias: int | None = 0, axes: Iterable[int] | None = None, coordinate_transformation_mode: str | None = 'half_pixel', cubic_coeff_a: float | None = -0.75, exclude_outside: int | None = 0, keep_aspect_ratio_policy: str | None = 'stretch', mode: str | None = 'nearest', nearest_mode: str | None = 'round_prefer_floor', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        'The adjoint of Resize: shares each cell of dY among the cells that it was interpolated from. Gives dX.'
    def ReverseSequence(self, input: Any, sequence_lens: Any, *, batch_axis: int | None = 1, time_axis: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ReverseSequence. Gives Y."
    def RoiAlign(self, X: Any, rois: Any, batch_indices: Any, *, coordinate_transformation_mode: str | None = 'half_pixel', mode: str | None = 'avg', output_height: int | None = 1, output_width: int | None = 1, sampling_ratio: int | None = 0, spatial_scale: float | None = 1.0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's RoiAlign. Gives Y."
    def RotaryEmbedding(self, X: Any, cos_cache: Any, sin_cache: Any, position_ids: Any = None, *, interleaved: int | None = 0, num_heads: int | None = None, rotary_embedding_dim: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's RotaryEmbedding. Gives Y."
    def Round(self, X: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Round. Gives Y."
    def STFT(self, signal: Any, frame_step: Any, window: Any = None, frame_length: Any = None, *, onesided: int | None = 1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's STFT. Gives output."
    def SVMClassifier(self, X: Any, *, classlabels_ints: Iterable[int] | None = None, classlabels_strings: Iterable[str] | None = None, coefficients: Iterable[float] | None = None, kernel_params: Iterable[float] | None = None, kernel_type: str | None = 'LINEAR', post_transform: str | None = 'NONE', prob_a: Iterable[float] | None = None, prob_b: Iterable[float] | None = None, rho: Iterable[float] | None = None, support_vectors: Iterable[float] | None = None, vectors_per_class: Iterable[int] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's SVMClassifier. Gives Y, Z."
    def SVMRegressor(self, X: Any, *, coefficients: Iterable[float] | None = None, kernel_params: Iterable[float] | None = None, kernel_type: str | None = 'LINEAR', n_supports: int | None = 0, one_class: int | None = 0, post_transform: str | None = 'NONE', rho: Iterable[float] | None = None, support_vectors: Iterable[float] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's SVMRegressor. Gives Y."
    def Scaler(self, X: Any, *, offset: Iterable[float] | None = None, scale: Iterable[float] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Scaler. Gives Y."
    def Scan(self, *initial_state_and_scan_inputs: Any, body: Any, num_scan_inputs: int, scan_input_axes: Iterable[int] | None = None, scan_input_directions: Iterable[int] | None = None, scan_output_axes: Iterable[int] | None = None, scan_output_directions: Iterable[int] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's Scan. Gives final_state_and_scan_outputs."
    def ScatterElements(self, data: Any, indices: Any, updates: Any, *, axis: int | None = 0, reduction: str | None = 'none', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ScatterElements. Gives output."
    def ScatterND(self, data: Any, indices: Any, updates: Any, *, reduction: str | None = 'none', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ScatterND. Gives output."
    def Selu(self, X: Any, *, alpha: float | None = 1.6732632, gamma: float | None = 1.050701, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Selu. Gives Y."
    def SequenceAt(self, input_sequence: Any, position: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's SequenceAt. Gives tensor."
    def SequenceConstruct(self, *inputs: Any, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's SequenceConstruct. Gives output_sequence."
    def SequenceEmpty(self, *, dtype: Any = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's SequenceEmpty. Gives output."
    def SequenceErase(self, input_sequence: Any, position: Any = None, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's SequenceErase. Gives output_sequence."
    def SequenceInsert(self, input_sequence: Any, tensor: Any, position: Any = None, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's SequenceInsert. Gives output_sequence."
    def SequenceLength(self, input_sequence: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's SequenceLength. Gives length."
    def SequenceMap(self, input_sequence: Any, *additional_inputs: Any, body: Any, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's SequenceMap. Gives out_sequence."
    def Shape(self, data: Any, *, end: int | None = None, start: int | None = 0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Shape. Gives shape."
    def Shrink(self, input: Any, *, bias: float | None = 0.0, lambd: float | None = 0.5, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Shrink. Gives output."
    def Sigmoid(self, X: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Sigmoid. Gives Y."
    def Sign(self, input: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Sign. Gives output."
    def Sin(self, input: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Sin. Gives output."
    def Sinh(self, input: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Sinh. Gives output."
    def Size(self, data: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Size. Gives size."
    def Slice(self, data: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Slice. Gives output."
    def SliceGradient(self, dY: Any, input_shape: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        'The adjoint of Slice: zeros of `input_shape`, with dY in the cells that Slice reads. Gives dX.'
    def Softmax(self, input: Any, *, axis: int | None = -1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Softmax. Gives output."
    def SoftmaxCrossEntropyLoss(self, scores: Any, labels: Any, weights: Any = None, *, ignore_index: int | None = None, reduction: str | None = 'mean', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's SoftmaxCrossEntropyLoss. Gives output, log_prob."
    def Softplus(self, X: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Softplus. Gives Y."
    def Softsign(self, input: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Softsign. Gives output."
    def SpaceToDepth(self, input: Any, *, blocksize: int, mode: str | None = 'DCR', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's SpaceToDepth. Gives output."
    def Split(self, input: Any, split: Any = None, *, axis: int | None = 0, num_outputs: int | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's Split. Gives outputs."
    def SplitToSequence(self, input: Any, split: Any = None, *, axis: int | None = 0, keepdims: int | None = 1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's SplitToSequence. Gives output_sequence."
    def Sqrt(self, X: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Sqrt. Gives Y."
    def Squeeze(self, data: Any, axes: Any = None, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Squeeze. Gives squeezed."
    def StopGradient(self, X: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        'Passes X on, and lets no gradient back. Gives Y.'
    def StraightThrough(self, X: Any, value: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        'Gives `value`, which is X computed another way, and passes the gradient to X. Gives Y.'
    def StringConcat(self, X: Any, Y: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's StringConcat. Gives Z."
    def StringNormalizer(self, X: Any, *, case_change_action: str | None = 'NONE', is_case_sensitive: int | None = 0, locale: str | None = None, stopwords: Iterable[str] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's StringNormalizer. Gives Y."
    def StringSplit(self, X: Any, *, delimiter: str | None = None, maxsplit: int | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's StringSplit. Gives Y, Z."
    def Sub(self, A: Any, B: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Sub. Gives C."
    def Sum(self, *data_0: Any, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Sum. Gives sum."
    def SumToShape(self, X: Any, shape: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "The adjoint of broadcasting: sums X over the axes along which `shape` would be broadcast to X's. Gives Y."
    def SwiGLU(self, A: Any, B: Any, *, alpha: float | None = 1.0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's SwiGLU. Gives Y."
    def Swish(self, X: Any, *, alpha: float | None = 1.0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Swish. Gives Y."
    def Tan(self, input: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Tan. Gives output."
    def Tanh(self, input: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Tanh. Gives output."
    def TensorScatter(self, past_cache: Any, update: Any, write_indices: Any = None, *, axis: int | None = -2, mode: str | None = 'linear', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's TensorScatter. Gives present_cache."
    def TfIdfVectorizer(self, X: Any, *, max_gram_length: int, max_skip_count: int, min_gram_length: int, mode: str, ngram_counts: Iterable[int], ngram_indexes: Iterable[int], pool_int64s: Iterable[int] | None = None, pool_strings: Iterable[str] | None = None, weights: Iterable[float] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's TfIdfVectorizer. Gives Y."
    def ThresholdedRelu(self, X: Any, *, alpha: float | None = 1.0, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ThresholdedRelu. Gives Y."
    def Tile(self, input: Any, repeats: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Tile. Gives output."
    def Tokenizer(self, X: Any, *, mark: int, mincharnum: int, pad_value: str, separators: Iterable[str] | None = None, tokenexp: str | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        'Cuts each string into tokens along a new last axis, which `pad_value` fills. They are the longest matches of `tokenexp`, or what lies between the matches of each of `separators` in turn; both are in RE2\'s syntax. With a `tokenexp` of "." or one empty separator they are the characters. Tokens of fewer than `mincharnum` characters are dropped, and `mark` puts U+0002 before each string\'s tokens and U+0003 after them. Gives Y.'
    def TopK(self, X: Any, K: Any, *, axis: int | None = -1, largest: int | None = 1, sorted: int | None = 1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's TopK. Gives Values, Indices."
    def Transpose(self, data: Any, *, perm: Iterable[int] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Transpose. Gives transposed."
    def TreeEnsemble(self, X: Any, *, aggregate_function: int | None = 1, leaf_targetids: Iterable[int], leaf_weights: Any, membership_values: Any = None, n_targets: int | None = None, nodes_falseleafs: Iterable[int], nodes_falsenodeids: Iterable[int], nodes_featureids: Iterable[int], nodes_hitrates: Any = None, nodes_missing_value_tracks_true: Iterable[int] | None = None, nodes_modes: Any, nodes_splits: Any, nodes_trueleafs: Iterable[int], nodes_truenodeids: Iterable[int], post_transform: int | None = 0, tree_roots: Iterable[int], name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's TreeEnsemble. Gives Y."
    def TreeEnsembleClassifier(self, X: Any, *, base_values: Iterable[float] | None = None, base_values_as_tensor: Any = None, class_ids: Iterable[int] | None = None, class_nodeids: Iterable[int] | None = None, class_treeids: Iterable[int] | None = None, class_weights: Iterable[float] | None = None, class_weights_as_tensor: Any = None, classlabels_int64s: Iterable[int] | None = None, classlabels_strings: Iterable[str] | None = None, nodes_falsenodeids: Iterable[int] | None = None, nodes_featureids: Iterable[int] | None = None, nodes_hitrates: Iterable[float] | None = None, nodes_hitrates_as_tensor: Any = None, nodes_missing_value_tracks_true: Iterable[int] | None = None, nodes_modes: Iterable[str] | None = None, nodes_nodeids: Iterable[int] | None = None, nodes_treeids: Iterable[int] | None = None, nodes_truenodeids: Iterable[int] | None = None, nodes_values: Iterable[float] | None = None, nodes_values_as_tensor: Any = None, post_transform: str | None = 'NONE', name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's TreeEnsembleClassifier. Gives Y, Z."
    def TreeEnsembleRegressor(self, X: Any, *, aggregate_function: str | None = 'SUM', base_values: Iterable[float] | None = None, base_values_as_tensor: Any = None, n_targets: int | None = None, nodes_falsenodeids: Iterable[int] | None = None, nodes_featureids: Iterable[int] | None = None, nodes_hitrates: Iterable[float] | None = None, nodes_hitrates_as_tensor: Any = None, nodes_missing_value_tracks_true: Iterable[int] | None = None, nodes_modes: Iterable[str] | None = None, nodes_nodeids: Iterable[int] | None = None, nodes_treeids: Iterable[int] | None = None, nodes_truenodeids: Iterable[int] | None = None, nodes_values: Iterable[float] | None = None, nodes_values_as_tensor: Any = None, post_transform: str | None = 'NONE', target_ids: Iterable[int] | None = None, target_nodeids: Iterable[int] | None = None, target_treeids: Iterable[int] | None = None, target_weights: Iterable[float] | None = None, target_weights_as_tensor: Any = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's TreeEnsembleRegressor. Gives Y."
    def Trilu(self, input: Any, k: Any = None, *, upper: int | None = 1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Trilu. Gives output."
    def Unfold(self, X: Any, *, dim: int, size: int, step: int, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        'Cuts axis `dim` into windows of `size` cells, `step` apart. Their cells go on a new last axis. Gives Y.'
    def UnfoldBackward(self, dY: Any, input_shape: Any, *, dim: int, size: int, step: int, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        'The adjoint of Unfold: adds each cell of dY into the cell that Unfold read it from. Gives dX.'
    def Unique(self, X: Any, *, axis: int | None = None, sorted: int | None = 1, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Any:
        "ONNX's Unique. Gives Y, indices, inverse_indices, counts."
    def Unpack(self, X: Any, count: Any, *, axis: int | None = -1, bits: int | None = None, group_size: int | None = None, radix: int | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Unpack. Gives Y."
    def Unsqueeze(self, data: Any, axes: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Unsqueeze. Gives expanded."
    def Where(self, condition: Any, X: Any, Y: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Where. Gives output."
    def Xor(self, A: Any, B: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's Xor. Gives C."
    def ZeroSequence(self, X: Any, *, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        'A sequence of zeros, shaped like the items of X. Gives Y.'
    def ZipMap(self, X: Any, *, classlabels_int64s: Iterable[int] | None = None, classlabels_strings: Iterable[str] | None = None, name: str | Sequence[str] | None = None, outputs: int | None = None) -> Value:
        "ONNX's ZipMap. Gives Z."
