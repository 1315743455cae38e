"""The bytes that a token takes in a transformer's layers: kept for the backward pass, or needed for a moment.

Each term is a tensor that transformers' layers, or mmrl's lean ones, make. `benchmarks/memory.py` checks the sums.
"""

from mmrl.models.sizes import DeltaNet
from mmrl.planning.shape import Layer, Stack
from mmrl.planning.workload import Workload

FLOAT = 4  # bytes. Norms, trained weights and log-probs are float32 whatever the model's dtype
_DELTA_CHUNK = 64  # tokens that the delta rule solves at once


class Activations:
    """The activation memory of one stack of layers, in bytes."""

    def __init__(self, work: Workload, stack: Stack, masked: int = 0) -> None:
        """`masked` counts a row's keys if attention takes a mask. It then repeats keys and values for each head."""
        self.stack, self.masked = stack, masked
        model, is_language = work.config.model, stack is work.shape.language
        self.value = FLOAT if stack is work.shape.expert and stack.is_full else work.value_bytes  # of a matrix product
        self.stream = FLOAT if stack.is_full else self.value  # of the residual stream
        self.is_fused, self.on_gpu = is_language and work.shape.is_fused, work.on_gpu
        # Autocast copies trained matrices at each use, unless FSDP2 has gathered them rounded.
        self.casts = self.value < FLOAT and work.backend != "fsdp2" and not self.is_fused
        self.copies_inputs = self.value < FLOAT and (stack.is_full or (is_language and bool(model.quantization)))
        self.is_checkpointed, self.is_dora = work.config.train.activation_checkpointing, model.lora_variant == "dora"
        self.is_lean = is_language and work.shape.is_llama_like and not self.is_checkpointed
        # The tokens that a recurrence takes at once on the shared path, which runs it again in the backward pass.
        self.block = max(work.lengths.prompt, work.members * work.response) * (is_language and work.shape.is_shared)

    def kept(self, tokens: int) -> int:
        """The bytes that the forward pass saves for the backward pass."""
        if self.is_checkpointed:
            return tokens * self.stream * sum(layer.width for layer in self.stack.layers)
        return tokens * sum(map(self._saved, self.stack.layers))

    def kept_casts(self) -> int:
        """The bytes of the rounded copies of trained matrices, which the backward pass multiplies by."""
        counts = [layer.weights.cast for layer in self.stack.layers] or [0]
        return self.casts * self.value * (max(counts) if self.is_checkpointed else sum(counts))

    def backward(self, tokens: int) -> int:
        """The bytes that the widest layer's backward pass needs besides those that were `kept`."""
        return max((self._backward(layer, tokens) for layer in self.stack.layers), default=0)

    def forward(self, tokens: int) -> int:
        """The peak bytes of a pass without gradients."""
        return max((self._forward(layer, tokens) for layer in self.stack.layers), default=0)

    def _saved(self, layer: Layer) -> int:
        value, is_full = self.value, self.stack.is_full
        if self.is_fused:  # on a GPU, attention's kernel saves its output too
            return value * (
                2 * (layer.width + layer.mlp + layer.keys) + (2 + self.on_gpu) * layer.queries + layer.head_norms
            )
        norms = layer.norms * layer.width * (FLOAT + self.stream * is_full)
        inputs = layer.inputs if self.copies_inputs else layer.distinct_inputs
        # A lean MLP makes its activation again, and with it the input of its last matrix.
        mlp = layer.mlp * (2 - layer.trains_mlp if self.is_lean else 3 if layer.is_gated else 1)
        routed = layer.experts * ((3 + is_full) * layer.expert_mlp + 2 * layer.width)
        if layer.delta:
            net = layer.delta  # the recurrence's inputs, and the gated norm after it
            mixing = value * net.convolved + (3 * FLOAT + value) * net.heads * net.value_size
            mixing += 0 if self.block else _rule_saved(net, value)
        else:
            keys = layer.queries if self.masked else layer.keys
            mixing = value * (2 * layer.queries + 2 * keys + self.masked)
            mixing += layer.head_norms * (FLOAT + value * is_full)
        return norms + mixing + value * (inputs + mlp + routed + layer.outputs * self.is_dora)

    def _backward(self, layer: Layer, tokens: int) -> int:
        remade = self._saved(layer) if self.is_checkpointed else 0
        wide = (4 if self.is_fused else 5 if self.is_lean else 2) * layer.mlp
        wide += layer.experts * 2 * max(layer.width, layer.expert_mlp)
        rule = min(tokens, self.block) * _rule_saved(layer.delta, self.value) if layer.delta else 0
        return tokens * (remade + 3 * self.stream * layer.width) + max(tokens * self.value * wide, rule)

    def _forward(self, layer: Layer, tokens: int) -> int:
        value, width = self.value, layer.width
        mlp = value * (3 if layer.is_gated else 2) * layer.mlp
        routed = layer.experts * max(value * (width + 4 * layer.expert_mlp), (2 * value + FLOAT) * width)
        if layer.delta:
            rule = min(tokens, self.block or tokens) * _rule_forward(layer.delta, value)
            mixing = 2 * value * layer.delta.convolved + rule // tokens
        else:  # normalising or turning the queries makes three more tensors of their size
            mixing = (value + 3 * FLOAT) * layer.queries + value * (2 * layer.keys + self.masked)
        return tokens * (4 * self.stream * width + max(mlp, routed, mixing))


def _rule_saved(net: DeltaNet, value: int) -> int:
    """The bytes a token that transformers' chunked float32 delta rule saves, with the convolution before it."""
    key, state = net.key_size, net.key_size * net.value_size // _DELTA_CHUNK
    rule = FLOAT * net.heads * (8 * key + 3 * net.value_size + 5 * _DELTA_CHUNK + state)
    return rule + 2 * value * net.convolved


def _rule_forward(net: DeltaNet, value: int) -> int:
    return FLOAT * net.heads * (6 * net.key_size + 4 * net.value_size + 3 * _DELTA_CHUNK) + 2 * value * net.convolved


def tower_forward(work: Workload, image_tokens: int) -> int:
    """The peak bytes of the tower's pass without gradients, on images of so many tokens at once."""
    images, tower = work.shape.images, work.shape.tower
    patches = image_tokens * images.patches
    held = (FLOAT + work.value_bytes) * images.patch_values + work.value_bytes * images.connectors * tower.width
    return Activations(work, tower).forward(patches) + patches * held


def mask_bytes(work: Workload, prompts: int) -> int:
    """The shared path's attention masks: one a prompt for each kind of layer with a window or whole images."""
    prompt, has_images = work.lengths.prompt, bool(work.lengths.images)
    kinds = sum((own.window or prompt) < prompt or (own.whole_images and has_images) for own in work.shape.patterns)
    return prompts * kinds * prompt**2 * work.value_bytes * work.shape.is_shared


def feature_bytes(work: Workload, image_tokens: int) -> int:
    """The bytes of each image's features, and of all of them joined."""
    return 2 * image_tokens * work.shape.images.connectors * work.shape.language.width * work.value_bytes
