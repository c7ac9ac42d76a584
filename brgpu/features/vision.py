"""A frozen vision transformer of any of `families.py`, run on brgpu's kernels."""

from collections.abc import Container
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.features.families import FAMILIES, Family
from brgpu.features.hub import read_config, read_preprocessing
from brgpu.kernels.attention import attention
from brgpu.kernels.linear import Linear, fastest_dtype

#: From a config's `hidden_act` to the `approximate` argument of torch's GELU.
_GELUS = {"gelu": "none", "gelu_pytorch_tanh": "tanh", "gelu_new": "tanh"}


class _Affine(NamedTuple):
    """The parameters of a linear map or of a layer norm."""

    weight: Tensor
    bias: Tensor


class VisionOutput(NamedTuple):
    """One forward pass, at its H x W patches.

    Attributes:
        pooled: (B, D) float32, a vector for each image.
        tokens: (B, H, W, D) float32, from the last layer.
        hidden: (B, H, W, L, D) tokens after the L layers that were asked for, each normalised to
            a mean of 0 and a variance of 1.
    """

    pooled: Tensor
    tokens: Tensor
    hidden: Tensor


class _Weights:
    """A checkpoint's tensors, mapped from the disk until they are asked for."""

    def __init__(self, folder: Path, prefix: str, device: torch.device) -> None:
        self._folder = folder
        self._device = device
        try:
            files = [load_file(path) for path in sorted(folder.glob("model*.safetensors"))]
        except SafetensorError as error:
            raise BrgpuError(f"The weights in {folder} are damaged: {error}.") from error
        self._tensors = {
            name.removeprefix(f"{prefix}."): value for file in files for name, value in file.items()
        }

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise BrgpuError(f"The model in {self._folder} lacks weights, such as {name}.")
        return self._tensors[name].to(self._device, torch.float32, copy=True)

    def affine(self, name: str) -> _Affine:
        return _Affine(self[f"{name}.weight"], self[f"{name}.bias"])


class _Layer:
    """Attention and an MLP, each with its norm and its layer scale folded into its linear maps.

    If it is `precise`, the two maps that follow a norm never multiply in 8 bits.
    """

    def __init__(
        self, weights: _Weights, family: Family, number: int, eps: float, gelu: str, precise: bool
    ) -> None:
        prefix = f"{family.layers}.{number}."

        def read(name: str) -> _Affine:
            return weights.affine(prefix + name)

        def scaled(linear: _Affine, scale_name: str) -> Linear:
            if prefix + scale_name not in weights:
                return Linear(*linear)
            scale = weights[prefix + scale_name]
            return Linear(linear.weight * scale[:, None], linear.bias * scale)

        *qkv, output = map(read, family.attention)
        attention_norm, mlp_norm = map(read, family.norms)
        self._qkv = Linear(
            torch.cat([part.weight for part in qkv]),
            torch.cat([part.bias for part in qkv]),
            (*attention_norm, eps),
            precise=precise,
        )
        self._output = scaled(output, "layer_scale1.lambda1")

        mlp = family.mlp
        if family.gated_mlp and f"{prefix}{family.gated_mlp[0]}.weight" in weights:
            mlp = family.gated_mlp
        self._gated = mlp == family.gated_mlp
        up, down = map(read, mlp)
        self._up = Linear(*up, (*mlp_norm, eps), None if self._gated else gelu, precise=precise)
        self._down = scaled(down, "layer_scale2.lambda1")

    def __call__(self, x: Tensor, heads: int) -> None:
        """Update the (B, N, D) tokens `x` in place."""
        self._output(attention(self._qkv(x).unflatten(2, (3, heads, -1))), x)
        hidden = self._up(x)
        if self._gated:
            gate, value = hidden.chunk(2, -1)
            hidden = F.silu(gate) * value
        self._down(hidden, x)


class _AttentionPool:
    """SigLIP's head: attention to one fixed query, which folds into the keys' weights."""

    def __init__(self, weights: _Weights, heads: int, eps: float, gelu: str) -> None:
        query, key, value = weights["head.attention.in_proj_weight"].chunk(3)
        query_bias, _, value_bias = weights["head.attention.in_proj_bias"].chunk(3)
        probe = F.linear(weights["head.probe"][0, 0], query, query_bias).view(heads, 1, -1)
        self._probe = (probe @ key.unflatten(0, (heads, -1)))[:, 0] / probe.shape[2] ** 0.5
        self._value = value.unflatten(0, (heads, -1))
        self._values_of_all_heads = Linear(value, torch.zeros_like(value_bias), precise=True)
        weight, bias = weights.affine("head.attention.out_proj")
        self._output = Linear(weight, bias + weight @ value_bias, precise=True)
        norm = (*weights.affine("head.layernorm"), eps)
        self._up = Linear(*weights.affine("head.mlp.fc1"), norm, gelu, precise=True)
        self._down = Linear(*weights.affine("head.mlp.fc2"), precise=True)

    def __call__(self, tokens: Tensor) -> Tensor:
        """(B, N, D) -> (B, D)."""
        means = (self._probe @ tokens.mT).softmax(2) @ tokens
        return self._finish(torch.einsum("bhd,hed->bhe", means, self._value).flatten(1))

    def project(self, means: Tensor) -> Tensor:
        """Take (N, D) means of tokens to the (N, D) vectors that attending to them would give."""
        return self._finish(self._values_of_all_heads(means))

    def _finish(self, values: Tensor) -> Tensor:
        pooled = self._output(values)
        return self._down(self._up(pooled), pooled)


