"""A frozen decoder whose large matrix products run in int8, for sampling tokens and scoring replies.

The quantization scales are static, so a row's result does not depend on the other rows of the batch.
"""

import copy
import math

import torch
from torch import Tensor, nn

from ndg_rl.kernels import one_row
from ndg_rl.kernels.int8 import Int8Product
from ndg_rl.models.decoder import Condition, Decoder, Featurizer
from ndg_rl.models.streams import draw_uniforms, seeded

_CLIP_THRESHOLD = 128 / 26
"""The number of standard deviations at which features are clipped. Its reciprocal is exact in bfloat16."""


def _create_rotation(size: int) -> Tensor:
    """Return a `[size, size]` orthogonal matrix that mixes all channels.

    It preserves the mean, so it commutes with layer normalization.
    """
    angles = 2 * math.pi * torch.from_numpy(draw_uniforms(seeded(0), size // 2 + 1)[0])
    angles[[0, size // 2]] = 0
    return torch.fft.irfft(torch.fft.rfft(torch.eye(size)) * torch.exp(1j * angles), size)


def _create_frozen_parameter(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values, requires_grad=False)


class QuantizedDecoder(Decoder):
    """An int8 copy of the frozen `exact_decoder`. It takes the same conditions and shares unmodified parameters.

    Its features are rotated (Ashkboos et al. 2024, QuaRot). Every channel is then approximately standard normal,
    even if the original had an outlier channel, so one quantization scale suits every row.
    """

    def __init__(self, exact_decoder: Decoder) -> None:
        # Sharing the first input projection also shares its cached gate table.
        shared_members = (
            *exact_decoder.parameters(),
            exact_decoder.bridge,
            exact_decoder.lstm.lstm_layers[0].input,
        )
        self.__setstate__(
            vars(copy.deepcopy(exact_decoder, {id(member): member for member in shared_members}))
        )
        self.rotation = rotation = _create_rotation(len(self.gain))
        for layer in (self.output, self.attended) if self.config.attends_to_words else (self.output,):
            layer.weight = _create_frozen_parameter(rotation @ layer.weight)
            layer.bias = None if layer.bias is None else _create_frozen_parameter(rotation @ layer.bias)
        # The head absorbs the gain and the inverse rotation. The new gain maps the clipping range to [-1, 1].
        self.head.embedding = _create_frozen_parameter(
            (self.head.embedding * self.gain) @ rotation.T * _CLIP_THRESHOLD
        )
        self.gain = _create_frozen_parameter(torch.full_like(self.gain, 1 / _CLIP_THRESHOLD))
        for quantized_layer in (self.head, *(lstm.recurrent for lstm in self.lstm.lstm_layers)):
            quantized_layer.product_type = Int8Product

    def _convert_condition(self, condition: Condition) -> Condition:
        if condition.is_rotated:
            return condition
        rotate = self.get_derived("rotation", lambda: self.build_product(self.rotation))
        return condition._replace(features=rotate(condition.features), is_rotated=True)

    def _create_featurizer(self) -> Featurizer:
        compute_features = super()._create_featurizer()
        return lambda *arguments: compute_features(*arguments).clamp_(-1, 1)

    def get_single_row_inputs(self, condition: Condition) -> tuple[one_row.LstmArrays, one_row.OutputArrays]:
        lstm_arrays, output_arrays = super().get_single_row_inputs(condition)
        return lstm_arrays, output_arrays._replace(clip_limit=1.0)
