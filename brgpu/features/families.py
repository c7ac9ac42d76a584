"""The families of vision transformers that run on brgpu's own kernels.

A family is one entry of `FAMILIES`, which says what its checkpoints call each part.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Family:
    """The names of the parts of a pre-norm vision transformer, without `.weight` or `.bias`.

    Attributes:
        prefix: What a checkpoint may put before every name of the image network.
        patch_embedding: The convolution that makes a token of each patch.
        positions: The position embeddings, the class token's first if there is one.
        layers: What comes before a layer's number.
        attention: In a layer, the query, key, value and output projections.
        norms: In a layer, the norm before the attention and the one before the MLP.
        mlp: In a layer, the MLP's two linear maps.
        final_norm: The norm after the last layer.
        activation: The MLP's activation, for a config that names none.
        gated_mlp: The names that take the place of `mlp` in the family's SwiGLU models.
        class_token: The token whose output is the image's vector. A family without one pools by
            attention, as SigLIP does.
        registers: The tokens after the class token, in the models that have them.
        text_model: The class of `transformers` that reads words, if the family can.
        text_length: How many tokens it reads. Every text is padded to this length.
    """

    prefix: str
    patch_embedding: str
    positions: str
    layers: str
    attention: tuple[str, str, str, str]
    norms: tuple[str, str]
    mlp: tuple[str, str]
    final_norm: str
    activation: str = "gelu"
    gated_mlp: tuple[str, str] | None = None
    class_token: str | None = None
    registers: str | None = None
    text_model: str | None = None
    text_length: int = 0


_SIGLIP = Family(
    prefix="vision_model",
    patch_embedding="embeddings.patch_embedding",
    positions="embeddings.position_embedding.weight",
    layers="encoder.layers",
    attention=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "self_attn.out_proj"),
    norms=("layer_norm1", "layer_norm2"),
    mlp=("mlp.fc1", "mlp.fc2"),
    final_norm="post_layernorm",
    activation="gelu_pytorch_tanh",
    text_model="SiglipTextModel",
    text_length=64,
)

_DINOV2 = Family(
    prefix="dinov2",
    patch_embedding="embeddings.patch_embeddings.projection",
    positions="embeddings.position_embeddings",
    layers="encoder.layer",
    attention=(
        "attention.attention.query",
        "attention.attention.key",
        "attention.attention.value",
        "attention.output.dense",
    ),
    norms=("norm1", "norm2"),
    mlp=("mlp.fc1", "mlp.fc2"),
    final_norm="layernorm",
    gated_mlp=("mlp.weights_in", "mlp.weights_out"),
    class_token="embeddings.cls_token",
)

#: Each family, by the `model_type` in its config.json.
FAMILIES = {
    "siglip": _SIGLIP,
    "dinov2": _DINOV2,
    "dinov2_with_registers": replace(
        _DINOV2, prefix="dinov2_with_registers", registers="embeddings.register_tokens"
    ),
}