class Vision:
    """The image network in a folder that `hub.fetch` gave. Images are (B, 3, H, W) uint8.

    Its first `precise_layers` keep more bits on a CPU that would multiply in 8.

    Attributes:
        patch: The side of the square that a token stands for, in pixels.
    """

    def __init__(self, folder: Path, device: torch.device, precise_layers: int = 0) -> None:
        config = read_config(folder)
        family = FAMILIES[config["model_type"]]
        config = config.get("vision_config", config)
        weights = _Weights(folder, family.prefix, device)
        activation = config.get("hidden_act", family.activation)
        if activation not in _GELUS:
            raise BrgpuError(f"The model in {folder} uses {activation}; only GELU is supported.")
        gelu = _GELUS[activation]
        self._heads = config.get("num_attention_heads", 12)
        self._eps = config.get("layer_norm_eps", 1e-6)
        self._dtype = torch.float32 if device.type == "cpu" else fastest_dtype(device)

        preprocessing = read_preprocessing(folder)
        self._mean = 255 * torch.tensor(preprocessing["image_mean"], device=device).view(3, 1, 1)
        self._std = 255 * torch.tensor(preprocessing["image_std"], device=device).view(3, 1, 1)
        embedding = weights.affine(family.patch_embedding)
        self.patch: int = embedding.weight.shape[-1]
        self._embed = Linear(embedding.weight.flatten(1), embedding.bias, precise=True)
        self._layers = [
            _Layer(weights, family, number, self._eps, gelu, number < precise_layers)
            for number in range(config.get("num_hidden_layers", 12))
        ]
        self._norm = _Affine(*(part.to(self._dtype) for part in weights.affine(family.final_norm)))

        # The leading tokens come before those of the patches: the class token, then any registers.
        positions = weights[family.positions].flatten(0, -2)
        self._pool = None
        if family.class_token:
            self._leading = positions[:1] + weights[family.class_token][0]
        else:
            self._leading = positions[:0]
            self._pool = _AttentionPool(weights, self._heads, self._eps, gelu)
        self._patch_positions = positions[len(self._leading) :]
        self._positions = lru_cache(16)(self._resized_positions)
        self._has_registers = False
        if family.registers and config.get("num_register_tokens"):
            self._has_registers = True
            self._leading = torch.cat([self._leading, weights[family.registers][0]])

    def _resized_positions(self, rows: int, columns: int) -> Tensor:
        """The (rows * columns, D) position embeddings for a grid of patches."""
        side = round(len(self._patch_positions) ** 0.5)
        grid = self._patch_positions.T.reshape(1, -1, side, side)
        grid = F.interpolate(grid, (rows, columns), mode="bicubic", antialias=self._has_registers)
        return grid[0].flatten(1).T.contiguous().to(self._dtype)

    @torch.no_grad()
    def _run(self, images: Tensor, layers: Container[int] = ()) -> tuple[Tensor, list[Tensor]]:
        """Return the (B, N, D) output, and the normalised tokens after each of `layers`."""
        pixels = ((images - self._mean) / self._std).to(self._dtype)
        patches = pixels.unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch)
        x = self._embed(patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2))
        x += self._positions(*patches.shape[2:4])
        x = torch.cat([self._leading.to(x).expand(len(x), -1, -1), x], 1)
        hidden = []
        for number, layer in enumerate(self._layers, 1):
            layer(x, self._heads)
            if number in layers:
                hidden.append(F.layer_norm(x, x.shape[2:]))
        return F.layer_norm(x, x.shape[2:], self._norm.weight, self._norm.bias, self._eps), hidden

    def _grid(self, tokens: Tensor, images: Tensor) -> Tensor:
        """(B, N, ...) tokens -> (B, H / patch, W / patch, ...), without the leading ones."""
        return tokens[:, len(self._leading) :].unflatten(1, (images.shape[2] // self.patch, -1))

    def _pooled(self, tokens: Tensor) -> Tensor:
        return self._pool(tokens) if self._pool else tokens[:, 0]

    def tokens(self, images: Tensor) -> Tensor:
        """Return the last layer's token for each patch, as (B, H / patch, W / patch, D)."""
        tokens, _ = self._run(images)
        return self._grid(tokens, images)

    def pooled(self, images: Tensor) -> Tensor:
        """Return one vector for each image, as (B, D) float32."""
        tokens, _ = self._run(images)
        return self._pooled(tokens.float())

    def forward(self, images: Tensor, layers: Container[int]) -> VisionOutput:
        """Return `pooled`, `tokens`, and the tokens after `layers`, which count from 1."""
        tokens, hidden = self._run(images, layers)
        tokens = tokens.float()
        hidden_grid = self._grid(torch.stack(hidden, 2), images)
        return VisionOutput(self._pooled(tokens), self._grid(tokens, images), hidden_grid)

    def project(self, means: Tensor) -> Tensor:
        """Take (N, D) means of `tokens` to vectors in the space of `pooled`."""
        return self._pool.project(means) if self._pool else means
