"""The image networks of SigLIP and DINOv2, frozen, on brgpu's kernels."""

import json
from functools import lru_cache
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from brgpu.errors import BrgpuError
from brgpu.kernels.attention import attention
from brgpu.kernels.linear import Linear, fastest_dtype

# A layer's parts in each family's checkpoints: query, key, value, output, and the two norms.
_SIGLIP = [f"self_attn.{n}_proj" for n in ("q", "k", "v", "out")] + ["layer_norm1", "layer_norm2"]
_DINOV2 = [f"attention.attention.{n}" for n in ("query", "key", "value")]
_DINOV2 += ["attention.output.dense", "norm1", "norm2"]
_GELUS = {"gelu": "none", "gelu_pytorch_tanh": "tanh", "gelu_new": "tanh"}


class _Weights:
    """A checkpoint's tensors, mapped from the disk until they are asked for."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self._folder, self._device = folder, device
        try:
            files = [load_file(path) for path in sorted(folder.glob("model*.safetensors"))]
        except SafetensorError as error:
            raise BrgpuError(f"The weights in {folder} are damaged: {error}.") from error
        prefixes = ("vision_model", "dinov2", "dinov2_with_registers")
        self.tensors = {
            name.partition(".")[2] if name.partition(".")[0] in prefixes else name: value
            for file in files
            for name, value in file.items()
        }

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise BrgpuError(f"The model in {self._folder} lacks weights, such as {name}.")
        return self.tensors[name].to(self._device, torch.float32, copy=True)

    def pair(self, name: str) -> tuple[Tensor, Tensor]:
        return self[f"{name}.weight"], self[f"{name}.bias"]


class _Layer:
    def __init__(self, weights: _Weights, at: str, names: list[str], eps: float, gelu: str) -> None:
        *inputs, output, before, between = (weights.pair(at + name) for name in names)

        def scaled(pair: tuple[Tensor, Tensor], number: int) -> Linear:
            name = f"{at}layer_scale{number}.lambda1"
            scale = weights[name] if name in weights.tensors else torch.ones_like(pair[1])
            return Linear(pair[0] * scale[:, None], pair[1] * scale)

        weight, bias = map(torch.cat, zip(*inputs, strict=True))
        self._qkv, self._output = Linear(weight, bias, (*before, eps)), scaled(output, 1)
        self._gated = f"{at}mlp.weights_in.weight" in weights.tensors  # DINOv2's giant: SwiGLU
        up, down = ("weights_in", "weights_out") if self._gated else ("fc1", "fc2")
        self._up = Linear(
            *weights.pair(f"{at}mlp.{up}"), (*between, eps), None if self._gated else gelu
        )
        self._down = scaled(weights.pair(f"{at}mlp.{down}"), 2)

    def __call__(self, x: Tensor, heads: int) -> None:
        self._output(attention(self._qkv(x).unflatten(2, (3, heads, -1))), x)
        hidden = self._up(x)
        if self._gated:
            gate, value = hidden.chunk(2, -1)
            hidden = F.silu(gate) * value
        self._down(hidden, x)


class Vision:
    """The network in a folder that `pretrained.fetch` gave. Images are (B, 3, H, W) uint8."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        config, processor = (
            json.loads((folder / f"{n}.json").read_bytes())
            for n in ("config", "preprocessor_config")
        )
        self._siglip = siglip = config["model_type"] == "siglip"
        config, weights = config.get("vision_config", config), _Weights(folder, device)
        self._heads = config.get("num_attention_heads", 12)
        self._eps = eps = config.get("layer_norm_eps", 1e-6)
        activation = config.get("hidden_act", "gelu_pytorch_tanh" if siglip else "gelu")
        if (gelu := _GELUS.get(activation)) is None:
            raise BrgpuError(f"The model in {folder} uses {activation}; only GELU is supported.")
        self._dtype = torch.float32 if device.type == "cpu" else fastest_dtype(device)
        self._mean, self._std = (
            255 * torch.tensor(processor[key], device=device).view(3, 1, 1)
            for key in ("image_mean", "image_std")
        )
        patches = "patch_embedding" if siglip else "patch_embeddings.projection"
        weight, bias = weights.pair(f"embeddings.{patches}")
        self.patch: int = weight.shape[-1]  #: a token's side, in pixels
        self._embed = Linear(weight.flatten(1), bias, precise=True)
        at = "encoder.layers" if siglip else "encoder.layer"
        self._layers = [
            _Layer(weights, f"{at}.{i}.", _SIGLIP if siglip else _DINOV2, eps, gelu)
            for i in range(config.get("num_hidden_layers", 12))
        ]
        self._norm = [
            v.to(self._dtype) for v in weights.pair("post_layernorm" if siglip else "layernorm")
        ]
        self._positions = lru_cache(16)(self._stretched)
        if siglip:
            self._grid = weights["embeddings.position_embedding.weight"]
            self._front = self._grid[:0]
            self._read_head(weights, gelu)
            return
        first, self._grid = weights["embeddings.position_embeddings"][0].tensor_split([1])
        self._front = first + weights["embeddings.cls_token"][0]
        if config.get("num_register_tokens"):
            self._front = torch.cat([self._front, weights["embeddings.register_tokens"][0]])

    def _read_head(self, weights: _Weights, gelu: str) -> None:
        """SigLIP pools by attention to one fixed query, which folds into the keys' weights."""
        query, key, value = weights["head.attention.in_proj_weight"].chunk(3)
        query_bias, _, value_bias = weights["head.attention.in_proj_bias"].chunk(3)
        probe = F.linear(weights["head.probe"][0, 0], query, query_bias).view(self._heads, 1, -1)
        self._probe = (probe @ key.unflatten(0, (self._heads, -1)))[:, 0] / probe.shape[2] ** 0.5
        self._value = value.unflatten(0, (self._heads, -1))
        weight, bias = weights.pair("head.attention.out_proj")
        norm = (*weights.pair("head.layernorm"), self._eps)
        self._head = (
            Linear(weight, bias + weight @ value_bias, precise=True),
            Linear(*weights.pair("head.mlp.fc1"), norm, gelu, precise=True),
            Linear(*weights.pair("head.mlp.fc2"), precise=True),
        )

    def _stretched(self, rows: int, columns: int) -> Tensor:
        side = round(len(self._grid) ** 0.5)
        grid = self._grid.T.reshape(1, -1, side, side)
        grid = F.interpolate(grid, (rows, columns), mode="bicubic", antialias=len(self._front) > 1)
        return grid[0].flatten(1).T.contiguous().to(self._dtype)

    @torch.no_grad()
    def _run(self, images: Tensor) -> Tensor:
        pixels = ((images - self._mean) / self._std).to(self._dtype)
        patches = pixels.unfold(2, self.patch, self.patch).unfold(3, self.patch, self.patch)
        x = self._embed(patches.permute(0, 2, 3, 1, 4, 5).flatten(3).flatten(1, 2))
        x += self._positions(*patches.shape[2:4])
        x = torch.cat([self._front.to(x).expand(len(x), -1, -1), x], 1)
        for layer in self._layers:
            layer(x, self._heads)
        return F.layer_norm(x, x.shape[2:], self._norm[0], self._norm[1], self._eps)

    def tokens(self, images: Tensor) -> Tensor:
        """(B, H / patch, W / patch, D): the last layer's token for each patch."""
        return self._run(images)[:, len(self._front) :].unflatten(
            1, (images.shape[2] // self.patch, -1)
        )

    def pooled(self, images: Tensor) -> Tensor:
        """(B, D) float32: one vector an image."""
        x = self._run(images).float()
        if not self._siglip:
            return x[:, 0]
        means = (self._probe @ x.mT).softmax(2) @ x
        output, up, down = self._head
        y = output(torch.einsum("bhd,hed->bhe", means, self._value).flatten(1))
        return down(up(y), y)
