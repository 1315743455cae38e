"""OpenVLA's network (Kim et al. 2024), from timm's and transformers' modules, with its checkpoints' weight names."""

from collections import OrderedDict
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedConfig, PreTrainedModel
from transformers.configuration_utils import SubConfigSpec

from mmrl.errors import InputError


class OpenVlaConfig(PreTrainedConfig):  # type: ignore[misc]
    """An OpenVLA's config.json, whose other entries become attributes too."""

    model_type = "openvla"
    sub_configs_defaults: ClassVar[dict[str, Any]] = {"text_config": SubConfigSpec(LlamaConfig)}
    attribute_map: ClassVar[dict[str, str]] = {"image_token_id": "pad_token_id"}  # it has no image token of its own

    text_config: dict | PreTrainedConfig | None = None  # type: ignore[type-arg]
    pad_token_id: int = 32000
    chunk_size: int = 1  # the moves that it predicts at once
    is_parallel: bool = False  # it decodes as OpenVLA-OFT does


class _LayerScale(nn.Module):
    """timm's, under the name that the checkpoints give its weight."""

    def __init__(self, weight: nn.Parameter) -> None:
        super().__init__()
        self.scale_factor = weight

    def forward(self, states: Tensor) -> Tensor:
        return states * self.scale_factor


def _vision_transformer(name: str, side: int) -> Any:
    try:
        import timm
    except ModuleNotFoundError:
        raise InputError("model.name is an OpenVLA, which needs timm. Run `pip install timm`.") from None
    if not (timm.is_model(name) and name.startswith("vit_")):  # timm would fetch a name such as hf-hub:org/model
        raise ValueError(f"{name}, in timm_model_ids, is not one of timm's vision transformers")
    tower = timm.create_model(name, num_classes=0, img_size=side, act_layer="gelu")
    for path, module in list(tower.named_modules()):
        if isinstance(module, timm.layers.LayerScale):
            tower.set_submodule(path, _LayerScale(module.gamma))
    return tower


class FusedTower(nn.Module):
    """DINOv2 and SigLIP side by side. The patches of each one's last block but one are joined by width."""

    def __init__(self, config: OpenVlaConfig) -> None:
        super().__init__()
        self.featurizer, self.fused_featurizer = map(_vision_transformer, config.timm_model_ids, config.image_sizes)
        self.width: int = self.featurizer.embed_dim + self.fused_featurizer.embed_dim
        self.gradient_checkpointing = False  # transformers sets it

    @property
    def unused(self) -> list[nn.Module]:
        """The layers after those blocks, which checkpoints hold all the same."""
        towers: list[Any] = list(self.children())
        return [own for tower in towers for own in (tower.blocks[-1], tower.norm, tower.attn_pool) if own is not None]

    def forward(self, pixels: Tensor) -> Tensor:
        """Pictures [images, 6, side, side], as each tower normalises them, to [images, patches, width]."""
        patches = []
        for tower, own in zip((self.featurizer, self.fused_featurizer), pixels.chunk(2, dim=1), strict=True):
            tower.set_grad_checkpointing(self.gradient_checkpointing)
            patches += tower.forward_intermediates(
                own, [len(tower.blocks) - 2], stop_early=True, output_fmt="NLC", intermediates_only=True
            )
        return torch.cat(patches, dim=-1)


class OpenVlaModel(PreTrainedModel):  # type: ignore[misc]
    """A fused tower, a projector and a Llama. Its forward pass stops before the output layer."""

    config: OpenVlaConfig
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _keys_to_ignore_on_load_unexpected: ClassVar[list[str]] = [r"^value_head\."]  # RLinf's critic

    def __init__(self, config: OpenVlaConfig) -> None:
        super().__init__(config)
        self.vision_backbone = tower = FusedTower(config)
        wide, hidden = 4 * tower.width, config.get_text_config().hidden_size
        self.projector = nn.Sequential(
            OrderedDict(
                fc1=nn.Linear(tower.width, wide),
                act_fn1=nn.GELU(),
                fc2=nn.Linear(wide, hidden),
                act_fn2=nn.GELU(),
                fc3=nn.Linear(hidden, hidden),
            )
        )
        self.language_model = LlamaForCausalLM(config.text_config)
        widest = max(tower.featurizer, tower.fused_featurizer, key=lambda own: own.embed_dim)
        config.vision_config = PreTrainedConfig(  # the sizes that other models' configurations state
            image_size=config.image_sizes[0],
            patch_size=widest.patch_embed.patch_size[0],
            hidden_size=widest.embed_dim,
            num_attention_heads=widest.blocks[0].attn.num_heads,
        )
        self.post_init()

    def get_input_embeddings(self) -> Any:
        return self.language_model.get_input_embeddings()

    def get_output_embeddings(self) -> Any:
        return self.language_model.get_output_embeddings()

    def get_image_features(self, pixel_values: Tensor) -> Tensor:
        features: Tensor = self.projector(self.vision_backbone(pixel_values))
        return features

    def forward(self, input_ids: Tensor, pixel_values: Tensor | None = None, **options: Any) -> Any:
        embeddings = self.get_input_embeddings()(input_ids)
        if pixel_values is not None:
            features = self.get_image_features(pixel_values).to(embeddings.dtype)
            embeddings = embeddings.masked_scatter((input_ids == self.config.image_token_id)[..., None], features)
        return self.language_model.model(inputs_embeds=embeddings, **options)
